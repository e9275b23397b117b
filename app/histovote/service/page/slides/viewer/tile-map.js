// A map of the tiles' classes. It is kept at one pixel a tile, so that drawing costs the same for a slide of any size.

import { colourOf } from "../../common/colours.js";
import { canvasOf, drawCells, stripe } from "./drawing.js";

export class TileMap {
  #done = 0;
  #only;

  constructor(answers) {
    this.answers = answers;
  }

  /** Every class, or the class `only`. Uncertain tiles are striped. */
  draw(context, view, only) {
    const { tiles, grid, side } = this.answers;
    if (only !== this.#only) {
      [this.#only, this.#done, this.uncertain, this.tissue] = [only, 0, canvasOf(...grid), canvasOf(...grid)];
    }
    for (const { cell, label, verdict } of tiles.slice(this.#done)) {
      if (only !== null && label !== only) continue;
      this.tissue.fillStyle = colourOf(this.answers, label);
      this.tissue.fillRect(...cell, 1, 1);
      if (verdict === "uncertain") this.uncertain.fillRect(...cell, 1, 1);
    }
    this.#done = tiles.length;
    drawCells(context, view, this.tissue.canvas, side);
    stripe(context, (mask) => drawCells(mask, view, this.uncertain.canvas, side));
  }
}
