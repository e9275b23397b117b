// A slide model's map: each tile's share of the answer, red for it and blue against it.

import { canvasOf, drawCells } from "./drawing.js";

const [TOWARDS, AGAINST] = ["#c4161c", "#1a56c4"];

export class ShareMap {
  /** `csv` is the text of the result's `tiles.csv`, which holds only numbers. */
  constructor({ size, summary }, csv) {
    const [header, ...rows] = csv
      .trim()
      .split(/\r?\n/)
      .map((line) => line.split(","));
    const places = ["minx", "miny", "width", "height", "share"].map((name) => header.indexOf(name));
    const tiles = rows.map((cells) => places.map((place) => Number(cells[place])));
    this.side = tiles[0]?.slice(2, 4) ?? size;
    this.shares = new Map();
    this.cells = canvasOf(...this.#cellOf(size, Math.ceil));
    const most = tiles.reduce((largest, tile) => Math.max(largest, Math.abs(tile[4])), Number.MIN_VALUE);
    for (const [x, y, , , share] of tiles) {
      const cell = this.#cellOf([x - summary.origin[0], y - summary.origin[1]], Math.ceil);
      this.shares.set(String(cell), share);
      this.cells.fillStyle = share > 0 ? TOWARDS : AGAINST;
      this.cells.globalAlpha = Math.sqrt(Math.abs(share) / most);
      this.cells.fillRect(...cell, 1, 1);
    }
  }

  #cellOf(point, round) {
    return point.map((value, axis) => round(value / this.side[axis]));
  }

  shareAt(point) {
    return this.shares.get(String(this.#cellOf(point, Math.floor)));
  }

  draw(context, view) {
    drawCells(context, view, this.cells.canvas, this.side);
  }
}
