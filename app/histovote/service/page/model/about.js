// What a version is: a line on the empty page, its card, and its report.

import { request } from "../client/api.js";
import { chip, meaningOf } from "../common/colours.js";
import { openDialog } from "../common/dialog.js";
import { $, el, fill, save } from "../common/dom.js";
import { withRetry } from "../common/problems.js";
import { count, FUSION, isSlideModel, RULES } from "../common/wording.js";

export function showAbout(choice) {
  $("open-card").disabled = $("open-report").disabled = false;
  const { card } = choice;
  const title = `${card.name}, version ${card.version}`;
  fill(
    $("model-brief"),
    el("p", {}, el("b", {}, card.name), purpose(card)),
    classes(card),
    el("p", { class: "quiet" }, field(card)),
    !isSlideModel(card) && el("p", { class: "quiet" }, FUSION),
  );
  $("open-card").onclick = () => openDialog(`Model card: ${title}`, cardFacts(card));
  $("open-report").onclick = () => openDialog(`Report: ${title}`, report(choice));
}

function purpose(card) {
  if (isSlideModel(card)) return ` answers for a whole slide: ${card.classes.length ? card.target : "its risk"}`;
  return card.organ ? ` is for ${card.organ}, and tells apart` : " tells apart";
}

const classes = (card) =>
  el(
    "p",
    { class: "classes" },
    card.classes.map((name) => chip(card, name)),
  );

/** Each class with its meaning, if the card gives any. */
function describedClasses(card) {
  if (!card.classes.some((name) => meaningOf(card, name))) return classes(card);
  const row = (name) => [chip(card, name), el("span", {}, meaningOf(card, name))];
  return el("div", { class: "meanings" }, card.classes.map(row));
}

function field({ tile_size: side, mpp }) {
  if (!side) return "It takes slides, and not single images.";
  if (mpp === null)
    return `Each image is resized to one tile of ${side} pixels, so give it the field of view that it was trained on.`;
  return `A tile is ${side} pixels at ${mpp} µm per pixel, ${Math.round(side * mpp)} µm across. A larger image is covered with tiles.`;
}

const share = (value) => `${(100 * value).toFixed(1)}%`;

// A card's metrics and data are free-form: an imported one may hold anything there, or nothing.
function accuracy({ accuracy, accuracy_interval: interval, tiles, split }) {
  if (typeof accuracy !== "number") return "Not recorded in the card.";
  const range = Array.isArray(interval) ? ` (95% interval ${interval.map(share).join(" to ")})` : "";
  return `${share(accuracy)}${range}${tiles ? ` on ${count(tiles, "test tile")}` : ""}${split ? `, split ${split}` : ""}.`;
}

function calibration({ trust, fusion }) {
  const cure = "To mend that, run “histovote calibrate” on";
  if (!trust) return `None, so no answer is called confident. ${cure} labelled tiles.`;
  if (trust.rules[fusion].threshold === null)
    return `On ${count(trust.tiles, "tile")}: too few to call any answer confident. ${cure} more, or with a lower coverage.`;
  const aim = `For ${share(trust.coverage)} of tiles like those, the true class should be among the plausible ones.`;
  return `On ${count(trust.tiles, "tile")} that the model did not learn from. ${aim}`;
}

function describeMember({ name, description, abstains }) {
  return `${name}${description ? `: ${description}` : ""}${abstains ? " (gives no opinion on unfamiliar colours)" : ""}`;
}

function cardFacts({ digest, ...card }) {
  const list = (lines) =>
    el(
      "ul",
      {},
      lines.map((line) => el("li", {}, String(line))),
    );
  const { caveats } = card.metrics;
  const ofTiles = !isSlideModel(card);
  const rows = [
    ["Organ", card.organ],
    ["Classes", describedClasses(card)],
    ["Scale", field(card)],
    ["Members", list(card.members.map(describeMember))],
    ["Fusion rule", ofTiles && `${FUSION} This model's is ${card.fusion}, which ${RULES[card.fusion]}.`],
    ["Stain normalisation", ofTiles && (card.stain?.method ?? "None")],
    ["Accuracy", ofTiles ? accuracy(card.metrics) : "See its report."],
    ["Warnings", Array.isArray(caveats) && caveats.length > 0 && list(caveats)],
    ["Calibration", ofTiles ? calibration(card) : `On ${count(card.trust.patients, "patient")}.`],
    ["Training data", card.data.credit && String(card.data.credit)],
    ["Created", card.created.slice(0, 10)],
    ["Digest", el("code", {}, digest)],
  ];
  const onclick = () =>
    save(`${card.name}-${card.version}-card.json`, JSON.stringify({ ...card, digest }, null, 1), "application/json");
  return el(
    "div",
    { class: "card" },
    el(
      "dl",
      {},
      rows.filter(([, value]) => value).map(([name, value]) => [el("dt", {}, name), el("dd", {}, value)]),
    ),
    el("button", { onclick }, "Download the whole card"),
  );
}

/** A link can't carry the API key, so the report is fetched, and shown in report.html's sandboxed frame. */
function report({ path }) {
  const onload = async () => {
    try {
      const html = await (await request(`${path}/report`, { type: "text/html" })).blob.text();
      holder.contentDocument.querySelector("iframe").srcdoc = html;
    } catch (error) {
      const retry = error.status !== 404 && (() => fill($("about-body"), report({ path })));
      holder.replaceWith(el("p", { class: "card" }, withRetry(error.message, retry)));
    }
  };
  const holder = el("iframe", { src: "static/page/report.html", title: "Report", onload });
  return holder;
}
