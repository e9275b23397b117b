// A slide's picture, which OpenSeadragon draws from the service's Deep Zoom pyramid. Points are in the slide's pixels.

import { pause, request } from "../../client/api.js";
import { announce, el } from "../../common/dom.js";
import { facts } from "../../common/facts.js";
import { plain } from "../../common/problems.js";

const { Point } = OpenSeadragon;
const RETRY_MS = 2000;
const MOST_SCALE = 4;
const CUT_OUT_SIDE = 128;

// OpenSeadragon empties elements through `innerHTML`. The page's policy lets no other markup through.
globalThis.trustedTypes?.createPolicy("default", { createHTML: (text) => (text === "" ? text : null) });

const topLevel = (size) => Math.ceil(Math.log2(Math.max(...size)));

/** The page's own client fetches each piece, since it has the API key and waits for a busy service. */
async function fetchPiece(id, level, column, row, signal) {
  const { blob } = await request(`slides/${id}/slide_files/${level}/${column}_${row}.jpeg`, { type: "image/", signal });
  return createImageBitmap(blob);
}

function tileSource({ id, size }, closed) {
  return {
    width: size[0],
    height: size[1],
    tileSize: facts.deepZoom.side,
    tileOverlap: facts.deepZoom.overlap,
    minLevel: Math.min(topLevel(size), Math.floor(Math.log2(facts.deepZoom.side))),
    getTileUrl: (level, column, row) => `${id}/${level}/${column}_${row}`,
    hasTransparency: () => false,
    // OpenSeadragon never asks again for a piece that failed, so this goes on until it has it.
    async downloadTileStart(job) {
      const { level, x, y } = job.tile;
      while (!closed.aborted) {
        try {
          job.finish(await fetchPiece(id, level, x, y, closed), null, "imageBitmap");
          return announce("slide-picture-problem", null);
        } catch ({ message }) {
          if (!closed.aborted) announce("slide-picture-problem", `${plain(message)} The page will keep trying.`);
          await pause(RETRY_MS, closed);
        }
      }
    },
    downloadTileAbort() {},
  };
}

export class Picture {
  #fitted = true;

  /** It fills `node` until `signal` aborts. */
  constructor(node, job, signal) {
    this.size = job.size;
    const gestures = { clickToZoom: false, dblClickToZoom: true, dblClickDragToZoom: false, flickEnabled: false };
    this.osd = OpenSeadragon({
      element: node,
      tileSources: tileSource(job, signal),
      // The drawers that need WebGL are slow on the machines and remote desktops that have no GPU.
      drawer: "canvas",
      showNavigationControl: false,
      keyboardNavEnabled: false,
      gestureSettingsMouse: gestures,
      gestureSettingsTouch: gestures,
      gestureSettingsPen: gestures,
      animationTime: matchMedia("(prefers-reduced-motion)").matches ? 0 : 0.3,
      zoomPerScroll: 1.4,
      minZoomImageRatio: 0.5,
      maxZoomPixelRatio: MOST_SCALE,
      // Only the pieces of the sharpest level are asked for, and few at once, so that other requests get through.
      immediateRender: true,
      minPixelRatio: 0.6,
      imageLoaderLimit: 5,
      maxTilesPerFrame: 60,
      maxImageCacheCount: 500,
      timeout: 2 ** 30,
    });
    for (const name of ["drag", "scroll", "pinch", "double-click"]) {
      this.osd.addHandler(`canvas-${name}`, () => (this.#fitted = false));
    }
    this.osd.addHandler("after-resize", () => this.#fitted && queueMicrotask(() => this.osd.viewport.goHome(true)));
    signal.addEventListener("abort", () => this.osd.destroy());
  }

  /** The viewer's width and height on screen. */
  get screen() {
    const { x, y } = this.osd.viewport.getContainerSize();
    return [x, y];
  }

  /** `{box, scale}`: the part of the slide that is on screen, and the screen's pixels for each of the slide's. */
  get view() {
    const { x, y, width, height } = this.osd.viewport.getBounds(true).times(this.size[0]);
    return { box: [x, y, width, height], scale: this.screen[0] / width };
  }

  toSlide(position) {
    const { x, y } = this.osd.viewport.pointFromPixel(position, true).times(this.size[0]);
    return [x, y];
  }

  fit() {
    this.#fitted = true;
    this.osd.viewport.goHome();
  }

  zoom(factor) {
    this.#fitted = false;
    this.osd.viewport.zoomBy(factor).applyConstraints();
  }

  /** By this many of the screen's pixels. */
  pan([x, y]) {
    this.#fitted = false;
    const { viewport } = this.osd;
    viewport.panBy(viewport.deltaPointsFromPixels(new Point(x, y))).applyConstraints();
  }

  moveTo([x, y], scale) {
    this.#fitted = false;
    const zoom = (Math.min(MOST_SCALE, scale) * this.size[0]) / this.screen[0];
    this.osd.viewport.zoomTo(zoom, null, true).panTo(new Point(x, y).divide(this.size[0]), true);
  }
}

/** A small canvas, which shows a box of the slide once its pieces have come. */
export function cutOut({ id, size }, [x, y, width, height]) {
  const canvas = el("canvas", { width: CUT_OUT_SIDE, height: CUT_OUT_SIDE });
  const context = canvas.getContext("2d");
  const { side, overlap } = facts.deepZoom;
  const steps = Math.max(0, Math.floor(Math.log2(width / CUT_OUT_SIDE)));
  const step = side * 2 ** steps;
  context.scale((CUT_OUT_SIDE * 2 ** steps) / width, (CUT_OUT_SIDE * 2 ** steps) / height);
  context.translate(-x / 2 ** steps, -y / 2 ** steps);
  for (let row = Math.floor(y / step); row * step < Math.min(size[1], y + height); row++) {
    for (let column = Math.floor(x / step); column * step < Math.min(size[0], x + width); column++) {
      // A piece that fails leaves a gap. The viewer asks for the same ones, and says why.
      fetchPiece(id, topLevel(size) - steps, column, row).then(
        (piece) => context.drawImage(piece, column * side - (column && overlap), row * side - (row && overlap)),
        () => {},
      );
    }
  }
  return canvas;
}
