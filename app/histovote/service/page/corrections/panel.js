// The panel for corrections, which stands under the gallery or beside the open slide.

import { download } from "../client/api.js";
import { $, announce, fill, option } from "../common/dom.js";
import { count, listed } from "../common/wording.js";
import { canUndo, flush, isSaved, labelCounts, undo, watchLabels, withNewClasses } from "./labels.js";

const NEW = "new";
const NONE = "none";

/** The top bar's card, and the open slide's job. */
let card = null;
let job = null;
let classes = [];
let modelClassCount = 0;
/** For the gallery and for the slide: `{name, apply(label)}` of what is selected there. */
const selections = {};

const selection = () => selections[job ? "slide" : "gallery"];

/** The model that is being corrected, and the slide on screen. */
export const correcting = () => ({ model: job?.model ?? card, slide: job?.id ?? null });

export function correctModel(chosen) {
  card = chosen;
  draw();
}

/** Null returns the panel to the gallery. */
export function correctSlide(open) {
  job = open;
  const holder = $(job ? "slide-corrections" : "browser");
  if ($("corrections").parentElement !== holder) {
    holder.append($("corrections"));
    $("training").querySelector("details")?.removeAttribute("open");
  }
  draw();
}

export function offerSelection(place, selected) {
  selections[place] = selected;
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
  offerSelection("gallery", selections.gallery);
  $("painting").hidden = !job;
  $("undo").ariaDisabled = !canUndo();
  const counts = labelCounts();
  const total = counts.reduce((sum, [, number]) => sum + number, 0);
  const each = listed(
    counts.map(([name, number]) => `${number.toLocaleString("en")} ${name}`),
    "unit",
  );
  const saved = total ? `${count(total, "label")} saved: ${each}.` : "No labels yet.";
  $("label-counts").textContent = isSaved() ? saved : "Saving…";
  $("export-labels").hidden = !total;
}

/** A model's classes and the labels' own. The chosen one stays, unless it was another model's. */
function offerClasses(ofModel) {
  const names = withNewClasses(ofModel);
  const wasNew = Number($("label").value) >= modelClassCount;
  modelClassCount = ofModel.length;
  if (JSON.stringify(names) === JSON.stringify(classes)) return;
  let { value } = $("label");
  const chosen = value === NEW ? typedClass(names) : classes[value];
  const place = names.indexOf(chosen);
  // A class whose last label was undone is a new class again.
  if (wasNew && chosen && place < 0) [value, $("new-class").value] = [NEW, chosen];
  classes = names;
  const options = [
    names.map((name, number) => option(number, name)),
    option(NEW, "New class…"),
    option(NONE, "No label (erase)"),
  ];
  fill($("label"), options).value = place >= 0 ? place : [NEW, NONE].includes(value) ? value : 0;
  if (place >= 0 && value === NEW) $("new-class").value = "";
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
$("paint").onclick = () => {
  $("paint").ariaPressed = $("slide-canvas").classList.toggle("painting");
};
$("undo").onclick = undo;
document.addEventListener("keydown", (event) => {
  const typing = event.target.matches("input:not([type='range'])");
  const shortcut = (event.ctrlKey || event.metaKey) && !event.shiftKey && event.key === "z";
  if (shortcut && !typing && $("corrections").offsetParent) undo();
});
$("export-labels").onclick = async () => (await flush()) && download("labels.zip", "labels.zip");
