// One stream's card.

import { call, order } from "./api.js";
import { SPAN, drawChart } from "./chart.js";
import { clock, count, duration, element, percent, toneOf } from "./format.js";
import { connectNaming } from "./naming.js";

const PHASES = { running: "good", starting: "", ended: "", recovering: "warn", offline: "bad", failed: "bad" };
const LEGENDS = { adapted: "adapted", frozen: "frozen", estimate: "estimated accuracy", agreement: "agreement" };
const GAUGES = {
  loss: (value) => `loss ${value.toPrecision(3)}`,
  effective_rank: (value) => `effective rank ${value.toFixed(0)}`,
  memory_fill_ratio: (value) => `memory ${percent(value)} full`,
  probe_accuracy_ratio: (value) => `probe accuracy ${percent(value)}`,
  gallery_images: (value) => `${count(value)} images enrolled`,
};
const ENOUGH_LABELS = 30, WINDOW = 1000, STALE = 5;

function verdict(stream) {
  if (stream.method === "frozen") return ["", "The frozen model answers; nothing adapts."];
  if (stream.compared >= ENOUGH_LABELS) {
    const frames = Math.min(stream.compared, WINDOW), gain = stream.adapted - stream.frozen;
    const points = `${Math.abs(100 * gain).toFixed(1)} points`, basis = `on ${count(frames)} labelled frames`;
    // Only frames that exactly one model got right can tell them apart: two standard errors of a sign test.
    const noise = Math.max(0.01, 2 * Math.sqrt(stream.split / frames));
    if (Math.abs(gain) < noise) return ["", `No clear difference from frozen, ${basis}.`];
    return gain > 0 ? ["good", `Helping: ${points} above frozen, ${basis}.`] : ["bad", `Harming: ${points} below frozen, ${basis}.`];
  }
  if (stream.modes.includes("fallen back")) return ["warn", "The guard has set the learner aside; the frozen model answers."];
  if (stream.agreement === null) return ["", "Too early to compare with the frozen model."];
  return ["", `Changes ${percent(1 - stream.agreement)} of the frozen model's answers. No labels yet.`];
}

export class Card {
  history = [];
  #shown = {};

  constructor(name) {
    this.root = document.getElementById("card").content.firstElementChild.cloneNode(true);
    this.parts = Object.fromEntries([...this.root.querySelectorAll("[data-is]")].map((part) => [part.dataset.is, part]));
    const { learning, serving, points, rollback, reset, remove, label } = this.parts;
    const send = (path, button, more) => order(path, { stream: name, ...more }, button);
    this.parts.name.textContent = name;
    connectNaming(name, this.parts.teach, this.parts.naming);
    learning.onclick = () => send(learning.value, learning);
    serving.onclick = () => send(serving.value, serving);
    rollback.onclick = () => confirm(`Roll ${name} back to version ${points.value}?`) && send("rollback", rollback, { to: +points.value });
    reset.onclick = () => confirm(`Start the learner of ${name} afresh?`) && send("reset", reset);
    remove.onclick = () => confirm(`Stop and remove ${name}?`) && send("remove", remove);
    label.elements.frame.onfocus = label.elements.label.onfocus = () => (label.elements.frame.value ||= this.#shown.frame ?? "");
    label.onsubmit = async (event) => {
      event.preventDefault();
      const labels = [{ stream: name, frame: +label.elements.frame.value, label: label.elements.label.value }];
      const describe = (reply) => reply.scored || reply.learned ? "Label taken." : reply.repeated ? "That frame has a label already." : "That frame is not among the recent answers.";
      if (await order("labels", { labels }, label, describe)) label.reset();
    };
  }

  update(stream, now) {
    const known = this.history.at(-1)?.time ?? 0;
    this.history = [...this.history, ...stream.history.filter((point) => point.time > known)].filter((point) => now - point.time < SPAN);
    const [tone, sentence] = verdict(stream), box = this.root.getBoundingClientRect();
    this.troubled = tone === "bad" || PHASES[stream.phase] === "bad";
    this.root.classList.toggle("trouble", this.troubled);
    Object.assign(this.parts.verdict, { className: `verdict ${tone}`, textContent: sentence });
    this.#figures(stream, now);
    this.#events(stream);
    this.#controls(stream);
    if (box.height && box.bottom > -innerHeight / 2 && box.top < 1.5 * innerHeight) {
      this.#chart(stream, now);
      this.#picture(stream);
    }
  }

  #figures(stream, now) {
    const { latest } = stream, idle = stream.answered_at === null ? null : now - stream.answered_at;
    const lost = Object.entries(stream.dropped).filter(([reason, frames]) => frames && reason !== "rate_limit");
    const flagged = stream.flagged.map(({ class_name, frames, recall, false_alarms }) =>
      `${class_name}: ${count(frames)} frames` + (recall === null ? "" : `, recall ${percent(recall)}`) +
      (false_alarms === null ? "" : `, false alarms ${percent(false_alarms)}`));
    const taught = stream.added_classes.length ? [`added classes: ${stream.added_classes.slice(-12).join(", ")}`] : [];
    for (const origin of stream.new_accuracy === null ? [] : ["base", "new"]) {
      if (stream[`${origin}_accuracy`] !== null) taught.push(`${origin} classes ${percent(stream[`${origin}_accuracy`])} right`);
    }
    const gauges = Object.entries(stream.gauges).filter(([name]) => name in GAUGES).map(([name, value]) => GAUGES[name](value));
    const texts = {
      method: stream.method,
      answer: latest ? latest.instance ?? latest.class_name : "",
      confidence: latest && !latest.instance ? percent(latest.confidence) : "",
      frame: latest ? `frame ${count(latest.frame)}` : "",
      stale: idle === null ? "No frame yet" : idle > STALE && stream.phase !== "ended" && (stream.phase !== "running" || !stream.rate) ? `${duration(idle)} ago` : "",
      rate: stream.rate.toFixed(stream.rate < 100 ? 1 : 0),
      lag: stream.lag === null ? "–" : duration(stream.lag),
      frames: count(stream.frames),
      dropped: count(lost.reduce((sum, [, frames]) => sum + frames, 0)),
      shift: stream.shift?.toFixed(2) ?? "–",
      version: count(stream.version),
      extras: [...taught, ...flagged, ...gauges].join(" · "),
    };
    for (const [name, text] of Object.entries(texts)) {
      if (this.parts[name].textContent !== text) this.parts[name].textContent = text;
    }
    Object.assign(this.parts.dropped, { className: lost.length ? "warn" : "", title: lost.map((pair) => pair.join(": ")).join(", ") });
    const modes = stream.modes.map((mode) => element("span", "chip warn", mode === "frozen" ? "not learning" : mode));
    this.parts.badges.replaceChildren(element("span", `chip ${PHASES[stream.phase]}`, stream.phase), ...modes);
  }

