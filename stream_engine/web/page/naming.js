// The panel in which an operator picks frames and names them.

import { call, order } from "./api.js";
import { count, element } from "./format.js";

function describe({ learned, added }) {
  if (!learned) return "Nothing was learned: pick frames, and resume the learner if it is frozen.";
  return `Learned from ${learned} frames.` + (added.length ? ` New class: ${added.join(", ")}.` : "");
}

export function connectNaming(stream, opener, form) {
  const offers = form.querySelector(".offers");

  async function refresh() {
    try {
      const frames = await (await call(`suggestions?${new URLSearchParams({ stream })}`)).json();
      offers.replaceChildren(...frames.map(({ frame, class_name, jpeg }) => element("label", "",
        Object.assign(element("input", ""), { type: "checkbox", name: "frame", value: frame }),
        Object.assign(element("img", ""), { src: `data:image/jpeg;base64,${jpeg}`, alt: `frame ${count(frame)}` }),
        element("small", "", class_name))));
    } catch (error) {
      offers.replaceChildren(error.message);
    }
  }

  opener.onclick = () => (form.hidden = !form.hidden) || refresh();
  form.elements.refresh.onclick = refresh;
  form.onsubmit = async (event) => {
    event.preventDefault();
    const given = new FormData(form);
    const labels = given.getAll("frame").map((frame) => ({ stream, frame: +frame, label: given.get("label") }));
    if (await order("labels", { labels }, form, describe)) refresh();
  };
}
