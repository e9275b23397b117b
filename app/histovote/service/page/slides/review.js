// Stepping through a list of a slide's tiles.

import { $ } from "../common/dom.js";
import { attempt } from "../common/problems.js";

export class Stepper {
  #key;

  /** Its elements' ids start with `id`. `none` is what it says of an empty list. `goTo(row)` shows a tile. */
  constructor(id, none, goTo) {
    Object.assign(this, { id, none, goTo });
    this.offer(null);
  }

  /** Start over with the rows that `read()` gives, unless `key` is the same. With no key, the buttons are off. */
  offer(key, read) {
    if (key === this.#key) return;
    this.#key = key;
    let rows = null;
    let place = -1;
    const step = async (by) => {
      rows ??= await read();
      if (key !== this.#key) return;
      place = Math.max(0, Math.min(rows.length - 1, place + by));
      $(`${this.id}-place`).textContent = rows.length
        ? `${place + 1} of ${rows.length.toLocaleString("en")}`
        : this.none;
      if (rows.length) this.goTo(rows[place]);
    };
    $(`${this.id}-place`).textContent = "";
    for (const [name, by] of Object.entries({ previous: -1, next: 1 })) {
      Object.assign($(`${this.id}-${name}`), { disabled: !key, onclick: () => attempt(() => step(by)) });
    }
  }
}