  #chart(stream, now) {
    const wanted = stream.method === "frozen" ? ["frozen", "estimate"] : stream.compared ? ["adapted", "frozen", "estimate"] : ["estimate", "agreement"];
    const series = wanted.filter((name) => stream[name] !== null);
    drawChart(this.parts.chart, this.history, series, stream.events, stream.phase === "ended" ? stream.answered_at ?? now : now);
    this.parts.legend.replaceChildren(...series.map((name) => element("span", name, `${LEGENDS[name]} ${percent(stream[name])}`)));
  }

  async #picture({ name, latest }) {
    if (!latest || !this.#changed("frame", latest.frame)) return;
    const { picture } = this.parts;
    const response = await call(`picture?${new URLSearchParams({ stream: name, frame: latest.frame })}`).catch(() => null);
    if (!response) return;
    const address = URL.createObjectURL(await response.blob());
    URL.revokeObjectURL(picture.src);
    Object.assign(picture, { src: address, hidden: false });
  }

  #events({ events }) {
    if (!this.#changed("event", events.at(-1)?.time)) return;
    this.parts.events.replaceChildren(...events.toReversed().map((event) => element("li", toneOf(event),
      element("time", "", `${clock(event.time)} · frame ${count(event.frame)} · version ${count(event.version)}`), event.message)));
  }

  #controls({ modes, phase, restore_points, method, teaches }) {
    const { learning, serving, points, rollback, reset } = this.parts;
    const paused = modes.includes("frozen"), shadowed = modes.includes("in shadow");
    if (this.#changed("modes", modes.join())) {
      Object.assign(learning, paused ? { value: "resume", textContent: "Resume" } : { value: "freeze", textContent: "Freeze" });
      Object.assign(serving, shadowed ? { value: "promote", textContent: "Answer with adapted" } : { value: "shadow", textContent: "Answer with frozen" });
    }
    if (this.#changed("points", restore_points.map((point) => point.version).join())) {
      const chosen = points.selectedIndex > 0 ? points.value : null;
      points.replaceChildren(...restore_points.map(({ version, time }) => new Option(`version ${count(version)}, ${clock(time)}`, version, false, `${version}` === chosen)));
    }
    for (const control of [learning, serving, points, rollback, reset]) {
      control.disabled = ["ended", "failed"].includes(phase) || (method === "frozen" && !teaches);
    }
    this.parts.teach.hidden = !teaches;
    points.hidden = !restore_points.length;
    rollback.disabled ||= points.hidden;
  }

  #changed(key, value) {
    const changed = !(key in this.#shown) || this.#shown[key] !== value;
    this.#shown[key] = value;
    return changed;
  }
}
