// Polls the engine once a second, and keeps one card for each stream.

import { call, order } from "./api.js";
import { Card } from "./card.js";
import { count, duration, element } from "./format.js";

const POLL_MS = 1000, OVERLAP = 3, MANY_STREAMS = 5;
const $ = (id) => document.getElementById(id);
const cards = new Map();
let since = 0;

function show(status) {
  const names = new Set(status.streams.map((stream) => stream.name));
  for (const [name, card] of cards) {
    if (!names.has(name)) card.root.remove(), cards.delete(name);
  }
  for (const stream of status.streams) {
    if (!cards.has(stream.name)) $("streams").append(cards.set(stream.name, new Card(stream.name)).get(stream.name).root);
    cards.get(stream.name).update(stream, status.time);
  }
  const troubled = [...cards].filter(([, card]) => card.troubled).map(([name]) => name);
  const running = status.streams.filter((stream) => stream.phase === "running");
  const rate = running.reduce((sum, stream) => sum + stream.rate, 0);
  const saved = status.checkpointed_at ? `checkpoint ${duration(Math.max(1, status.time - status.checkpointed_at))} ago` : "no state is kept";
  $("summary").textContent = `${running.length} of ${cards.size} streams running · ${count(Math.round(rate))} frames a second · ${saved}`;
  $("checkpoint").hidden = !status.keeps_state;
  $("filter").hidden = cards.size < MANY_STREAMS && !$("filter").value;
  document.title = troubled.length ? `(${troubled.length}) Stream engine` : "Stream engine";
  return [...status.alarms, ...(troubled.length && cards.size > 1 ? [`Needs attention: ${troubled.join(", ")}`] : [])];
}

async function poll() {
  let alarms, failure;
  try {
    const status = await (await call(`status?since=${since}`)).json();
    [alarms, since] = [show(status), status.time - OVERLAP];
  } catch (error) {
    failure = error;
    alarms = error.status === 401 ? [] : [error.status ? error.message : "The engine does not answer. It may have ended."];
    $("summary").textContent = "Not connected";
  }
  $("login").hidden = failure?.status !== 401;
  document.body.classList.toggle("away", Boolean(failure));
  if (alarms.join("") !== $("alarms").textContent) $("alarms").replaceChildren(...alarms.map((text) => element("p", "", text)));
  setTimeout(poll, POLL_MS);
}

$("checkpoint").onclick = () => order("checkpoint", {}, $("checkpoint"));
$("open-add").onclick = () => ($("add").hidden = !$("add").hidden);
$("filter").oninput = () => cards.forEach((card, name) => (card.root.hidden = !name.toLowerCase().includes($("filter").value.toLowerCase())));
$("login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.token = $("login").elements.token.value.trim();
  $("login").reset();
};
$("add").onsubmit = async (event) => {
  event.preventDefault();
  const given = [...new FormData($("add"))].map(([key, value]) => [key, value.trim()]).filter(([, value]) => value);
  if (await order("add", Object.fromEntries(given), $("add"))) $("add").reset(), ($("add").hidden = true);
};
poll();
