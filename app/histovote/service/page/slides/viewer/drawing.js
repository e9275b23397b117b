// What the layers over a slide share. Their contexts are set to draw in the slide's pixels.

import { el } from "../../common/dom.js";

const STRIPE = 10;
export const INK = "#1d2129";

export const canvasOf = (width, height) => el("canvas", { width, height }).getContext("2d");

function stripes() {
  const side = Math.round(STRIPE * devicePixelRatio);
  const tile = canvasOf(side, side);
  tile.lineWidth = side / 4;
  for (const x of [0, side, 2 * side]) {
    tile.moveTo(x + side, -side);
    tile.lineTo(x - 2 * side, 2 * side);
  }
  tile.stroke();
  return tile.createPattern(tile.canvas, "repeat");
}

const mask = canvasOf(1, 1);

/** Cut stripes, of one width on screen at any zoom, out of a map wherever `drawArea(context)` draws. */
export function stripe(context, drawArea) {
  const { width, height } = context.canvas;
  // Setting a canvas's size also clears it.
  Object.assign(mask.canvas, { width, height });
  mask.setTransform(context.getTransform());
  drawArea(mask);
  mask.resetTransform();
  Object.assign(mask, { globalCompositeOperation: "destination-in", fillStyle: stripes() });
  mask.fillRect(0, 0, width, height);
  context.save();
  context.resetTransform();
  context.globalCompositeOperation = "destination-out";
  context.drawImage(mask.canvas, 0, 0);
  context.restore();
}

/** Draw the part of a canvas that is in view, where each of its pixels covers `cell` of the slide's. */
export function drawCells(context, { box }, canvas, cell) {
  const [left, top] = [0, 1].map((axis) => Math.max(0, Math.floor(box[axis] / cell[axis])));
  const [right, bottom] = [canvas.width, canvas.height].map((most, axis) =>
    Math.min(most, Math.ceil((box[axis] + box[axis + 2]) / cell[axis])),
  );
  const cells = [left, top, right - left, bottom - top];
  context.imageSmoothingEnabled = false;
  if (right > left && bottom > top)
    context.drawImage(canvas, ...cells, ...cells.map((value, n) => value * cell[n % 2]));
}

/** A line with a dark edge, which shows on any colour. */
export function outline(context, { scale }, path, colour = "#fff") {
  for (const [strokeStyle, width] of [
    [INK, 4],
    [colour, 2],
  ]) {
    Object.assign(context, { strokeStyle, lineWidth: width / scale, lineJoin: "round" });
    context.stroke(path);
  }
}

export const overlaps = (a, b) =>
  [0, 1].every((axis) => a[axis] < b[axis] + b[axis + 2] && b[axis] < a[axis] + a[axis + 2]);
