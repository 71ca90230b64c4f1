// Numbers and times as text. Names from users only ever reach the page through textContent.

export const percent = (ratio) => `${(100 * ratio).toFixed(1)}%`;
export const count = (number) => number.toLocaleString("en");
export const clock = (time) => new Date(1000 * time).toLocaleTimeString([], { hour12: false });

export function duration(seconds) {
  if (seconds < 1) return `${Math.round(1000 * Math.max(0, seconds))} ms`;
  if (seconds < 120) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${Math.round(seconds / 3600)} h`;
}

export function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

export function toneOf(event) {
  if (event.kind === "shift") return "shift";
  return ["rollback", "guard", "restart", "failed", "camera", "out_of_memory"].includes(event.kind) ? "fault" : "order";
}
