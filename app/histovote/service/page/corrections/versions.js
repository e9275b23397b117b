// The workspace's versions: what each training did, and choosing, promoting and removing them.

import { requestJson } from "../client/api.js";
import { change, follow } from "../client/workspace.js";
import { closeDialog, openDialog } from "../common/dialog.js";
import { el, link, redraw, table } from "../common/dom.js";
import { attempt, plain, warning } from "../common/problems.js";
import { count } from "../common/wording.js";
import { chooseModel } from "../model/settings.js";

/** Oldest first. Each has `promoted` too: whether it is the default by a promotion, which can be taken back. */
export async function readVersions(signal) {
  const [{ versions }, { model }] = await Promise.all(
    ["versions", "promotion"].map((path) => requestJson(path, { signal })),
  );
  return versions.map((each) => ({ ...each, promoted: each.default && each.ref === model }));
}

export function showVersions() {
  const body = el("div", { class: "card versions" });
  const signal = openDialog("Versions", body);
  follow(async () => {
    const versions = await readVersions(signal);
    redraw(body, versions, () => versions.toReversed().map(entry));
  }, signal);
}

function entry(version) {
  const { ref, created, classes, slides, removable } = version;
  const path = `versions/${encodeURIComponent(ref)}`;
  const use = () => chooseModel(ref).then(closeDialog);
  const remove = () => confirm(`Remove ${ref} and its maps? The labels stay.`) && attempt(() => change("DELETE", path));
  const made =
    created && `Made ${new Date(created).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" })}. `;
  return el(
    "section",
    { "aria-label": ref },
    el("h3", {}, ref, version.default && " (default)"),
    el("p", { class: "note" }, made, `Shown on ${count(slides, "slide")}. Classes: ${classes.join(", ")}.`),
    outcome(version),
    el(
      "p",
      { class: "row" },
      link("Use it on this page", use),
      link("Show it on every slide", () => attempt(() => change("POST", `${path}/show`))),
      removable && link("Remove", remove),
    ),
  );
}

/** What its training did, good and bad, and only then the button that makes it everyone's default. */
export function outcome(version) {
  const { training } = version;
  if (!training) return promotion(version);
  const changed = Object.values(training.changed);
  const tiles = changed.reduce((sum, number) => sum + number, 0);
  const notes = training.notes.map((note) => el("p", { class: "note" }, plain(note)));
  return [
    heldBackTable(training),
    training.effect && effectTable(training.effect),
    changed.length > 0 && el("p", {}, `${count(tiles, "tile")} changed class, on ${count(changed.length, "slide")}.`),
    training.effect?.warnings.map(warning),
    promotion(version),
    el("details", {}, el("summary", {}, "Notes"), notes),
  ];
}

function heldBackTable({ held_back: heldBack, base }) {
  const row = ([name, { tiles, before, after }]) => [el("bdi", {}, name), tiles, before, after];
  return [
    table(
      "Held-back labels",
      ["Your label", "Tiles", "Right before", "Right after"],
      Object.entries(heldBack).map(row),
    ),
    el("p", { class: "note" }, `Each label was held back from training when it was tested. “Before” is ${base}.`),
  ];
}

function effectTable({ classes, tiles, uncertain_before: before, uncertain_after: after }) {
  const share = (value) => `${(100 * value).toFixed(1)}%`;
  const row = (each) => [
    el("bdi", {}, each.name),
    share(each.area_before),
    share(each.area_after),
    each.exemplars ? `${each.exemplars_kept} of ${each.exemplars}` : "",
  ];
  const areas = `Areas are shares of ${count(tiles, "tile")}: ${share(before)} were uncertain, and ${share(after)} are now.`;
  return [
    table("Effect on each class", ["Class", "Area before", "After", "Exemplars kept"], classes.map(row)),
    el("p", { class: "note" }, areas, " Exemplars are tiles that the earlier model keeps as examples of its classes."),
  ];
}

/** Whoever changes the default then works with it. */
function promotion({ ref, default: isDefault, promoted }) {
  const command = (method, query) => () =>
    attempt(async () => {
      await change(method, "promotion", { query });
      await chooseModel(null);
    });
  if (!isDefault) return el("p", {}, `${ref} is not the default. `, link("Promote it", command("PUT", { model: ref })));
  const undo = promoted && link("Undo promotion", command("DELETE"));
  return el("p", {}, `${ref} is the default for all who use this service. `, undo);
}
