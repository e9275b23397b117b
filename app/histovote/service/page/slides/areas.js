// The tables of a slide's areas and ratios.

import { chip } from "../common/colours.js";
import { el, link, table } from "../common/dom.js";
import { percent } from "../common/wording.js";

const figure = (value) => value?.toFixed(3) ?? "";

/** From the summary or, until there is one, from the tiles so far. */
export function areasTable({ summary, classes }, answers) {
  const areas = summary ? Object.entries(summary.classes) : sharesSoFar(answers?.tiles ?? []);
  const row = ([name, { share, area_mm2: mm2 }]) => [
    chip({ classes }, name),
    percent(share),
    ...(summary ? [figure(mm2)] : []),
  ];
  const rows = areas.filter(([, { share }]) => share > 0).sort((a, b) => b[1].share - a[1].share);
  const headings = ["Class", ...(summary ? ["Share of tissue", "mm²"] : ["Share so far"])];
  return [
    rows.length > 0 && table("Areas", headings, rows.map(row)),
    summary?.tiles > 0 && el("p", { class: "note" }, notes(summary).filter(Boolean).join(" ")),
  ];
}

function sharesSoFar(tiles) {
  const classified = tiles.filter(({ label }) => label !== null);
  const groups = Map.groupBy(classified, ({ label }) => label);
  return [...groups].map(([name, { length }]) => [name, { share: length / classified.length }]);
}

const notes = (summary) => [
  `${figure(summary.classified_mm2)} mm² was classified, and ${percent(summary.uncertain_share)} of that is uncertain.`,
  summary.settings.region_sha256 && "Only the tissue inside the annotations counts.",
  summary.rejected_mm2 > 0 && `${figure(summary.rejected_mm2)} mm², dark grey on the map, could not be read.`,
  summary.ink_mm2 > 0 && `${figure(summary.ink_mm2)} mm² is pen ink.`,
  summary.contrast_gain > 1 && "The slide is faded, so the model saw it with its contrast restored.",
];

/** A ratio in a row of the cohort's tables, with its range, or why it has none. */
export function ratioText(row, { name }) {
  const [value, low, high, note] = ["", "_low", "_high", "_note"].map((end) => row[`ratio_${name}${end}`] ?? null);
  if (value === null) return note ?? "";
  return low === null || high === null || low === high
    ? figure(value)
    : `${figure(value)} (${figure(low)} to ${figure(high)})`;
}

/** The slide's ratios, and its annotations and zones. `goRound(centre, diameter)` shows a hotspot. */
export function measures({ summary, classes, mpp }, { slides, annotations, ratios, diameter }, goRound) {
  const hotspot = ({ value, x, y }) => link(figure(value), () => goRound([x, y], diameter / mpp[0]));
  const hotspots = new Map(Object.entries(summary.hotspots ?? {}));
  const ofRatio = (ratio) => [
    el("bdi", {}, ratio.name),
    ratioText(slides.rows[0], ratio),
    ...(hotspots.size ? [hotspots.has(ratio.name) && hotspot(hotspots.get(ratio.name))] : []),
  ];
  const present = classes.filter((name) => summary.classes[name].share > 0);
  const ofPart = (row) => [
    el("bdi", {}, row.annotation),
    figure(row.classified_mm2),
    ...ratios.map((ratio) => ratioText(row, ratio)),
    ...present.map((name) => percent(row[`share_${name}`] ?? 0)),
  ];
  const headings = ["Annotation or zone", "mm²", ...ratios.map(({ name }) => name), ...present];
  return [
    ratios.length > 0 &&
      table("Ratios", ["Ratio", "Value", ...(hotspots.size ? ["Hotspot"] : [])], ratios.map(ofRatio)),
    annotations.rows.length > 0 && table("Annotations and zones", headings, annotations.rows.map(ofPart)),
  ];
}
