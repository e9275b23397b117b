// A slide's class map. It is kept at one pixel a tile, so that drawing costs the same for a slide of any size.

import { colourOf } from "../../common/colours.js";
import { el } from "../../common/dom.js";

const STRIPE = 10;

function stripes(context) {
  const side = Math.round(STRIPE * devicePixelRatio);
  const pattern = el("canvas", { width: side, height: side }).getContext("2d");
  pattern.lineWidth = side / 4;
  for (const x of [0, side, 2 * side]) {
    pattern.moveTo(x + side, -side);
    pattern.lineTo(x - 2 * side, 2 * side);
  }
  pattern.stroke();
  return context.createPattern(pattern.canvas, "repeat");
}

export class ClassMap {
  #done = 0;

  /** A map of every class, or of the class `only`. */
  constructor(answers, only) {
    Object.assign(this, { answers, only });
    const [width, height] = answers.grid;
    [this.uncertain, this.others] = [0, 1].map(() => el("canvas", { width, height }).getContext("2d"));
  }

  /** Uncertain tiles are striped. */
  draw(context, viewport) {
    this.#addNewTiles();
    const { side } = this.answers;
    const [[left, right], [top, bottom]] = viewport.cellsInView(side);
    const cells = [left, top, right - left, bottom - top];
    const place = viewport.toCanvas(cells.map((value, number) => value * side[number % 2]));
    context.imageSmoothingEnabled = false;
    context.drawImage(this.uncertain.canvas, ...cells, ...place);
    context.globalCompositeOperation = "destination-out";
    context.fillStyle = stripes(context);
    context.fillRect(0, 0, context.canvas.width, context.canvas.height);
    context.globalCompositeOperation = "source-over";
    context.drawImage(this.others.canvas, ...cells, ...place);
  }

  #addNewTiles() {
    for (const { cell, label, verdict } of this.answers.tiles.slice(this.#done)) {
      if (this.only !== null && label !== this.only) continue;
      const layer = verdict === "uncertain" ? this.uncertain : this.others;
      layer.fillStyle = colourOf(this.answers, label);
      layer.fillRect(...cell, 1, 1);
    }
    this.#done = this.answers.tiles.length;
  }
}
