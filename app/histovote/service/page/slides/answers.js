// The answers for a slide's tiles, as they arrive. A tile is known by its row in the service's table.

const VERDICTS = ["confident", "uncertain", "rejected"];

export class Answers {
  /** Each `{row, cell, verdict, label, probability, plausible, reason}`. `cell` is `[across, down]` on the grid. */
  tiles = [];
  /** What a label must be sent with. It is 0 if these are not the tiles that the slide's labels are of. */
  revision = null;
  #byCell = new Map();

  constructor({ id, size, tile, classes }) {
    Object.assign(this, { id, size, side: tile, classes });
    this.grid = size.map((length, axis) => Math.ceil(length / tile[axis]));
  }

  /** Take a page of rows from the service. */
  add(found) {
    this.revision = found.revision;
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

  /** The tiles within `reach` cells of the line between two points of the slide. */
  *along(from, to, reach) {
    const steps = Math.max(1, Math.ceil((2 * Math.hypot(to[0] - from[0], to[1] - from[1])) / Math.min(...this.side)));
    for (let step = 0; step <= steps; step++) {
      const [across, down] = this.cellAt(from.map((value, axis) => value + ((to[axis] - value) * step) / steps));
      for (let y = down - reach; y <= down + reach; y++) {
        for (let x = across - reach; x <= across + reach; x++) {
          const tile = this.inCell([x, y]);
          if (tile) yield tile;
        }
      }
    }
  }
}
