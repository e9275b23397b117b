// Drawing evidence and class maps on transparent canvases, which lie over the picture.

import { colourOf, css } from "../common/colours.js";
import { el } from "../common/dom.js";
import { facts } from "../common/facts.js";

const SIDE = 1024;

export const rampGradient = () => `linear-gradient(to right, ${facts.ramp.map(css).join(", ")})`;

function sized(canvas, width, height) {
  const scale = SIDE / Math.max(width, height);
  canvas.width = Math.max(1, Math.round(width * scale));
  canvas.height = Math.max(1, Math.round(height * scale));
  return canvas.getContext("2d", { willReadFrequently: true });
}

/** The values are enlarged first and coloured afterwards, so that every colour is one of the legend's. */
export function paintEvidence(canvas, rows, { width, height }) {
  const cells = new ImageData(rows[0].length, rows.length);
  rows.flat().forEach((value, number) => cells.data.set([255 * value, 0, 0, 255], 4 * number));
  const small = el("canvas", { width: cells.width, height: cells.height });
  small.getContext("2d").putImageData(cells, 0, 0);

  const context = sized(canvas, width, height);
  context.drawImage(small, 0, 0, canvas.width, canvas.height);
  const image = context.getImageData(0, 0, canvas.width, canvas.height);
  const colours = new Uint32Array(Uint8Array.from(facts.ramp.flatMap((colour) => [...colour, 255])).buffer);
  const pixels = new Uint32Array(image.data.buffer);
  for (let number = 0; number < pixels.length; number++) pixels[number] = colours[image.data[4 * number]];
  context.putImageData(image, 0, 0);
}

/** The windows' edges across and down, from 0 to 1. Where two overlap, each is drawn up to half way. */
export function borders({ rows, cols, windows }, { width, height }) {
  const between = (centres, length) => [
    0,
    ...centres.slice(1).map((centre, n) => (centre + centres[n]) / 2 / length),
    1,
  ];
  const across = windows.slice(0, cols).map((each) => each.x + each.width / 2);
  const down = Array.from({ length: rows }, (_, row) => windows[row * cols]).map((each) => each.y + each.height / 2);
  return [between(across, width), between(down, height)];
}

/** Every window in its class's colour, or just those of the class `only`. Uncertain ones are striped. */
export function paintClasses(canvas, grid, size, card, only) {
  const context = sized(canvas, size.width, size.height);
  const [across, down] = borders(grid, size);
  const xs = across.map((edge) => Math.round(edge * canvas.width));
  const ys = down.map((edge) => Math.round(edge * canvas.height));
  const doubtful = new Path2D();
  grid.windows.forEach(({ label, verdict }, number) => {
    if (only !== null && label !== only) return;
    const [row, col] = [Math.floor(number / grid.cols), number % grid.cols];
    const box = [xs[col], ys[row], xs[col + 1] - xs[col], ys[row + 1] - ys[row]];
    context.fillStyle = colourOf(card, label);
    context.fillRect(...box);
    if (verdict === "uncertain") doubtful.rect(...box);
  });
  context.clip(doubtful);
  context.globalCompositeOperation = "destination-out";
  context.lineWidth = 4;
  for (let x = 0; x < canvas.width + canvas.height; x += 16) {
    context.moveTo(x, 0);
    context.lineTo(x - canvas.height, canvas.height);
  }
  context.stroke();
}
