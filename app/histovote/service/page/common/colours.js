// The colours of classes, as in a slide's map, and of verdicts. A colour always stands beside its name.

import { el } from "./dom.js";
import { facts } from "./facts.js";
import { VERDICTS } from "./wording.js";

export const css = (colour) => `rgb(${colour.join(" ")})`;

/** The colour of rejected windows if `label` is null. */
export function colourOf(card, label) {
  const colours = facts.classColours;
  return css(label === null ? facts.rejectedColour : colours[card.classes.indexOf(label) % colours.length]);
}

export const swatch = (card, label) => el("i", { class: "swatch", style: { background: colourOf(card, label) } });

export const sign = (kind) => el("b", { class: `sign ${kind}`, "aria-hidden": "true" }, VERDICTS[kind].sign);

export const badge = (kind) => el("span", { class: "badge" }, sign(kind), VERDICTS[kind].name);

/** What the card says that a class means, or null. */
export const meaningOf = ({ class_descriptions: meanings }, label) =>
  meanings && Object.hasOwn(meanings, label) ? meanings[label] : null;

export const chip = (card, label) =>
  el("span", { class: "chip" }, swatch(card, label), el("bdi", { title: meaningOf(card, label) ?? label }, label));
