// Training on the labels: starting it, its progress whoever started it, and what the version on screen came to.

import { requestJson } from "../client/api.js";
import { change, follow, refresh } from "../client/workspace.js";
import { $, el, link, redraw } from "../common/dom.js";
import { attempt, plain } from "../common/problems.js";
import { count, refOf } from "../common/wording.js";
import { chooseModel } from "../model/settings.js";
import { isActive } from "../slides/jobs.js";
import { flush } from "./labels.js";
import { correcting, watchCorrecting } from "./panel.js";
import { outcome, readVersions, showVersions } from "./versions.js";

/** The latest round, and the versions. */
let round = null;
let versions = [];
/** The id of the round that this page started, until its version has been chosen in the top bar. */
let own = null;
let dismissed = null;

export function watchTraining() {
  $("train").onclick = () => $("train").ariaDisabled === "true" || attempt(train, "training-problem");
  $("open-versions").onclick = showVersions;
  watchCorrecting(draw);
  follow(async () => {
    round = (await requestJson("training")).training;
    versions = await readVersions();
    draw();
    if (round?.id !== own || !round.model) return;
    own = null;
    await chooseModel(refOf(round.model));
    $("training").scrollIntoView({ block: "nearest" });
  });
}

async function train() {
  if (!(await flush())) return;
  const { model, slide } = correcting();
  own = (await requestJson("training", { method: "POST", query: { model: refOf(model), slide } })).id;
  await refresh();
}

function draw() {
  const { model, slide } = correcting();
  const running = round !== null && isActive(round);
  $("train").ariaDisabled = running && !round.model;
  $("training-running").hidden = !running;
  $("training-progress").value = round?.progress.fraction ?? 0;
  $("training-step").textContent = running ? round.progress.step : "";
  const shown = versions.find(({ ref }) => model && ref === refOf(model));
  const failure = round?.error && round.error.code !== "cancelled" && round.id !== dismissed && round.error.message;
  const dismiss = () => {
    dismissed = round.id;
    draw();
  };
  const newer = round?.model && refOf(round.model) !== shown?.ref ? refOf(round.model) : null;
  redraw($("training"), [shown, failure, newer, slide], () => [
    failure && el("p", { class: "problem" }, `The last training failed. ${plain(failure)} `, link("Dismiss", dismiss)),
    newer && el("p", {}, `The last training gave ${newer}. `, link("See the versions", showVersions)),
    shown?.training && (slide ? [el("h3", {}, `Trained ${shown.ref}`), outcome(shown)] : brief(shown)),
  ]);
}

/** Under the gallery there is room for one line. */
function brief({ ref, training }) {
  const { length } = training.effect?.warnings ?? [];
  const text = `Trained ${ref}${length ? `, with ${count(length, "warning")}` : ""}. `;
  return el("p", {}, text, link("Check and promote it", showVersions));
}

$("training-cancel").onclick = () => attempt(() => change("POST", "training/cancel"), "training-problem");
