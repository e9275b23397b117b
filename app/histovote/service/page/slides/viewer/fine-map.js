// The fine map: the outlines of each class's tissue, with the zones and hotspots that were measured.

import { colourOf, css } from "../../common/colours.js";
import { canvasOf, drawCells, INK, outline, overlaps, stripe } from "./drawing.js";

/** From afar a whole slide's outlines are in view. They are then drawn once, on a canvas of this many pixels a side. */
const OVERVIEW_SIDE = 2048;

/** `{path, box, top}` for each polygon of a feature. */
function shapesOf({ geometry: { type, coordinates } }) {
  return (type === "Polygon" ? [coordinates] : coordinates).map((rings) => {
    const path = new Path2D();
    for (const ring of rings) ring.forEach(([x, y], number) => (number ? path.lineTo(x, y) : path.moveTo(x, y)));
    const furthest = (axis, sign) => rings[0].reduce((a, b) => (sign * b[axis] > sign * a[axis] ? b : a));
    const [left, top, right, bottom] = [furthest(0, -1), furthest(1, -1), furthest(0, 1), furthest(1, 1)];
    return { path, top, box: [left[0], top[1], right[0] - left[0], bottom[1] - top[1]] };
  });
}

export class FineMap {
  #overview = null;

  constructor({ size, classes }, features) {
    const parts = features.map((feature) => ({ ...feature.properties, shapes: shapesOf(feature) }));
    const ofKind = (...kinds) => parts.filter(({ metadata }) => kinds.includes(metadata.kind));
    Object.assign(this, { size, classes, uncertain: ofKind("uncertain"), marks: ofKind("zone", "hotspot") });
    this.tissue = ofKind("class", "rejected").map(({ metadata, classification, shapes }) => ({
      label: metadata.kind === "class" ? classification.name : null,
      shapes,
    }));
  }

  /** Every class, or the class `only`. Uncertain tissue is striped. */
  draw(context, view, only) {
    const reduction = Math.max(...this.size) / OVERVIEW_SIDE;
    const far = view.scale * devicePixelRatio * reduction < 1;
    if (far && this.#overview?.only !== only) this.#overview = this.#drawOverview(reduction, only);
    const layer = (target, name) =>
      far
        ? drawCells(target, view, this.#overview[name], [reduction, reduction])
        : this.#fill(target, view.box, name, only);
    layer(context, "tissue");
    stripe(context, (mask) => layer(mask, "uncertain"));
  }

  #drawOverview(reduction, only) {
    const [tissue, uncertain] = ["tissue", "uncertain"].map((name) => {
      const context = canvasOf(...this.size.map((length) => Math.ceil(length / reduction)));
      context.scale(1 / reduction, 1 / reduction);
      this.#fill(context, [0, 0, ...this.size], name, only);
      return context.canvas;
    });
    return { only, tissue, uncertain };
  }

  #fill(context, box, name, only) {
    for (const { label, shapes } of this[name]) {
      if (name === "tissue" && only !== null && label !== only) continue;
      context.fillStyle = name === "tissue" ? colourOf(this, label) : INK;
      for (const shape of shapes) if (overlaps(shape.box, box)) context.fill(shape.path, "evenodd");
    }
  }

  /** The zones and hotspots, each with its name above its highest point. */
  drawMarks(context, view) {
    const pixel = 1 / view.scale;
    Object.assign(context, { font: `600 ${12 * pixel}px system-ui, sans-serif`, textAlign: "center" });
    for (const { name, color, shapes } of this.marks) {
      for (const { path, box } of shapes) if (overlaps(box, view.box)) outline(context, view, path, css(color));
      const [x, y] = shapes.reduce((a, b) => (b.top[1] < a.top[1] ? b : a)).top;
      const place = [x, Math.max(y - 6 * pixel, 14 * pixel)];
      Object.assign(context, { strokeStyle: "#fff", lineWidth: 3 * pixel, fillStyle: INK });
      context.strokeText(name, ...place);
      context.fillText(name, ...place);
    }
  }
}
