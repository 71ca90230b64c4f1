// Adapted against frozen over time, with the events marked.

import { clock, toneOf } from "./format.js";

export const SPAN = 1800; // seconds
const LEFT = 36, TOP = 8, BELOW = 20, SHORTEST = 60, HOLE = 7;

function shape(tag, attributes, text) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(text ?? "");
  return made;
}

export function drawChart(svg, points, series, events, now) {
  const { width, height } = svg.getBoundingClientRect();
  const first = points[0]?.time ?? now, last = Math.max(now, first + SHORTEST);
  const values = points.flatMap((point) => series.map((name) => point[name] ?? 1));
  const floor = Math.min(0.8, Math.floor(5 * Math.min(...values)) / 5);
  const x = (time) => LEFT + ((width - LEFT) * (time - first)) / (last - first);
  const y = (ratio) => TOP + ((height - TOP - BELOW) * (1 - ratio)) / (1 - floor);
  const shapes = [];
  for (const level of [floor, (floor + 1) / 2, 1]) {
    shapes.push(shape("line", { class: "rule", x1: LEFT, x2: width, y1: y(level), y2: y(level) }));
    shapes.push(shape("text", { x: LEFT - 5, y: y(level) + 4, "text-anchor": "end" }, `${Math.round(100 * level)}%`));
  }
  for (const [time, anchor] of [[first, "start"], [(first + last) / 2, "middle"], [last, "end"]]) {
    shapes.push(shape("text", { x: x(time), y: height - 5, "text-anchor": anchor }, clock(time)));
  }
  for (const event of events.filter((event) => event.time >= first)) {
    const at = x(event.time), dot = shape("circle", { class: toneOf(event), cx: at, cy: TOP, r: 4 });
    dot.append(shape("title", {}, event.message));
    shapes.push(shape("line", { class: `mark ${toneOf(event)}`, x1: at, x2: at, y1: TOP, y2: y(floor) }), dot);
  }
  for (const name of series.toReversed()) {
    const known = points.filter((point) => point[name] !== null);
    const steps = known.map((point, index) => {
      const place = `${x(point.time).toFixed(1)},${y(point[name]).toFixed(1)}`;
      return index && point.time - known[index - 1].time < HOLE ? `L${place}` : `M${place}h0`;
    });
    shapes.push(shape("path", { class: name, d: steps.join("") }));
  }
  svg.replaceChildren(...shapes);
}
