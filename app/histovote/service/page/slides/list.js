// The row of tabs for the workspace's slides, and for those that are being uploaded.

import { requestJson } from "../client/api.js";
import { $, el, fill } from "../common/dom.js";
import { showProblem, withRetry } from "../common/problems.js";
import { closeView, currentView, openView, watchViews } from "../common/views.js";
import { percent } from "../common/wording.js";
import { isActive, slideView, stateOf } from "./jobs.js";
import { uploadSlide } from "./upload.js";

const ACTIVE_MS = 2000;

let jobs = [];
let timer = null;
let asked = 0;
let uploading = Promise.resolve();
/** Each upload's element, and each job's. They are kept, so that a click or the focus isn't lost. */
const uploads = new Set();
const tabs = new Map();

export async function refreshList() {
  const turn = ++asked;
  clearTimeout(timer);
  const found = await requestJson("slides").catch((error) => {
    if (!error.mayPass) showProblem(`The slides can't be listed. ${error.message}`, refreshList);
    return { error };
  });
  if (turn !== asked) return;
  if (!found.error) {
    jobs = found.slides;
    $("pick-stored").hidden = !found.folder;
    draw();
  }
  if (found.error ? found.error.mayPass : jobs.some(isActive)) timer = setTimeout(refreshList, ACTIVE_MS);
}

/** The open slide knows its job sooner than the list does. */
export function updateJob(job) {
  const known = jobs.find(({ id }) => id === job.id);
  if (known && known.state !== job.state) refreshList();
  if (known) Object.assign(known, job);
  draw();
}

/** Upload a slide after those before it. `show` opens it then, unless the user has moved on. */
export function queueUpload(file, query, show) {
  const abort = new AbortController();
  const status = el("span", { class: "quiet" }, "Waiting");
  const cancel = el("button", { class: "link", onclick: () => abort.abort() }, "Cancel");
  const node = el("span", { class: "tab" }, el("bdi", { title: file.name }, file.name), status, cancel);
  const view = currentView();
  const remove = () => {
    uploads.delete(node);
    draw();
  };
  const retry = () => {
    remove();
    queueUpload(file, query, show);
  };
  abort.signal.addEventListener("abort", remove);
  uploads.add(node);
  draw();
  uploading = uploading.then(async () => {
    try {
      const job = await uploadSlide(file, query, (share) => fill(status, `Uploading: ${percent(share)}`), abort.signal);
      await refreshList();
      remove();
      if (show && currentView() === view) openView(slideView(job.id));
    } catch (error) {
      node.classList.add("failed");
      Object.assign(fill(status, withRetry(error.message, !error.causedByFile && retry)), {
        role: "alert",
        className: "",
      });
      cancel.textContent = "Dismiss";
    }
  });
}

/** Scan a slide that lies below the service's --slides folder. */
export async function addStored(path, query) {
  try {
    const job = await requestJson("slides", { method: "POST", query: { ...query, path } });
    await refreshList();
    openView(slideView(job.id));
  } catch (error) {
    showProblem(error.message, () => addStored(path, query));
  }
}

function tabOf(job) {
  if (!tabs.has(job.id)) {
    const parts = [el("bdi", { title: job.name }, job.name), " ", el("span", { class: "quiet" })];
    tabs.set(job.id, el("button", { class: "tab", onclick: () => openView(slideView(job.id)) }, parts));
  }
  const tab = tabs.get(job.id);
  tab.lastChild.textContent = job.state === "done" ? "" : stateOf(job);
  tab.ariaCurrent = currentView() === slideView(job.id);
  return tab;
}

function draw() {
  const nodes = [...uploads, ...jobs.map(tabOf)];
  const shown = [...$("slide-tabs").children];
  if (nodes.length !== shown.length || nodes.some((node, number) => node !== shown[number]))
    fill($("slide-tabs"), nodes);
  $("slides").hidden = !nodes.length;
  $("show-images").ariaCurrent = !currentView().startsWith(slideView(""));
}

watchViews(draw);
$("show-images").onclick = closeView;
window.addEventListener(
  "beforeunload",
  (event) => $("slides").querySelector("span.tab:not(.failed)") && event.preventDefault(),
);
