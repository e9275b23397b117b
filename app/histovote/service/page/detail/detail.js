// The selected image: its verdict, pictures and tables.

import { badge, meaningOf, swatch } from "../common/colours.js";
import { $, el, fill } from "../common/dom.js";
import { viewer } from "./viewer.js";
import { compositionTable, votesTable } from "./votes.js";
import { explanation, headline, kindOf, scaleNote } from "../common/wording.js";

let shown = {};

export function showDetail(item, choice) {
  const result = item?.result;
  if (item === shown.item && result === shown.result) return;
  shown.abort?.abort();
  shown = { item, result, abort: new AbortController() };
  $("detail-name").textContent = item?.name ?? "";
  const waiting = item && el("p", { class: "quiet" }, "This image has not been classified yet.");
  fill($("detail-body"), result ? body(item, choice, shown.abort.signal) : waiting);
}

function body(item, choice, signal) {
  const { result } = item;
  const kind = kindOf(result);
  const meaning = meaningOf(choice.card, result.label);
  const verdict = el(
    "div",
    { class: `verdict ${kind}` },
    badge(kind),
    el("h2", {}, result.label && swatch(choice.card, result.label), el("bdi", {}, headline(result))),
    el("p", {}, explanation(result)),
    meaning && el("p", { class: "note" }, el("bdi", {}, result.label), `: ${meaning}`),
    result.scale && el("p", { class: "note" }, scaleNote(result.scale)),
  );
  const pictures = viewer(item, choice, signal);
  if (result.error) return [verdict, pictures];
  const votes = votesTable(result, choice);
  const folded = (title) => el("details", {}, el("summary", {}, title), votes);
  return [
    verdict,
    pictures,
    result.composition && compositionTable(result, choice),
    kind === "rejected" ? folded("What the members said, which is not to be trusted here") : votes,
  ];
}
