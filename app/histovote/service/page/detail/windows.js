// Pointing at one window of a region, by mouse, finger or arrow keys.

import { el, fill } from "../common/dom.js";
import { tileAnswer } from "../common/wording.js";
import { borders } from "./paint.js";

const HINT = "Point at a window for its own answer, or select a picture and use the arrow keys.";
const STEPS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

/** Outlines the same window in every frame. Returns the line that gives its answer. */
export function pointAtWindows(frames, grid, size) {
  const edges = borders(grid, size);
  const outlines = frames.map((frame) => frame.appendChild(el("span", { class: "outline" })));
  const line = el("p", { class: "pointed", role: "status" });
  let place;

  /** `[column, row]`, or null for none. */
  function show(next) {
    if (String(next) === String(place)) return;
    place = next;
    for (const outline of outlines) outline.hidden = !place;
    if (!place) return fill(line, el("span", { class: "quiet" }, HINT));
    const [[left, right], [top, bottom]] = edges.map((each, axis) => each.slice(place[axis], place[axis] + 2));
    const inset = [top, 1 - right, 1 - bottom, left].map((share) => `${100 * share}%`).join(" ");
    for (const outline of outlines) outline.style.inset = inset;
    const found = grid.windows[place[1] * grid.cols + place[0]];
    fill(line, `This window: ${tileAnswer({ ...found, probability: found.probabilities[found.label] })}`);
  }

  for (const frame of frames) {
    Object.assign(frame, { tabIndex: 0, role: "application", ariaLabel: "Windows: use the arrow keys" });
    frame.onpointermove = frame.onpointerdown = ({ clientX, clientY }) => {
      const box = frame.getBoundingClientRect();
      const point = [(clientX - box.x) / box.width, (clientY - box.y) / box.height];
      show(edges.map((each, axis) => each.slice(1, -1).filter((edge) => edge <= point[axis]).length));
    };
    // A finger leaves as soon as it is lifted, and its window should stay.
    frame.onpointerleave = ({ pointerType }) => pointerType === "touch" || show(null);
    frame.onfocus = () => show(place ?? [0, 0]);
    frame.onblur = () => show(null);
    frame.onkeydown = (event) => {
      const step = STEPS[event.key];
      if (!step || event.altKey) return;
      event.preventDefault();
      show(edges.map((each, axis) => Math.max(0, Math.min(each.length - 2, place ? place[axis] + step[axis] : 0))));
    };
  }
  show(null);
  return line;
}
