// The row of tabs for the workspace's slides, and for those that are being added.

import { requestJson } from "../client/api.js";
import { follow, refresh } from "../client/workspace.js";
import { $, el, fill, lastPage, link, pager, redraw } from "../common/dom.js";
import { withRetry } from "../common/problems.js";
import { scaleForm } from "../common/scale.js";
import { closeView, currentView, openView, watchViews } from "../common/views.js";
import { percent } from "../common/wording.js";
import { isActive, MODEL_SCALE, NO_MODEL_SCALE, slideView, stateOf } from "./jobs.js";
import { uploadSlide } from "./upload.js";

const PAGE = 20;

let listed = { slides: [], total: 0 };
let offset = 0;
let follower;
let uploading = Promise.resolve();

export function followList() {
  follower = follow(async () => {
    listed = await requestJson("slides", { query: { offset, limit: PAGE } });
    if (offset && !listed.slides.length) return turn(lastPage(PAGE, listed.total));
    $("pick-stored").hidden = $("add-stored").hidden = !listed.folder;
    draw();
    return listed.slides.some(isActive);
  });
}

function turn(to) {
  offset = to;
  follower.reload();
}

/**
 * Add a slide after those before it: a File, or a path below the service's folder of slides. `show` opens it then,
 * unless the user has moved on. `unscaled` says that the model needs the scale of its tiles first.
 */
export function queueSlide(source, query, { show, unscaled }) {
  const abort = new AbortController();
  const name = source.name ?? source;
  const status = el("span", { class: "quiet" }, "Waiting");
  const cancel = link("Cancel", () => abort.abort());
  const node = el("span", { class: "tab" }, el("bdi", { title: name }, name), status, cancel);
  const view = currentView();
  const again = (more) => {
    abort.abort();
    queueSlide(source, { ...query, ...more }, { show });
  };
  const fail = (...parts) => {
    node.classList.add("failed");
    Object.assign(fill(status, parts), { role: "alert", className: "" });
    cancel.textContent = "Dismiss";
    node.scrollIntoView({ block: "nearest" });
  };
  const send = async () => {
    const onProgress = (share) => fill(status, `Uploading: ${percent(share)}`);
    const job = await (source instanceof File
      ? uploadSlide(source, query, onProgress, abort.signal)
      : requestJson("slides", { method: "POST", query: { ...query, path: source }, signal: abort.signal }));
    offset = 0;
    await refresh();
    abort.abort();
    if (show && currentView() === view) openView(slideView(job.id));
  };
  abort.signal.addEventListener("abort", () => {
    node.remove();
    draw();
  });
  $("uploads").append(node);
  draw();
  if (unscaled)
    return fail(
      NO_MODEL_SCALE,
      scaleForm(MODEL_SCALE, "Scan", ({ mpp }) => again({ tile_mpp: mpp })),
    );
  uploading = uploading.then(send).catch((error) => {
    const another = error.causedByFile && [" ", link("Choose another file", () => $("slide-file").click())];
    fail(withRetry(error.message, !error.causedByFile && again), another);
  });
}

function draw() {
  const { slides, total } = listed;
  const tab = ({ id, name }) => {
    const parts = [el("bdi", { title: name }, name), " ", el("span", { class: "quiet" })];
    return el("button", { class: "tab", onclick: () => openView(slideView(id)) }, parts);
  };
  redraw(
    $("slide-tabs"),
    slides.map(({ id }) => id),
    () => slides.map(tab),
  );
  redraw($("slide-pages"), [offset, total], () => pager(offset, PAGE, total, turn));
  slides.forEach((job, number) => {
    const node = $("slide-tabs").children[number];
    node.lastChild.textContent = job.state !== "done" ? stateOf(job) : job.warnings.length ? "Has a warning" : "";
    node.ariaCurrent = currentView() === slideView(job.id);
  });
  $("slides").hidden = !total && !$("uploads").children.length;
  $("show-images").ariaCurrent = !currentView().startsWith(slideView(""));
}

watchViews(draw);
$("show-images").onclick = closeView;
window.addEventListener(
  "beforeunload",
  (event) => $("uploads").querySelector(".tab:not(.failed)") && event.preventDefault(),
);
