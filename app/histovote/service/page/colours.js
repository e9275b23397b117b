// Class colours, which are those of a slide's map. A colour always stands beside its class's name.

import { el } from "./dom.js";
import { facts } from "./facts.js";

export const css = (colour) => `rgb(${colour.join(" ")})`;

/** The colour of rejected windows if `label` is null. */
export function colourOf(card, label) {
  const colours = facts.classColours;
  return css(label === null ? facts.rejectedColour : colours[card.classes.indexOf(label) % colours.length]);
}

export const swatch = (card, label) => el("i", { class: "swatch", style: { background: colourOf(card, label) } });

export const chip = (card, label) =>
  el("span", { class: "chip" }, swatch(card, label), el("bdi", { title: label }, label));
