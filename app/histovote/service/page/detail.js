// The selected image: its verdict, pictures and tables.

import { swatch } from "./colours.js";
import { $, el, fill } from "./dom.js";
import { viewer } from "./viewer.js";
import { compositionTable, votesTable } from "./votes.js";
import { explanation, headline, kindOf, scaleNote, VERDICTS } from "./wording.js";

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
  const { name, sign } = VERDICTS[kind];
  const verdict = el(
    "div",
    { class: `verdict ${kind}` },
    el("span", { class: "badge" }, el("b", { class: `sign ${kind}`, "aria-hidden": "true" }, sign), name),
    el("h2", {}, result.label && swatch(choice.card, result.label), el("bdi", {}, headline(result))),
    el("p", {}, explanation(result)),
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
