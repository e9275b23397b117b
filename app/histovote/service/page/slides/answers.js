// The answers for a slide's tiles, as they arrive. A tile is known by its row in the service's table.

import { requestJson } from "../client/api.js";

const VERDICTS = ["confident", "uncertain", "rejected"];

export class Answers {
  /** Each `{row, cell, verdict, label, probability, plausible, reason}`. `cell` is `[across, down]` on the grid. */
  tiles = [];
  #byCell = new Map();

  constructor({ id, revision, size, tile, classes }) {
    Object.assign(this, { id, revision, size, side: tile, classes });
    this.grid = size.map((length, axis) => Math.ceil(length / tile[axis]));
  }

  /** Fetch the rows that are new. False if the service has started its answers over, which ends these. */
  async update(signal) {
    const found = await requestJson(`slides/${this.id}/answers`, { query: { start: this.tiles.length }, signal });
    if (found.revision !== this.revision) return false;
    found.x.forEach((x, number) => {
      const row = found.start + number;
      // The last tile of a row or column may overlap its neighbour, and is drawn in the cell that is left.
      const cell = [x, found.y[number]].map((value, axis) => Math.ceil(value / this.side[axis]));
      const tile = {
        row,
        cell,
        verdict: VERDICTS[found.verdict[number]],
        label: this.classes[found.label[number]] ?? null,
        probability: found.probability[number],
        plausible: found.plausible[row]?.map((each) => this.classes[each]),
        reason: found.reason[row],
      };
      this.tiles.push(tile);
      this.#byCell.set(cell[1] * this.grid[0] + cell[0], tile);
    });
    return true;
  }

  /** The tile in a cell, if one was scanned there. */
  inCell([across, down]) {
    return across >= 0 && across < this.grid[0] ? this.#byCell.get(down * this.grid[0] + across) : undefined;
  }

  cellAt(point) {
    return point.map((value, axis) => Math.floor(value / this.side[axis]));
  }

  /** `[x, y, width, height]` of a square of cells, `reach` cells round the given one, within the slide. */
  box(cell, reach = 0) {
    const edge = (by) =>
      cell.map((place, axis) => Math.max(0, Math.min(this.size[axis], (place + by) * this.side[axis])));
    const [[left, top], [right, bottom]] = [edge(-reach), edge(reach + 1)];
    return [left, top, right - left, bottom - top];
  }
}
