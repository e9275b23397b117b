// What a slide model answers for a slide, and the tiles that counted most.

import { badge } from "../common/colours.js";
import { el, table } from "../common/dom.js";
import { chance, count, headline, percent, ranked } from "../common/wording.js";
import { cutOut } from "./viewer/picture.js";

/** `goTo(box)` shows a tile in the viewer. */
export function slideAnswer(job, goTo) {
  const { summary } = job;
  const { verdict, members, towards } = summary;
  const survival = summary.risk !== null;
  const risk = (value) => value.toFixed(2);
  const ofMember = (each) => [
    el("bdi", {}, each.name),
    survival ? risk(each.risk) : `${each.label}, ${chance(each.probabilities[each.label])}`,
    percent(each.weight),
  ];
  const tile = ({ box, share }, number) => {
    const name = `Tile ${number + 1}, with a share of ${(100 * share).toFixed(1)}%`;
    return el("button", { "aria-label": name, title: name, onclick: () => goTo(box) }, cutOut(job, box));
  };
  const title =
    verdict === "rejected"
      ? "Unlike the slides that this model knows"
      : survival
        ? `Risk: ${summary.risk_group}`
        : headline(summary);
  const classes = ranked(summary.probabilities).map(([name, value]) => [el("bdi", {}, name), chance(value)]);
  return [
    el(
      "div",
      { class: `verdict ${verdict ?? "mixed"}` },
      verdict && badge(verdict),
      el("h2", {}, el("bdi", {}, title)),
      survival && verdict !== "rejected" && el("p", {}, `Its score is ${risk(summary.risk)}. Higher is worse.`),
      el("p", { class: "note" }, `From ${count(summary.tiles, "tile")}.`),
    ),
    verdict !== "rejected" && classes.length > 0 && table("Probabilities", [summary.target, "Probability"], classes),
    el(
      "details",
      {},
      el("summary", {}, "The members"),
      table("Members", ["Member", "Answer", "Weight"], members.map(ofMember)),
    ),
    // A file of features has no picture.
    job.size && [
      el("h3", {}, "The tiles that counted most"),
      el("div", { class: "top-tiles" }, summary.top_tiles.map(tile)),
      el("p", { class: "note" }, `On the map, red tiles counted towards ${towards}, and blue ones against.`),
    ],
  ];
}
