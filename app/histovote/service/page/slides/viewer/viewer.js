// A slide on screen: its map and the user's labels, each on a canvas over its picture, and pointing and painting.

import { colourOf } from "../../common/colours.js";
import { $, announce, el, fill } from "../../common/dom.js";
import { roundLength } from "../../common/scale.js";
import { refOf, tileAnswer } from "../../common/wording.js";
import { labelTiles, slideLabels, watchLabels, withNewClasses } from "../../corrections/labels.js";
import { chosenLabel, isPainting, offerSelection } from "../../corrections/panel.js";
import { INK, outline, overlaps } from "./drawing.js";
import { watchGestures } from "./gestures.js";
import { Picture } from "./picture.js";

const HINT = "Drag to move, and scroll or pinch to zoom. Point at a tile for its answer.";
const NAME =
  "The slide and its map. Arrow keys move, plus and minus zoom, and with Paint on, Enter labels the middle tile.";
const SCALE_BAR_PIXELS = 160;
/** A tile that is this wide on screen is seen close up. */
const CLOSE_PIXELS = 120;

export class SlideViewer {
  /** The result on screen, and whether it is only there to be compared with a later one. */
  #result = null;
  #isBefore = false;
  #labels = new Map();
  /** The point under the pointer, and the `{box, row}` that was stepped to. */
  #point = null;
  #stepped = null;
  #stroke = new Set();
  #queued = false;
  #drawnView = null;

