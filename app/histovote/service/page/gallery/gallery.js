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
  /** Further items that are selected with it, and the one that a range starts from. */
  #others = new Set();
  #anchor = null;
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

  /** Every selected item that is in the list. */
  get selection() {
    return this.items.filter((item) => item === this.selected || this.#others.has(item));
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
    this.#others.clear();
    this.#following = true;
  }

  /** Go back to the first image, as after a change of order. */
  rewind() {
    [this.#start, this.#end, this.chosen, this.#anchor] = [0, PAGE, null, null];
    this.#others.clear();
    $("scroller").scrollTop = 0;
  }

  selectAll() {
    this.#others = new Set(this.items);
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

  /** Where images can be labelled, Shift selects a range, and Control or Command adds or drops one. */
  #select(item, opened, { shiftKey, ctrlKey, metaKey } = {}) {
    const several = facts.workspace && (shiftKey || ctrlKey || metaKey);
    let selection = [item];
    if (several && shiftKey) {
      const ends = [this.#anchor, item].map((each) => Math.max(0, this.items.indexOf(each)));
      selection = this.items.slice(Math.min(...ends), Math.max(...ends) + 1);
    } else if (several) {
      const others = this.selection.filter((each) => each !== item);
      selection = others.length && others.length < this.selection.length ? others : [...others, item];
    }
    this.chosen = selection.includes(item) ? item : selection.at(-1);
    this.#others = new Set(selection);
    if (!shiftKey) this.#anchor = this.chosen;
    if (several && !shiftKey) this.#draw();
    else this.#reveal();
    this.onSelect(opened && !several);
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
    if (by === undefined) this.#select(this.selected, true);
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
      if (!this.#cells.has(item)) this.#cells.set(item, new Cell(item, (event) => this.#select(item, true, event)));
      const cell = this.#cells.get(item);
      cell.draw(this.#card, item === this.selected || this.#others.has(item), item === this.selected);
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
