// The table of a slide's areas.

import { chip } from "../common/colours.js";
import { el } from "../common/dom.js";
import { percent } from "../common/wording.js";

const area = (mm2) => mm2.toFixed(3);

/** From the summary or, until there is one, from the tiles so far. */
export function areasTable({ summary, classes }, answers) {
  const areas = summary ? Object.entries(summary.classes) : sharesSoFar(answers?.tiles ?? []);
  const row = ([name, { share, area_mm2: mm2 }]) =>
    el(
      "tr",
      {},
      el("th", { scope: "row" }, chip({ classes }, name)),
      el("td", {}, percent(share)),
      summary && el("td", {}, area(mm2)),
    );
  const rows = areas.filter(([, { share }]) => share > 0).sort((a, b) => b[1].share - a[1].share);
  const headings = ["Class", ...(summary ? ["Share of tissue", "mm²"] : ["Share so far"])];
  const head = el(
    "thead",
    {},
    el(
      "tr",
      {},
      headings.map((text) => el("th", { scope: "col" }, text)),
    ),
  );
  return [
    rows.length > 0 && el("table", { "aria-label": "Areas" }, head, el("tbody", {}, rows.map(row))),
    summary && el("p", { class: "note" }, notes(summary).filter(Boolean).join(" ")),
    summary?.wrong_scale &&
      el("p", { class: "problem" }, "The tissue does not look like this scale. Check the slide's µm per pixel."),
  ];
}

function sharesSoFar(tiles) {
  const classified = tiles.filter(({ label }) => label !== null);
  const groups = Map.groupBy(classified, ({ label }) => label);
  return [...groups].map(([name, { length }]) => [name, { share: length / classified.length }]);
}

const notes = (summary) => [
  summary.tiles
    ? `${area(summary.classified_mm2)} mm² was classified, and ${percent(summary.uncertain_share)} of that is uncertain.`
    : "No tissue was found.",
  summary.rejected_mm2 > 0 && `${area(summary.rejected_mm2)} mm², dark grey on the map, could not be read.`,
  summary.ink_mm2 > 0 && `${area(summary.ink_mm2)} mm² is pen ink.`,
  summary.contrast_gain > 1 && "The slide is faded, so the model saw it with its contrast restored.",
];
