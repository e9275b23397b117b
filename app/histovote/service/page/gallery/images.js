// The images on the page and their results: adding, classifying, saving and clearing them.

import { request } from "../client/api.js";
import { $, announce, save } from "../common/dom.js";
import { attempt, showProblem } from "../common/problems.js";
import { closeView, currentView, openView, watchViews } from "../common/views.js";
import { assumedScale, count, isRegion, refOf } from "../common/wording.js";
import { forgetSteps, GALLERY, labelImages, rescaleImages, watchLabels } from "../corrections/labels.js";
import { offerSelection } from "../corrections/panel.js";
import { showDetail } from "../detail/detail.js";
import { showLeftOut } from "../intake/sorting.js";
import { addSlides } from "../slides/slides.js";
import { Batches } from "./batches.js";
import { arrange, clearFilters, offerClasses, watchFilters } from "./filters.js";
import { Gallery } from "./gallery.js";

const DRAW_EVERY_MS = 100;
const NARROW = matchMedia("(max-width: 860px), (max-height: 480px)");

/** Each `{name, file, result}`. Every result comes from `choice`. */
let items = [];
/** What "Clear" took away, until it is pressed again. */
let cleared = [];
let choice = null;
/** The top bar's choice. It takes the other's place with its first result, so that a failure loses none. */
let wanted = null;
let choosing = false;
let batches = null;
let timer = null;

const gallery = new Gallery((opened) => {
  drawDetail();
  // On a narrow screen the detail takes the gallery's place.
  if (opened && NARROW.matches) openView("image");
});

export function classifyWith(chosen) {
  if (wanted && chosen.mpp !== wanted.mpp) rescaleImages(items, chosen.mpp);
  wanted = chosen.key === choice?.key ? choice : chosen;
  start();
}

function takeChoice() {
  if (choice === wanted) return;
  choice = wanted;
  for (const item of [...items, ...cleared]) item.result = null;
  offerClasses(choice.card.classes);
}

function takeResults(batch, results) {
  takeChoice();
  batch.forEach((item, number) => (item.result = results[number]));
  drawSoon();
}

/** While another model is being chosen, the results are not those that the top bar names. */
export function holdDownload(held) {
  choosing = held;
  draw();
}

export function addImages(files) {
  const added = files.map(({ name, file }) => ({ name, file, result: null }));
  if (items.length) gallery.follow(added[0]);
  items = items.concat(added);
  if (!batches || batches.stopped) start();
  else batches.add(added);
  draw();
  if (items.length === 1 && NARROW.matches) openView("image");
  else closeView();
}

/** Classify every image that has no result of the top bar's choice. */
function start() {
  if (!wanted) return draw();
  if (!items.some(({ result }) => result)) takeChoice();
  batches?.stop();
  batches = new Batches(wanted, takeResults, ({ code, message }) => {
    if (code !== "slide_model") showProblem(message, start);
    else if ($("browser").offsetParent)
      showProblem(`${wanted.card.name} answers for whole slides, and not for images.`);
    draw();
  });
  showProblem(null);
  batches.add(items.filter(({ result }) => !result || choice !== wanted));
  draw();
}

function drawSoon() {
  timer ??= setTimeout(draw, DRAW_EVERY_MS);
}

function draw() {
  clearTimeout(timer);
  timer = null;
  const results = items.map(({ result }) => result).filter(Boolean);
  document.body.classList.toggle("filled", items.length > 0);
  announce("assumed", assumedScale(results));
  announce("undo-clear", cleared.length ? `Undo: bring back ${count(cleared.length, "cleared image")}` : null);
  gallery.show(arrange(items, gallery.chosen), choice?.card);
  const earlier = choice !== wanted && `${refOf(choice.card)}, with the ${choice.query.fusion} rule`;
  announce("earlier-choice", earlier ? `These results are still those of the earlier settings: ${earlier}.` : null);
  drawProgress(earlier ? 0 : results.length);
  drawDetail();
}

function drawProgress(done) {
  const waiting = done < items.length;
  const running = waiting && batches !== null && !batches.stopped;
  const total = count(items.length, "image");
  Object.assign($("classified"), { hidden: !waiting, max: items.length || 1, value: done });
  $("count").textContent = waiting ? `${done.toLocaleString("en")} of ${total}` : items.length ? total : "";
  $("count").setAttribute("aria-busy", running);

  const focused = document.activeElement;
  $("stop").hidden = !running;
  $("resume").hidden = running || !waiting || !wanted;
  $("download").disabled = running || choosing || !gallery.items.some(({ result }) => result);
  $("download").textContent = `Download CSV (${count(gallery.items.length, "image")})`;
  if (focused.hidden) $(running ? "stop" : waiting ? "resume" : "download").focus({ preventScroll: true });
}

