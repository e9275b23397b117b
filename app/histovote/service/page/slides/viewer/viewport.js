// Which part of a slide is on screen. Slide positions are in its own pixels, and screen positions in CSS pixels.

const MOST_SCALE = 4;

export class Viewport {
  centre = [0, 0];
  /** Screen pixels for each of the slide's. */
  scale = 1;
  screen = [1, 1];
  #fitted = true;

  /** `onChange()` follows each move. */
  constructor(size, onChange) {
    Object.assign(this, { size, onChange });
  }

  get #fitScale() {
    return Math.min(MOST_SCALE, ...this.size.map((length, axis) => this.screen[axis] / length));
  }

  toSlide(point) {
    return point.map((value, axis) => this.centre[axis] + (value - this.screen[axis] / 2) / this.scale);
  }

  /** A box of the slide, `[x, y, width, height]`, on a canvas. Whole pixels leave no seam between neighbours. */
  toCanvas([x, y, width, height]) {
    const along = (value, axis) =>
      Math.round(((value - this.centre[axis]) * this.scale + this.screen[axis] / 2) * devicePixelRatio);
    const [left, top] = [along(x, 0), along(y, 1)];
    return [left, top, along(x + width, 0) - left, along(y + height, 1) - top];
  }

  /** `[first, end]` across and down: the cells of a grid over the slide that are on screen. */
  cellsInView(cell) {
    const [from, to] = [this.toSlide([0, 0]), this.toSlide(this.screen)];
    return cell.map((side, axis) => [
      Math.max(0, Math.floor(from[axis] / side)),
      Math.ceil(Math.min(to[axis], this.size[axis]) / side),
    ]);
  }

  resize(screen) {
    this.screen = screen;
    if (this.#fitted) this.fit();
    else this.onChange();
  }

  fit() {
    this.moveTo(
      this.size.map((length) => length / 2),
      this.#fitScale,
    );
    this.#fitted = true;
  }

  moveTo(centre, scale = this.scale) {
    this.centre = centre.map((value, axis) => Math.max(0, Math.min(this.size[axis] - 1, value)));
    this.scale = this.#allowed(scale);
    this.#fitted = false;
    this.onChange();
  }

  /** Move the slide by this much on screen. */
  pan(by) {
    this.moveTo(this.centre.map((value, axis) => value - by[axis] / this.scale));
  }

  /** What lies under the screen's point `about` stays there. */
  zoom(factor, about = this.screen.map((length) => length / 2)) {
    const scale = this.#allowed(this.scale * factor);
    this.moveTo(
      this.toSlide(about).map((value, axis) => value - (about[axis] - this.screen[axis] / 2) / scale),
      scale,
    );
  }

  #allowed(scale) {
    return Math.max(this.#fitScale / 2, Math.min(MOST_SCALE, scale));
  }
}
