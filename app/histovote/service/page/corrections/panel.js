// The panel for corrections, which stands under the gallery or beside the open slide.

import { download } from "../client/api.js";
import { $, announce, fill, option } from "../common/dom.js";
import { attempt } from "../common/problems.js";
import { count, isSlideModel, listed } from "../common/wording.js";
import { reviewImages } from "./labelled-images.js";
import {
  canStep,
  flush,
  GALLERY,
  hasImageLabels,
  isSaved,
  labelCounts,
  takeStep,
  watchLabels,
  withNewClasses,
} from "./labels.js";

const NEW = "new";
const NONE = "none";

/** The top bar's card, and the open slide's job. */
let card = null;
let job = null;
let classes = [];
let modelClassCount = 0;
/** For the gallery and for each slide: `{name, apply(label)}` of what is selected there. */
const selections = {};
const listeners = [];

const place = () => job?.id ?? GALLERY;
const selection = () => selections[place()];

/** The model that is being corrected, and the slide on screen. */
export const correcting = () => ({ model: job?.model ?? card, slide: job?.id ?? null });

export const watchCorrecting = (listener) => listeners.push(listener);

export function correctModel(chosen) {
  card = chosen;
  correctSlide(job);
}

/** Null returns the panel to the gallery. */
export function correctSlide(open) {
  job = open;
  const holder = $(job ? "slide-corrections" : "browser");
  if ($("corrections").parentElement !== holder) holder.append($("corrections"));
  $("corrections").hidden = job ? !job.tile || job.wholeSlide : isSlideModel(card);
  draw();
  listeners.forEach((listener) => listener());
}

export const isPainting = () => $("paint").ariaPressed === "true";

export function setPainting(on) {
  $("paint").ariaPressed = $("slide-canvas").classList.toggle("painting", on);
}

export function offerSelection(where, selected) {
  selections[where] = selected;
  announce("label-selected", selection() ? `Label ${selection().name}` : null);
}

/** A class, or null to remove labels. Undefined if a new class has no name yet, which it asks for. */
export function chosenLabel() {
  const { value } = $("label");
  if (value !== NEW) return value === NONE ? null : classes[value];
  $("new-class").setCustomValidity(tidy($("new-class").value) ? "" : "Give the new class a name first.");
  return $("new-class").reportValidity() ? typedClass(classes) : undefined;
}

/** A name as training spells it. */
const tidy = (name) => name.normalize().toLowerCase().trim().replace(/\s+/g, " ");

function typedClass(known) {
  const name = tidy($("new-class").value);
  return known.find((each) => tidy(each) === name) ?? name;
}

function draw() {
  offerClasses((job ?? card)?.classes ?? []);
  offerSelection(place(), selection());
  $("painting").hidden = !job;
  for (const way of ["undo", "redo"]) $(way).ariaDisabled = !canStep(place(), way);
  const counts = labelCounts();
  const total = counts.reduce((sum, [, number]) => sum + number, 0);
  const each = listed(
    counts.map(([name, number]) => `${number.toLocaleString("en")} ${name}`),
    "unit",
  );
  const saved = total ? `${count(total, "label")} saved: ${each}.` : "No labels yet.";
  announce("label-counts", isSaved() ? saved : "Saving…");
  $("export-labels").hidden = !total;
  $("review-labels").hidden = $("review-stored").hidden = !hasImageLabels();
}

/** A model's classes and the labels' own. The chosen one stays, unless it was another model's. */
function offerClasses(ofModel) {
  const names = withNewClasses(ofModel);
  const wasNew = Number($("label").value) >= modelClassCount;
  modelClassCount = ofModel.length;
  if (JSON.stringify(names) === JSON.stringify(classes)) return;
  let { value } = $("label");
  const chosen = value === NEW ? typedClass(names) : classes[value];
  const number = names.indexOf(chosen);
  // A class whose last label was undone is a new class again.
  if (wasNew && chosen && number < 0) [value, $("new-class").value] = [NEW, chosen];
  classes = names;
  const options = [
    names.map((name, number) => option(number, name)),
    option(NEW, "New class…"),
    option(NONE, "No label (erase)"),
  ];
  fill($("label"), options).value = number >= 0 ? number : [NEW, NONE].includes(value) ? value : 0;
  if (number >= 0 && value === NEW) $("new-class").value = "";
  $("new-class").hidden = $("label").value !== NEW;
}

watchLabels(draw);
$("label").onchange = () => {
  $("new-class").hidden = $("label").value !== NEW;
};
$("new-class").oninput = () => $("new-class").setCustomValidity("");
$("label-selected").onclick = () => {
  const label = chosenLabel();
  if (label !== undefined) selection().apply(label);
};
$("paint").onclick = () => setPainting(!isPainting());
for (const way of ["undo", "redo"]) $(way).onclick = () => takeStep(place(), way);
document.addEventListener("keydown", (event) => {
  const typing = event.target.matches("textarea, input:not([type='range'], [type='checkbox'])");
  const way = { z: event.shiftKey ? "redo" : "undo", y: "redo" }[event.key?.toLowerCase()];
  const inView = $("corrections").offsetParent && !$("about").open;
  if (way && (event.ctrlKey || event.metaKey) && !typing && inView) takeStep(place(), way);
});
$("review-labels").onclick = $("review-stored").onclick = () => reviewImages(classes);
$("export-labels").onclick = async () => (await flush()) && attempt(() => download("labels.zip"));
