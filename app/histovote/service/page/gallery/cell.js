// One image in the gallery: its thumbnail, its answer in short, and its name.

import { badge, chip, colourOf } from "../common/colours.js";
import { el, fill } from "../common/dom.js";
import { byArea, chance, explanation, kindOf, present } from "../common/wording.js";
import { imageLabel } from "../corrections/labels.js";
import { dropThumbnail, showThumbnail } from "./previews.js";

export class Cell {
  #image = el("img", { alt: "", draggable: "false" });
  #answer = el("div", { class: "answer" });
  #given = el("bdi", { class: "given", title: "Your label" });
  #result;

  /** `onTick()` follows a press of its tick box, with which a finger selects several images. */
  constructor(item, onclick, onTick) {
    this.item = item;
    const name = el("bdi", { class: "name", title: item.name }, item.file.name);
    const tick = el("span", { class: "tick with-workspace", title: "Select it with others", "aria-hidden": "true" });
    tick.onclick = (event) => {
      event.stopPropagation();
      onTick();
    };
    const picture = el("div", { class: "picture" }, this.#image, this.#given, tick);
    this.node = el("li", { role: "option", onclick }, picture, this.#answer, name);
    showThumbnail(this.#image, item, () => this.#drawLabel());
  }

  /** `current` is the one image that the detail shows. It is `selected` while none is `ticked`. */
  draw(card, { selected, ticked, current }) {
    const { result } = this.item;
    if (result !== this.#result) {
      this.#result = result;
      this.node.className = result ? kindOf(result) : "waiting";
      fill(this.#answer, result ? summary(result, card) : el("span", { class: "quiet" }, "Waiting"));
    }
    this.node.setAttribute("aria-selected", selected);
    this.node.toggleAttribute("data-ticked", ticked);
    this.node.tabIndex = current ? 0 : -1;
    this.#drawLabel();
  }

  #drawLabel() {
    const label = imageLabel(this.item);
    const text = label ? `✎ ${label}` : "";
    if (this.#given.textContent !== text) this.#given.textContent = text;
  }

  remove() {
    dropThumbnail(this.#image);
    this.node.remove();
  }
}

const line = (...parts) => el("p", { class: "line" }, parts);
const why = (text) => text && el("p", { class: "why" }, text);

function summary(result, card) {
  const { label, reason } = result;
  const kind = kindOf(result);
  const firstSentence = reason?.split(/(?<=\.) /)[0];
  if (kind === "mixed") return [line(badge(kind), shares(result, card)), why(byArea(result)), why(firstSentence)];
  if (!label) return [line(badge(kind)), why(reason ?? explanation(result))];
  const figure = el("span", { class: "figure", title: "Probability" }, chance(result.probabilities[label]));
  return [
    el("p", { class: "line label" }, chip(card, label), figure),
    line(badge(kind), dots(result, card)),
    why(firstSentence),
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
  return el("span", { class: "shares" }, present(result.composition).map(part));
}
