// A slide's state, and what went wrong with it, beside the control that mends that.

import { change } from "../client/workspace.js";
import { $, announce, el, fill, link, option, redraw } from "../common/dom.js";
import { attempt, plain, sentence, warning } from "../common/problems.js";
import { SCALE_HINT, scaleForm } from "../common/scale.js";
import { perPixel, refOf } from "../common/wording.js";
import { isActive, MODEL_SCALE, NO_MODEL_SCALE, stateOf } from "./jobs.js";

/** Ask for a change of the open slide. A failure is shown beside its state. */
export const command = (method, path, options) => attempt(() => change(method, path, options), "slide-problem");

/** Options that `query` doesn't name stay as they are. */
export function scan(id, query) {
  return attempt(async () => {
    try {
      await change("POST", `slides/${id}/scan`, { query });
    } catch (error) {
      if (error.option !== "tile_mpp") throw error;
      const form = scaleForm(MODEL_SCALE, "Scan", ({ mpp }) => scan(id, { ...query, tile_mpp: mpp }));
      fill($("slide-problem"), NO_MODEL_SCALE, form).hidden = false;
    }
  }, "slide-problem");
}

/** `shown` is the job of the map on screen, which is another while the user looks at an earlier one. */
export function showStatus(job, shown) {
  const { id, progress, options, results } = job;
  $("slide-name").textContent = job.name;
  $("slide-state").textContent = stateOf(job);
  Object.assign($("slide-progress"), { hidden: !isActive(job), max: progress.total || 1, value: progress.done });
  $("slide-cancel").hidden = !isActive(job);
  const empty = job.summary?.tiles === 0;
  const doubtsScale = job.error?.option === "mpp" || job.error?.code === "too_coarse" || shown.summary?.wrong_scale;
  redraw($("slide-trouble"), [id, job.error, job.file_error, empty, shown.warnings, options], () => [
    job.error && failure(job),
    job.file_error && problem(job.file_error.message),
    empty && noTissue(job),
    shown.warnings.map((text) => el("div", { role: "alert" }, warning(sentence(text)))),
    doubtsScale && scaleField(job),
  ]);
  redraw($("slide-scale-field"), [id, options, doubtsScale], () => !doubtsScale && scaleField(job));
  announce("slide-facts", factsOf(job));
  const refs = [...new Set(results.map(({ model }) => refOf(model)))];
  redraw($("slide-model"), refs, () => refs.map((ref) => option(ref)));
  $("slide-model").value = refOf(job.model);
  $("remove-annotations").hidden = !job.annotated;
  $("add-annotations").textContent = job.annotated ? "Replace the annotations" : "Add annotations";
}

const problem = (message, ...controls) =>
  el(
    "p",
    { class: "problem", role: "alert" },
    plain(message),
    controls.map((each) => [" ", each]),
  );

const another = () => link("Choose another file", () => $("slide-file").click());

function failure({ id, error }) {
  if (error.code === "cancelled")
    return el(
      "p",
      {},
      "The scan was cancelled. ",
      link("Continue the scan", () => scan(id)),
    );
  if (error.option === "mpp" || error.code === "too_coarse") {
    return problem(`${error.message} Type its µm per pixel (${SCALE_HINT}), or its magnification.`);
  }
  return problem(
    error.message,
    another(),
    link("Try again", () => scan(id)),
  );
}

function noTissue({ id, options, annotated }) {
  if (annotated) return problem("No tissue was found inside the annotations.");
  const everything = options.min_tissue !== 0 && link("Scan all of it", () => scan(id, { min_tissue: 0 }));
  return problem("No tissue was found: the slide is blank, or too pale to tell from glass.", everything, another());
}

function scaleField({ id, options }) {
  const given = { value: options.mpp, empty: "the file's own" };
  return scaleForm("This slide's µm per pixel", "Scan", ({ mpp }) => scan(id, { mpp: mpp ?? "" }), given);
}

function factsOf({ size, mpp, options }) {
  const scale = mpp && ` at ${perPixel(mpp[0])}${options.mpp ? ", as you set it" : ""}`;
  return size && `${size.map((length) => length.toLocaleString("en")).join(" × ")} pixels${scale ?? ""}.`;
}
