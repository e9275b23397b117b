// The grid of images: one tab stop, with arrow keys inside it.

import { $, announce } from "../common/dom.js";
import { facts } from "../common/facts.js";
import { count } from "../common/wording.js";
import { Cell } from "./cell.js";

const PAGE = 120;
const MOST_AT_ONCE = 5 * PAGE;

export class Gallery {
  items = [];
  /** The item that the user selected or added last. It stays selected even while a filter hides it. */
  chosen = null;
  /** The items that were ticked to be labelled together. */
  #ticked = new Set();
  /** The item that a range starts from, and the one that a plain click has just selected. */
  #anchor = null;
  #clicked = null;
  #following = false;
  #card = null;
  // Only the items from #start to #end have cells, so that a folder of any size stays quick.
  #start = 0;
  #end = PAGE;
  #cells = new Map();
  #bottom = new IntersectionObserver((changes) => changes.at(-1).isIntersecting && this.#grow(), {
    root: $("scroller"),
    rootMargin: "400px",
  });

  /** `onSelect(opened)`: `opened` if the item was clicked or entered, rather than reached by an arrow key. */
  constructor(onSelect) {
    this.onSelect = onSelect;
    $("gallery").onkeydown = (event) => this.#press(event);
    $("gallery").ariaMultiSelectable = facts.workspace;
    $("earlier").onclick = () => {
      this.#select(this.items[this.#start - 1], false);
      this.focus();
    };
  }

  get selected() {
    return this.chosen ?? this.items[0] ?? null;
  }

  /** The ticked items that are in the list. */
  get ticked() {
    return this.items.filter((item) => this.#ticked.has(item));
  }

  /** -1 while a filter hides the selected item. */
  get position() {
    return this.items.indexOf(this.selected);
  }

  show(items, card) {
    this.items = items;
    this.#card = card;
    if (this.#start >= items.length) [this.#start, this.#end] = [0, PAGE];
    if (this.#following) this.#reveal();
    else this.#draw();
    this.#following &&= this.chosen?.result === null;
  }

  /** Select an item, and keep it in sight until its result has given it its place. */
  follow(item) {
    this.chosen = this.#anchor = item;
    this.#untick();
    this.#following = true;
  }

  /** Go back to the first image, as after a change of order. */
  rewind() {
    [this.#start, this.#end, this.chosen, this.#anchor] = [0, PAGE, null, null];
    this.#untick();
    $("scroller").scrollTop = 0;
  }

  /** Tick these items, and no others. */
  tick(items) {
    this.#untick();
    this.#ticked = new Set(items);
    this.#draw();
    this.onSelect(false);
  }

  step(by, keys) {
    const position = Math.max(0, Math.min(this.items.length - 1, this.position + by));
    if (this.items.length) this.#select(this.items[position], false, keys);
  }

  focus() {
    this.#reveal();
    $("gallery").querySelector("[tabindex='0']")?.focus();
  }

  #untick() {
    this.#ticked.clear();
    this.#clicked = null;
  }

  /** Where images can be labelled, Shift ticks a range, and Control or Command ticks or unticks one. */
  #select(item, opened, { shiftKey, ctrlKey, metaKey, pointerType } = {}) {
    const several = facts.workspace && (shiftKey || ctrlKey || metaKey);
    if (several && !shiftKey) {
      // As in a file manager, it adds to the image that was clicked before.
      if (this.#clicked && this.#clicked !== item) this.#ticked.add(this.#clicked);
      return this.#toggle(item);
    }
    if (several) {
      const ends = [this.#anchor ?? (pointerType ? item : this.selected), item].map((each) => this.items.indexOf(each));
      if (ends[0] < 0) ends[0] = ends[1];
      this.#anchor = this.items[ends[0]];
      this.#ticked = new Set(this.items.slice(Math.min(...ends), Math.max(...ends) + 1));
    } else {
      if (pointerType === "mouse") this.#ticked.clear();
      this.#anchor = item;
    }
    this.#clicked = pointerType && !several ? item : null;
    this.chosen = item;
    this.#reveal();
    this.onSelect(opened && !several);
  }

  #toggle(item) {
    if (!this.#ticked.delete(item)) this.#ticked.add(item);
    this.chosen = this.#anchor = item;
    this.#clicked = null;
    this.#draw();
    this.onSelect(false);
  }

  #reveal() {
    const { position } = this;
    if (position >= 0) {
      const page = position - (position % PAGE);
      const [start, end] = [Math.min(this.#start, page), Math.max(this.#end, page + PAGE)];
      const far = end - start > Math.max(MOST_AT_ONCE, this.#end - this.#start + PAGE);
      [this.#start, this.#end] = far ? [Math.max(0, page - PAGE), page + PAGE] : [start, end];
    }
    this.#draw();
    this.#cells.get(this.selected)?.node.scrollIntoView({ block: "nearest" });
  }

  #press(event) {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    const row = getComputedStyle($("gallery")).gridTemplateColumns.split(" ").length;
    const steps = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -row, ArrowDown: row, PageUp: -4 * row, PageDown: 4 * row };
    const by = { ...steps, Home: -Infinity, End: Infinity }[event.key];
    if (by === undefined && event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    // If the selected item has no cell, the focus is on the first that has.
    if (!this.#cells.has(this.selected)) this.chosen = this.items[this.#start];
    if (event.key === " " && facts.workspace) this.#toggle(this.selected);
    else if (by === undefined) this.#select(this.selected, true);
    else this.step(by, event);
  }

  #grow() {
    if (this.#end >= this.items.length) return;
    this.#end += PAGE;
    this.#draw();
  }

  #draw() {
    const list = $("gallery");
    const focused = list.contains(document.activeElement);
    const shown = new Set(this.items.slice(this.#start, this.#end));
    for (const [item, cell] of this.#cells) {
      if (!shown.has(item) && this.#cells.delete(item)) cell.remove();
    }
    // A cell that is already in its place is left alone, so that a click on it isn't lost.
    let place = list.firstChild;
    for (const item of shown) {
      const onclick = (event) => this.#select(item, true, event);
      if (!this.#cells.has(item)) this.#cells.set(item, new Cell(item, onclick, () => this.#toggle(item)));
      const cell = this.#cells.get(item);
      const [ticked, current] = [this.#ticked.has(item), item === this.selected];
      cell.draw(this.#card, { selected: this.#ticked.size ? ticked : current, ticked, current });
      if (cell.node === place) place = place.nextSibling;
      else list.insertBefore(cell.node, place);
    }
    if (shown.size && !shown.has(this.selected)) list.firstChild.tabIndex = 0;
    if (focused) this.#cells.get(this.selected)?.node.focus({ preventScroll: true });

    const below = this.items.length - this.#end;
    announce("earlier", this.#start ? count(this.#start, "earlier image") : null);
    $("more").textContent = below > 0 ? count(below, "more image") : shown.size ? "" : "No image matches.";
    this.#bottom.disconnect();
    this.#bottom.observe($("more"));
  }
}
