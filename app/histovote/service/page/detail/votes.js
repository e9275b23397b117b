// The tables of one image: the fused probabilities beside each member's, and a larger image's composition.

import { chip, colourOf, swatch } from "../common/colours.js";
import { el, table } from "../common/dom.js";
import { chance, percent, present, ranked, RULES } from "../common/wording.js";

function bar(card, label, value, text) {
  const filled = el("i", { style: { width: `${100 * value}%`, background: colourOf(card, label) } });
  return el("td", { class: "bar" }, el("div", {}, el("span", { class: "track" }, filled), el("span", {}, text)));
}

export function votesTable(result, { card, query }) {
  const members = card.members.map(({ name }) => name);
  const rows = ranked(result.probabilities).map(([label, probability]) => {
    const cells = members.map((name) => {
      const vote = result.members[name];
      const text = chance(vote.probabilities[label]);
      if (vote.abstained) return el("td", { class: "faint" }, text);
      if (vote.label !== label) return el("td", { class: vote.probabilities[label] < 0.005 && "faint" }, text);
      return el("td", {}, el("mark", { title: `${name} votes for ${label}` }, "✓ ", text));
    });
    const plausible = result.label && result.plausible?.includes(label);
    const name = el("div", { class: plausible && "plausible" }, chip(card, label));
    return [name, bar(card, label, probability, chance(probability)), ...cells];
  });
  const notes = [
    result.scale.windows > 1 && "Combined over the windows of tissue.",
    result.label && result.plausible && "Plausible classes are in bold.",
    members.length > 1 && `“Fused” combines the model's members: the ${query.fusion} rule ${RULES[query.fusion]}.`,
    card.trust && "It is calibrated, which means adjusted to match how often the model is right.",
    "✓ is a member's vote.",
    ...members.map((name) => result.members[name].abstained && `${name} has no opinion on this image.`),
  ];
  return [
    table("Probabilities", ["Class", "Fused", ...members], rows),
    el("p", { class: "note" }, notes.filter(Boolean).join(" ")),
  ];
}

export function compositionTable(result, { card }) {
  const row = ([label, share]) => [chip(card, label), bar(card, label, share, percent(share))];
  const rejected = `${percent(result.rejected_share)} of the windows were rejected, and are not counted.`;
  return [
    table("Composition", ["Composition", "Share of the area"], present(result.composition).map(row)),
    result.rejected_share > 0 && el("p", { class: "note" }, swatch(card, null), " ", rejected),
  ];
}
