// A picture in a frame that other layers can lie over.

import { el } from "../common/dom.js";

export function frame(bitmap, label, ...layers) {
  const canvas = el("canvas", { width: bitmap.width, height: bitmap.height, role: "img", "aria-label": label });
  canvas.getContext("2d").drawImage(bitmap, 0, 0);
  return el("div", { class: "frame" }, canvas, layers);
}
