// A slide on screen: its picture, its class map and the user's labels, each on a canvas of its own.

import { colourOf } from "../../common/colours.js";
import { $, announce, el, fill } from "../../common/dom.js";
import { roundLength } from "../../common/scale-bar.js";
import { tileAnswer } from "../../common/wording.js";
import { labelTiles, slideLabels, withNewClasses } from "../../corrections/labels.js";
import { chosenLabel, offerSelection } from "../../corrections/panel.js";
import { tilesAlong } from "./brush.js";
import { ClassMap } from "./class-map.js";
import { DeepZoom } from "./deep-zoom.js";
import { watchGestures } from "./gestures.js";
import { drawLabels, drawOutline } from "./marks.js";
import { Viewport } from "./viewport.js";

const HINT = "Drag to move, and scroll or pinch to zoom. Point at a tile for its answer. Striped tiles are uncertain.";
const SCALE_BAR_PIXELS = 160;
/** A tile that is this wide on screen is seen close up. */
const CLOSE_PIXELS = 120;

export class SlideViewer {
  mpp = null;
  #answers = null;
  #map = null;
  /** The point under the pointer, and the tile that was stepped to. */
  #point = null;
  #stepped = null;
  #stroke = new Set();
  #queued = false;

  /** It ends when `signal` aborts. */
  constructor({ id, size }, signal) {
    Object.assign(this, { id, signal });
    this.viewport = new Viewport(size, () => this.draw());
    this.picture = new DeepZoom(`slides/${id}`, size, () => this.draw(), signal);
    this.layers = ["tissue", "map", "marks"].map((name) => el("canvas", { class: name }));
    const node = fill($("slide-canvas"), this.layers);
    watchGestures(node, this.viewport, this, signal);
    const observer = new ResizeObserver(() => this.viewport.resize([node.clientWidth, node.clientHeight]));
    this.viewport.resize([node.clientWidth, node.clientHeight]);
    observer.observe(node);
    signal.addEventListener("abort", () => observer.disconnect());
  }

  /** Show these answers: of every class, or of the class `only`. */
  showAnswers(answers, only) {
    if (answers !== this.#answers || only !== this.#map.only) this.#map = new ClassMap(answers, only);
    if (answers !== this.#answers) this.#stepped = null;
    this.#answers = answers;
    this.draw();
  }

  /** Zoom in on a tile, and leave its tissue bare. */
  goTo(tile) {
    const [x, y, width, height] = this.#answers.box(tile.cell);
    [this.#stepped, this.#point] = [tile, null];
    this.viewport.moveTo(
      [x + width / 2, y + height / 2],
      Math.min(...this.viewport.screen) / (3 * this.#answers.side[0]),
    );
  }

  get painting() {
    return $("paint").ariaPressed === "true" && this.#answers !== null;
  }

  get #reach() {
    return this.painting ? Number($("brush").value) : 0;
  }

  get #tile() {
    return this.#point ? this.#answers?.inCell(this.#answers.cellAt(this.#point)) : this.#stepped;
  }

  pointAt(point) {
    this.#point = point && [...point];
    this.draw();
  }

  paint(from, to) {
    for (const tile of tilesAlong(this.#answers, from, to, this.#reach)) this.#stroke.add(tile);
    this.draw();
  }

  endStroke(keep) {
    if (keep) this.#label([...this.#stroke]);
    this.#stroke.clear();
    this.draw();
  }

  press() {
    if (this.#tile) this.#label([this.#tile]);
  }

  #label(tiles) {
    const label = tiles.length ? chosenLabel() : undefined;
    if (label !== undefined)
      labelTiles(
        this.#answers,
        tiles.map(({ row }) => row),
        label,
      );
  }

  /** At most once a frame. */
  draw() {
    if (this.#queued) return;
    this.#queued = true;
    requestAnimationFrame(() => {
      this.#queued = false;
      if (!this.signal.aborted) this.#drawNow();
    });
  }

  #drawNow() {
    const { viewport } = this;
    const [width, height] = viewport.screen.map((length) => Math.round(length * devicePixelRatio));
    // Setting a canvas's size also clears it.
    const [tissue, map, marks] = this.layers.map((canvas) => Object.assign(canvas, { width, height }).getContext("2d"));
    this.picture.draw(tissue, viewport);
    $("slide-canvas").ariaBusy = this.picture.busy;
    announce("slide-picture-problem", this.picture.problem && `${this.picture.problem} The page will keep trying.`);
    this.#drawScaleBar();
    this.#describeTile();
    const stepped = this.#stepped;
    offerSelection(
      "slide",
      stepped && { name: "this tile", apply: (label) => labelTiles(this.#answers, [stepped.row], label) },
    );
    const tilePixels = this.#answers?.tiles.length ? this.#answers.side[0] * viewport.scale : Infinity;
    $("slide-canvas").style.setProperty("--far", Math.max(0, Math.min(1, 2 - (2 * tilePixels) / CLOSE_PIXELS)));
    if (!this.#answers) return;
    // The last cell of a row or column reaches past the slide's edge.
    map.rect(...viewport.toCanvas([0, 0, ...viewport.size]));
    map.clip();
    this.#map.draw(map, viewport);
    drawLabels(marks, viewport, this.#answers, this.#labels());
    if (stepped) {
      map.clearRect(...viewport.toCanvas(this.#answers.box(stepped.cell)));
      drawOutline(marks, viewport.toCanvas(this.#answers.box(stepped.cell)));
    }
    if (this.#point && (this.#tile || this.painting)) {
      drawOutline(marks, viewport.toCanvas(this.#answers.box(this.#answers.cellAt(this.#point), this.#reach)));
    }
  }

  *#labels() {
    const { tiles, classes } = this.#answers;
    const palette = { classes: withNewClasses(classes) };
    for (const [row, label] of slideLabels(this.id)) if (tiles[row]) yield [tiles[row], colourOf(palette, label)];
    for (const tile of this.#stroke) yield [tile, "#1d2129"];
  }

  #drawScaleBar() {
    $("slide-scale").hidden = !this.mpp;
    if (!this.mpp) return;
    const { microns, text } = roundLength((SCALE_BAR_PIXELS * this.mpp) / this.viewport.scale);
    $("slide-scale").style.width = `${(microns / this.mpp) * this.viewport.scale}px`;
    $("slide-scale").firstChild.textContent = text;
  }

  #describeTile() {
    const tile = this.#tile;
    const label = tile && slideLabels(this.id).get(tile.row);
    const labelled = label ? ` You labelled it ${label}.` : "";
    announce("slide-pointed", tile ? `This tile: ${tileAnswer(tile)}${labelled}` : HINT);
  }
}