  /** It ends when `signal` aborts. */
  constructor(job, signal) {
    Object.assign(this, { id: job.id, signal });
    this.picture = new Picture(fill($("slide-canvas")), job, signal);
    const { osd } = this.picture;
    [this.map, this.marks] = ["map", "marks"].map((name) => osd.canvas.appendChild(el("canvas", { class: name })));
    osd.drawer.canvas.classList.add("tissue");
    Object.assign(osd.canvas, { role: "application", ariaLabel: NAME });
    // This also follows each piece of the picture that arrives, which leaves the map as it is.
    osd.addHandler("update-viewport", () => JSON.stringify(this.picture.view) !== this.#drawnView && this.#draw());
    watchGestures(this.picture, this, signal);
    watchLabels(() => this.#readLabels(), signal);
    announce("slide-picture-problem", null);
  }

  show(result, isBefore) {
    if (String(result.job.tile) !== String(this.#result?.job.tile)) this.#stepped = null;
    [this.#result, this.#isBefore] = [result, isBefore];
    this.#readLabels();
    this.#draw();
  }

  #readLabels() {
    this.#labels = this.#answers?.revision ? slideLabels(this.id) : new Map();
    this.#offerTile();
    this.#drawMarksSoon();
  }

  /** Zoom in on a tile's box, and leave its tissue bare. `row` is its number, if it can be labelled. */
  goTo(box, row) {
    const [x, y, width, height] = box;
    this.#move([x + width / 2, y + height / 2], 3 * Math.max(width, height), { box, row });
  }

  /** Zoom in on a circle. */
  goRound(centre, diameter) {
    this.#move(centre, 1.5 * diameter, null);
  }

  #move(centre, across, stepped) {
    [this.#stepped, this.#point] = [stepped, null];
    this.picture.moveTo(centre, Math.min(...this.picture.screen) / across);
    this.#offerTile();
    this.#draw();
    $("slide-stage").scrollIntoView({ block: "nearest" });
  }

  /** The tile that was stepped to can be labelled for as long as it is in view. */
  #offerTile() {
    const tile = this.#answers?.tiles[this.#stepped?.row];
    const apply = (label) => labelTiles(this.#answers, [tile.row], label);
    offerSelection(this.id, tile && { name: "this tile", apply });
  }

  get #answers() {
    return this.#result?.answers;
  }

  get painting() {
    return isPainting() && Boolean(this.#answers?.revision);
  }

  get #reach() {
    return this.painting ? Number($("brush").value) : 0;
  }

  #tileOf(answers) {
    return this.#point ? answers?.inCell(answers.cellAt(this.#point)) : answers?.tiles[this.#stepped?.row];
  }

  pointAt(point) {
    this.#point = point;
    this.#drawMarksSoon();
  }

  paint(from, to) {
    for (const { row } of this.#answers.along(from, to, this.#reach)) this.#stroke.add(row);
    this.#drawMarksSoon();
  }

  endStroke(keep) {
    if (keep) this.#label([...this.#stroke]);
    this.#stroke.clear();
    this.#drawMarksSoon();
  }

  press() {
    const tile = this.#tileOf(this.#answers);
    if (tile && this.painting) this.#label([tile.row]);
  }

  #label(rows) {
    const label = rows.length ? chosenLabel() : undefined;
    if (label !== undefined) labelTiles(this.#answers, rows, label);
  }

  /** Clear a layer, and set it to draw in the slide's pixels. */
  #begin(canvas, { box, scale }) {
    const [width, height] = this.picture.screen.map((length) => Math.round(length * devicePixelRatio));
    const context = Object.assign(canvas, { width, height }).getContext("2d");
    context.scale(scale * devicePixelRatio, scale * devicePixelRatio);
    context.translate(-box[0], -box[1]);
    return context;
  }

  #draw() {
    const { view, size } = this.picture;
    this.#drawnView = JSON.stringify(view);
    const { job, tileMap, fineMap, shareMap } = this.#result;
    if (this.#stepped && !overlaps(this.#stepped.box, view.box)) {
      this.#stepped = null;
      this.#offerTile();
    }
    const context = this.#begin(this.map, view);
    // The last cell of a row or column reaches past the slide's edge.
    context.rect(0, 0, ...size);
    context.clip();
    (shareMap ?? (($("slide-fine").checked && fineMap) || tileMap))?.draw(
      context,
      view,
      $("slide-class").value || null,
    );
    if (this.#stepped) context.clearRect(...this.#stepped.box);
    const tilePixels = job.progress.done ? job.tile?.[0] * view.scale : Infinity;
    $("slide-canvas").style.setProperty("--far", Math.max(0, Math.min(1, 2 - (2 * tilePixels) / CLOSE_PIXELS)) || 0);
    this.#drawScaleBar(job.mpp?.[0], view.scale);
    this.#drawMarks();
  }

  /** At most once a frame. */
  #drawMarksSoon() {
    if (this.#queued) return;
    this.#queued = true;
    requestAnimationFrame(() => {
      this.#queued = false;
      if (!this.signal.aborted) this.#drawMarks();
    });
  }

  #drawMarks() {
    const { view } = this.picture;
    const answers = this.#answers;
    const context = this.#begin(this.marks, view);
    const frame = (box) => {
      const path = new Path2D();
      path.rect(...box);
      outline(context, view, path);
    };
    this.#result.fineMap?.drawMarks(context, view);
    if (answers) this.#drawLabels(context, view);
    if (this.#stepped) frame(this.#stepped.box);
    if (this.#point && (this.#tileOf(answers) || this.painting))
      frame(answers.box(answers.cellAt(this.#point), this.#reach));
    announce("slide-pointed", this.#description());
  }

  /** Each tile gets a dot, so that its tissue and its answer still show. */
  #drawLabels(context, { box, scale }) {
    const answers = this.#answers;
    const palette = { classes: withNewClasses(answers.classes) };
    const radius = Math.max(2 / scale, Math.min(9 / scale, answers.side[0] / 3.5));
    const dot = (row, fillStyle) => {
      const tile = answers.tiles[row] && answers.box(answers.tiles[row].cell);
      if (!tile || !overlaps(tile, box)) return;
      Object.assign(context, { fillStyle, strokeStyle: "#fff", lineWidth: radius / 3 }).beginPath();
      context.arc(tile[0] + tile[2] / 2, tile[1] + tile[3] / 2, radius, 0, 2 * Math.PI);
      context.fill();
      context.stroke();
    };
    for (const [row, label] of this.#labels) dot(row, colourOf(palette, label));
    for (const row of this.#stroke) dot(row, INK);
  }

  #drawScaleBar(mpp, scale) {
    $("slide-scale").hidden = !mpp;
    if (!mpp) return;
    const { microns, text } = roundLength((SCALE_BAR_PIXELS * mpp) / scale);
    $("slide-scale").style.width = `${(microns / mpp) * scale}px`;
    $("slide-scale").firstChild.textContent = text;
  }

  #description() {
    const { job, shareMap } = this.#result;
    const share = this.#point && shareMap?.shareAt(this.#point);
    if (share) {
      return `This tile: ${(100 * Math.abs(share)).toPrecision(2)}% of the answer, ${share > 0 ? "towards" : "against"} ${job.summary.towards}.`;
    }
    const tile = this.#tileOf(this.#answers);
    const before = this.#isBefore ? `Before, by ${refOf(job.model)}. ` : "";
    if (!tile) return `${before}${HINT}${job.wholeSlide ? "" : " Stripes are uncertain."}`;
    const label = this.#labels.get(tile.row);
    return `${before}This tile: ${tileAnswer(tile)}${label ? ` It is labelled ${label}.` : ""}`;
  }
}
