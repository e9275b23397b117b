// Slides on the page: adding them, opening one, and the controls beside it.

import { change } from "../client/workspace.js";
import { closeDialog, openDialog } from "../common/dialog.js";
import { $, announce, el } from "../common/dom.js";
import { attempt, showProblem } from "../common/problems.js";
import { closeView, currentView, watchViews } from "../common/views.js";
import { count, isSlideModel, refOf } from "../common/wording.js";
import { flush, slideLabels } from "../corrections/labels.js";
import { correctSlide, setPainting } from "../corrections/panel.js";
import { putFile, showCohort } from "./cohort.js";
import { browseFolder } from "./folder.js";
import { scanQuery } from "./jobs.js";
import { followList, queueSlide } from "./list.js";
import { OpenSlide } from "./slide.js";
import { command, scan } from "./status.js";

let choice = null;
let open = null;

/** The choice for the slides that are added from now on. Those that are scanned keep their answers. */
export function scanWith(chosen) {
  choice = chosen;
  offerScan();
}

/** A slide can be scanned with the top bar's model and rule, if those are not its own. */
function offerScan() {
  const { model, fusion } = scanQuery(choice);
  const job = open?.job;
  const otherModel = job && model && model !== refOf(job.model);
  const otherRule = fusion && job?.summary?.settings?.fusion && fusion !== job.summary.settings.fusion;
  announce("slide-scan", otherModel ? `Scan with ${model}` : otherRule ? `Use the ${fusion} rule` : null);
}

/** `sources` are files or paths. `show` opens the first, once it is there. `mpp` is for one that was an image. */
export function addSlides(sources, show = true, mpp = null) {
  const unscaled = choice && !choice.card.mpp && !isSlideModel(choice.card);
  sources.forEach((each, number) =>
    queueSlide(each, { ...scanQuery(choice), mpp }, { show: show && !number, unscaled }),
  );
}

export function startSlides() {
  watchViews(show);
  show(currentView());
  followList();
}

function show(view) {
  const id = view.match(/^slide\/([\w-]+)$/)?.[1];
  if (id === open?.id) return;
  open?.close();
  document.body.classList.toggle("viewing-slide", id !== undefined);
  for (const place of ["slide-problem", "training-problem"]) showProblem(null, null, place);
  if (id) showProblem(null);
  setPainting(false);
  correctSlide(null);
  open = id ? new OpenSlide(id, offerScan) : null;
}

/** Labels go only when the user says so. The service refuses if some have been added since this asked. */
function askToDelete({ id, path, job }) {
  const { size } = slideLabels(id);
  const remove = (labels) =>
    attempt(async () => {
      await flush();
      open?.close();
      try {
        await change("DELETE", path, { query: { labels } });
        closeDialog();
        closeView();
      } catch (error) {
        open = new OpenSlide(id, offerScan);
        if (error.code !== "has_labels") throw error;
        askToDelete({ id, path, job });
      }
    });
  const button = (text, labels) => el("button", { onclick: () => remove(labels) }, text);
  const buttons = size
    ? [button(`Delete it, and keep its ${count(size, "label")}`, "keep"), button("Delete it and its labels", "delete")]
    : button("Delete it", null);
  const text = el("p", {}, "Its results go with it. A file in the service's folder of slides stays there.");
  openDialog(`Delete ${job.name}?`, el("div", { class: "card" }, text, el("p", { class: "row" }, buttons)));
}

function fade() {
  $("slide-canvas").style.setProperty("--opacity", $("slide-opacity").value);
}

$("open-cohort").onclick = $("slide-cohort").onclick = showCohort;
$("add-slide").onclick = () => $("slide-file").click();
$("pick-stored").onclick = $("add-stored").onclick = () => browseFolder((path) => addSlides([path]));
$("slide-cancel").onclick = () => command("POST", `${open.path}/cancel`);
$("slide-scan").onclick = () => scan(open.id, scanQuery(choice));
$("slide-model").onchange = ({ target }) => scan(open.id, { model: target.value }).then(() => open?.job && open.draw());
$("slide-delete").onclick = () => askToDelete(open);
$("add-annotations").onclick = () => $("annotations-file").click();
$("annotations-file").onchange = ({ target }) =>
  attempt(() => putFile(`${open.path}/annotations`, target), "slide-problem");
$("remove-annotations").onclick = () => command("DELETE", `${open.path}/annotations`);
$("slide-class").onchange = $("slide-fine").onchange = () => open.draw();
$("compared").onchange = ({ target }) => open.compareWith(target.value);
$("show-before").onclick = () => open.showBefore(true);
$("show-after").onclick = () => open.showBefore(false);
$("slide-opacity").oninput = fade;
$("zoom-in").onclick = () => open.viewer?.picture.zoom(2);
$("zoom-out").onclick = () => open.viewer?.picture.zoom(0.5);
$("zoom-fit").onclick = () => open.viewer?.picture.fit();
fade();
