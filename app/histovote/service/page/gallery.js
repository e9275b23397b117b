// The grid of images: one tab stop, with arrow keys inside it.

import { chip, colourOf } from "./colours.js";
import { $, el, fill } from "./dom.js";
import { forgetThumbnails, showThumbnail } from "./previews.js";
import { chance, count, explanation, kindOf, percent, ranked, VERDICTS } from "./wording.js";

const PAGE = 120;

export class Gallery {
  items = [];
  selected = null;
  #card = null;
  #limit = PAGE;
  #cells = new WeakMap();
  // Only as many cells are made as have been scrolled to, so a folder of any size stays quick.
  #end = new IntersectionObserver((changes) => changes.at(-1).isIntersecting && this.#grow(), {
    root: $("scroller"),
    rootMargin: "400px",
  });

  /** `onSelect(item, opened)`: `opened` if it was clicked or entered, rather than reached by an arrow key. */
  constructor(onSelect) {
    this.onSelect = onSelect;
    $("gallery").onkeydown = (event) => this.#press(event);
  }

  show(items, card) {
    this.items = items;
    this.#card = card;
    if (!items.includes(this.selected)) this.selected = items[0] ?? null;
    this.#draw();
  }

  /** Go back to the first image, as after a change of order. */
  rewind() {
    this.#limit = PAGE;
    this.selected = null;
    $("scroller").scrollTop = 0;
  }

  clear() {
    forgetThumbnails();
    this.rewind();
  }

  get position() {
    return this.items.indexOf(this.selected);
  }

  step(by) {
    const position = Math.max(0, Math.min(this.items.length - 1, this.position + by));
    if (position >= this.#limit && position < this.#limit + PAGE) this.#limit += PAGE;
    this.#select(this.items[position] ?? null, false);
    this.#cells.get(this.selected)?.node.scrollIntoView({ block: "nearest" });
  }

  focus() {
    this.#cells.get(this.selected)?.node.focus();
  }

  #select(item, opened) {
    this.selected = item;
    this.#draw();
    this.onSelect(item, opened);
  }

  #press(event) {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    const row = getComputedStyle($("gallery")).gridTemplateColumns.split(" ").length;
    const steps = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -row, ArrowDown: row, PageUp: -4 * row, PageDown: 4 * row };
    const by = { ...steps, Home: -Infinity, End: this.#limit - 1 - this.position }[event.key];
    // The selected image may lie beyond the cells that have been made, and then the focus is on the first.
    if (by !== undefined) this.step(this.position < this.#limit ? by : -Infinity);
    else if (event.key === "Enter" || event.key === " ") this.onSelect(this.selected, true);
    else return;
    event.preventDefault();
  }

  #grow() {
    if (this.#limit >= this.items.length) return;
    this.#limit += PAGE;
    this.#draw();
  }

  #draw() {
    const list = $("gallery");
    const focused = list.contains(document.activeElement);
    const nodes = this.items.slice(0, this.#limit).map((item) => this.#cell(item).node);
    // A cell that is already in its place is left alone, so that a click on it isn't lost.
    let place = list.firstChild;
    for (const node of nodes) {
      if (node === place) place = place.nextSibling;
      else list.insertBefore(node, place);
    }
    while (list.childElementCount > nodes.length) list.lastChild.remove();
    if (nodes.length && this.position >= nodes.length) nodes[0].tabIndex = 0;
    if (focused) this.#cells.get(this.selected)?.node.focus({ preventScroll: true });

    const hidden = this.items.length - nodes.length;
    $("more").textContent = hidden ? count(hidden, "more image") : nodes.length ? "" : "No image matches.";
    this.#end.disconnect();
    this.#end.observe($("more"));
  }

  #cell(item) {
    if (!this.#cells.has(item)) this.#cells.set(item, this.#newCell(item));
    const cell = this.#cells.get(item);
    if (cell.result !== item.result) {
      cell.result = item.result;
      cell.node.className = item.result ? kindOf(item.result) : "waiting";
      fill(cell.answer, item.result ? summary(item.result, this.#card) : el("span", { class: "quiet" }, "Waiting"));
    }
    cell.node.setAttribute("aria-selected", item === this.selected);
    cell.node.tabIndex = item === this.selected ? 0 : -1;
    return cell;
  }

  #newCell(item) {
    const image = el("img", { alt: "", draggable: "false" });
    const answer = el("div", { class: "answer" });
    const name = el("bdi", { class: "name", title: item.name }, item.file.name);
    const onclick = () => this.#select(item, true);
    showThumbnail(image, item);
    return {
      node: el("li", { role: "option", onclick }, el("div", { class: "picture" }, image), answer, name),
      answer,
    };
  }
}

function summary(result, card) {
  const kind = kindOf(result);
  const { name, sign } = VERDICTS[kind];
  const badge = el("span", { class: "badge" }, el("b", { class: `sign ${kind}`, "aria-hidden": "true" }, sign), name);
  if (!result.label && kind !== "mixed") {
    return [el("p", { class: "line" }, badge), el("p", { class: "why" }, result.reason ?? explanation(result))];
  }
  const [label, share] = kind === "mixed" ? ranked(result.composition)[0] : [result.label];
  const figure = kind === "mixed" ? percent(share) : chance(result.probabilities[label]);
  return [
    el("p", { class: "line label" }, chip(card, label), el("span", { class: "figure" }, figure)),
    el("p", { class: "line" }, badge, kind === "mixed" ? shares(result, card) : dots(result, card)),
  ];
}

/** A dot for each member with an opinion: solid if it voted for the label, and a ring in its own class's colour if not. */
function dots(result, card) {
  const voters = card.members.filter(({ name }) => !result.members[name].abstained);
  const votes = voters.map(({ name }) => [name, result.members[name].label]);
  const title = votes.map(([name, label]) => `${name}: ${label}`).join(", ");
  const dot = ([, label]) =>
    el("i", { class: label === result.label ? "" : "ring", style: { color: colourOf(card, label) } });
  return el("span", { class: "dots", role: "img", "aria-label": title, title }, votes.map(dot));
}

function shares(result, card) {
  const part = ([label, share]) => el("i", { style: { flexGrow: share, background: colourOf(card, label) } });
  return el("span", { class: "shares" }, ranked(result.composition).map(part));
}
