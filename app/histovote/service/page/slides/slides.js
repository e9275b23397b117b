// Slides on the page: adding them, opening one, and the buttons beside it.

import { download, request } from "../client/api.js";
import { $ } from "../common/dom.js";
import { showProblem } from "../common/problems.js";
import { closeView, currentView, watchViews } from "../common/views.js";
import { refOf } from "../common/wording.js";
import { loadLabels, watchLabels } from "../corrections/labels.js";
import { correctSlide } from "../corrections/panel.js";
import { browseFolder } from "./folder.js";
import { scanQuery } from "./jobs.js";
import { addStored, queueUpload, refreshList, updateJob } from "./list.js";
import { OpenSlide } from "./slide.js";

let choice = null;
let open = null;

/** The choice for the slides that are added from now on. Those that are scanned keep their answers. */
export function scanWith(chosen) {
  choice = chosen;
  nameModel();
}

/** The button that scans again names the top bar's model, if that is not the slide's. */
function nameModel() {
  const other = choice && open?.job && refOf(choice.card) !== refOf(open.job.model);
  $("slide-scan").textContent = other ? `Scan again with ${refOf(choice.card)}` : "Scan again";
}

function showJob() {
  updateJob(open.job);
  nameModel();
}

/** `show` opens the first, once it is uploaded. */
export function addSlides(files, show = true) {
  const query = scanQuery(choice);
  files.forEach((file, number) => queueUpload(file, query, show && number === 0));
}

export function refreshSlides() {
  open?.refresh();
  refreshList();
}

export function startSlides() {
  watchViews(show);
  watchLabels(() => open?.viewer?.draw());
  window.addEventListener("focus", refreshSlides);
  show(currentView());
  refreshList();
}

function show(view) {
  const id = view.match(/^slide\/([\w-]+)$/)?.[1];
  if (id === open?.id) return;
  open?.close();
  document.body.classList.toggle("viewing-slide", id !== undefined);
  correctSlide(null);
  open = id ? new OpenSlide(id, showJob) : null;
}

async function remove(slide) {
  try {
    await request(slide.path, { method: "DELETE", query: { labels: "delete" } });
    if (slide === open) closeView();
    await Promise.all([refreshList(), loadLabels()]);
  } catch (error) {
    showProblem(error.message, () => remove(slide));
  }
}

function fade() {
  $("slide-canvas").style.setProperty("--opacity", $("slide-opacity").value);
}

$("add-slide").onclick = () => $("slide-file").click();
$("pick-stored").onclick = () => browseFolder((path) => addStored(path, scanQuery(choice)));
$("slide-cancel").onclick = () => open.command("cancel");
$("slide-scan").onclick = () => open.command("scan", { ...scanQuery(choice), mpp: choice?.query.mpp ?? "" });
$("slide-delete").onclick = () => open.job && confirm(open.warning) && remove(open);
$("slide-class").onchange = () => open.showMap();
$("slide-opacity").oninput = fade;
$("zoom-in").onclick = () => open.viewer?.viewport.zoom(2);
$("zoom-out").onclick = () => open.viewer?.viewport.zoom(0.5);
$("zoom-fit").onclick = () => open.viewer?.viewport.fit();
for (const button of $("slide-files").querySelectorAll("button")) {
  button.onclick = () =>
    download(`${open.path}/${button.value}`, `${open.job.name.replace(/\.\w+$/, "")}.${button.value}`);
}
fade();