function drawDetail() {
  showDetail(gallery.selected, choice);
  $("previous").setAttribute("aria-disabled", gallery.position <= 0);
  $("next").setAttribute("aria-disabled", gallery.position >= gallery.items.length - 1);
  const result = gallery.selected?.result;
  $("as-slide").hidden = !result || !(isRegion(result) || result.error?.code === "too_large");
  offerLabel();
}

/** The ticked images, or else the one in the detail. Rejected ones are left out of several, unless they are asked for. */
function offerLabel() {
  const { ticked, selected } = gallery;
  const usable = (ticked.length ? ticked : [selected]).filter((item) => item?.result && !item.result.error);
  const tissue = usable.filter(({ result }) => result.verdict !== "rejected");
  const rejected = ticked.length ? usable.length - tissue.length : 0;
  $("with-rejected").parentElement.hidden = !rejected;
  $("with-rejected").checked &&= rejected > 0;
  $("with-rejected").nextSibling.textContent = ` with ${count(rejected, "rejected image")}`;
  $("select-all").textContent = ticked.length ? "Select none" : "Select all shown";
  const chosen = rejected && !$("with-rejected").checked ? tissue : usable;
  const name = ticked.length ? count(chosen.length, "image") : `this ${tissue.length ? "" : "rejected "}image`;
  const apply = (label) => {
    labelImages(label === null ? usable : chosen, label, { model: refOf(choice.card), mpp: wanted.mpp });
    gallery.tick([]);
  };
  offerSelection(GALLERY, usable.length ? { name, apply } : null);
}

watchFilters((keepSelection) => {
  if (keepSelection) gallery.follow(gallery.chosen);
  else gallery.rewind();
  draw();
});
watchLabels(drawSoon);
watchViews((view) => {
  const wasReading = document.body.classList.contains("reading");
  if (document.body.classList.toggle("reading", view === "image" && items.length > 0)) {
    $("detail").focus();
    $("detail").scrollIntoView();
  } else if (wasReading) gallery.focus();
});
// A reload forgets the images, so none can be open.
if (currentView() === "image") closeView();
window.addEventListener("beforeunload", (event) => items.length && event.preventDefault());

$("stop").onclick = () => {
  $("stop").focus();
  batches.stop();
  draw();
};
$("resume").onclick = start;
$("clear").onclick = () => {
  [items, cleared] = [[], items];
  showLeftOut([]);
  clearFilters();
  forgetSteps(GALLERY);
  gallery.rewind();
  closeView();
  start();
  $("undo-clear").focus();
};
$("undo-clear").onclick = () => {
  [items, cleared] = [[...cleared, ...items], []];
  start();
  gallery.focus();
};
$("download").onclick = () => attempt(saveCsv);
$("select-all").onclick = () => gallery.tick(gallery.ticked.length ? [] : gallery.items);
$("with-rejected").onchange = offerLabel;
$("as-slide").onclick = () => addSlides([gallery.selected.file], true, wanted.mpp);
$("previous").onclick = () => gallery.step(-1);
$("next").onclick = () => gallery.step(1);
$("back").onclick = closeView;
$("detail").onkeydown = ({ key }) => {
  if (key !== "Escape") return;
  closeView();
  gallery.focus();
};

/** The service writes the rows, as `histovote predict` does, a few at a time. An image with no result is `waiting`. */
async function saveCsv() {
  const { card, query } = choice;
  const unused = { members: null, fused: null, grid: null };
  const held = gallery.items.map(({ name, result }, index) => ({
    status: "waiting",
    ...result,
    ...unused,
    index,
    source: name,
  }));
  const step = Math.ceil(1000 / (10 + card.classes.length));
  // Without the byte order mark, Excel reads names in a local code page.
  const parts = ["\ufeff"];
  for (let start = 0; start < held.length; start += step) {
    const json = { classes: card.classes, results: held.slice(start, start + step), header: !start };
    parts.push((await request("csv", { json, type: "text/csv" })).blob);
  }
  save(`${card.name}-${card.version}-${query.fusion}.csv`, new Blob(parts), "text/csv");
}
