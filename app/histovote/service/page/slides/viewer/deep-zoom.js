// A slide's picture, from the service's Deep Zoom pyramid. Level 0 is one pixel, and each next level is twice the size.

import { pause, request } from "../../client/api.js";

const LANES = 4;
const MOST_KEPT = 600;
const RETRY_MS = 2000;

export class DeepZoom {
  /** Whether the last piece that was asked for failed, and why. */
  problem = null;
  #bitmaps = new Map();
  #loading = new Set();
  #wanted = [];
  #layout = null;

  /** `onChange()` follows each piece that arrives or fails. */
  constructor(path, size, onChange, signal) {
    Object.assign(this, { path, size, onChange, signal });
    this.top = Math.ceil(Math.log2(Math.max(...size)));
    signal.addEventListener("abort", () => this.#bitmaps.forEach((bitmap) => bitmap.close()));
  }

  get busy() {
    return this.#loading.size > 0;
  }

  /** Coarser levels are drawn first, and stand in for the pieces that have not arrived. */
  draw(context, viewport) {
    this.#wanted = ["slide.dzi"];
    if (this.#layout) {
      const coarsest = Math.min(this.top, Math.floor(Math.log2(this.#layout.side)));
      const sharp = this.top + Math.ceil(Math.log2(viewport.scale * devicePixelRatio) - 0.3);
      const finest = Math.max(coarsest, Math.min(this.top, sharp));
      this.#wanted = [];
      for (let level = coarsest; level <= finest; level++) {
        const missing = this.#drawLevel(context, viewport, level);
        if (level === coarsest || level === finest) this.#wanted.push(...missing);
      }
    }
    this.#work();
  }

  /** Returns the pieces that are missing, from the middle of the screen outwards. */
  #drawLevel(context, viewport, level) {
    const { side, overlap, format } = this.#layout;
    const reduction = 2 ** (this.top - level);
    const step = side * reduction;
    const [across, down] = viewport.cellsInView([step, step]);
    const missing = [];
    for (let row = down[0]; row < down[1]; row++) {
      for (let col = across[0]; col < across[1]; col++) {
        const name = `slide_files/${level}/${col}_${row}.${format}`;
        const [x, y] = [col * step, row * step];
        const [width, height] = [Math.min(step, this.size[0] - x), Math.min(step, this.size[1] - y)];
        const bitmap = this.#bitmaps.get(name);
        if (!bitmap) {
          missing.push([Math.hypot(x + width / 2 - viewport.centre[0], y + height / 2 - viewport.centre[1]), name]);
          continue;
        }
        // The map's order is that of use, so the first is the one to drop.
        this.#bitmaps.delete(name);
        this.#bitmaps.set(name, bitmap);
        const source = [col && overlap, row && overlap, width / reduction, height / reduction];
        context.drawImage(bitmap, ...source, ...viewport.toCanvas([x, y, width, height]));
      }
    }
    return missing.sort((a, b) => a[0] - b[0]).map(([, name]) => name);
  }

  #work() {
    const next = this.#wanted.filter((name) => !this.#loading.has(name));
    for (const name of next.slice(0, LANES - this.#loading.size)) this.#load(name);
  }

  async #load(name) {
    const { signal } = this;
    this.#loading.add(name);
    try {
      const { blob } = await request(`${this.path}/${name}`, {
        type: this.#layout ? "image/" : "application/xml",
        signal,
      });
      if (name === "slide.dzi") this.#layout = readLayout(await blob.text());
      else this.#keep(name, await createImageBitmap(blob));
      this.problem = null;
    } catch (error) {
      this.problem = error.message;
      this.onChange();
      await pause(RETRY_MS, signal);
    }
    this.#loading.delete(name);
    this.onChange();
  }

  #keep(name, bitmap) {
    this.#bitmaps.set(name, bitmap);
    if (this.#bitmaps.size <= MOST_KEPT) return;
    const [[oldest, dropped]] = this.#bitmaps;
    this.#bitmaps.delete(oldest);
    dropped.close();
  }
}

// The page's security policy allows no parser of markup.
function readLayout(xml) {
  const attribute = (name) => xml.match(new RegExp(`${name}="(\\w+)"`))[1];
  return { side: Number(attribute("TileSize")), overlap: Number(attribute("Overlap")), format: attribute("Format") };
}
