// The page's state, and the wiring between its parts.

import { showAbout } from "./about.js";
import { Batches } from "./batches.js";
import { toCsv } from "./csv.js";
import { showDetail } from "./detail.js";
import { $, announce, save } from "./dom.js";
import { arrange, resetFilters, watchFilters } from "./filters.js";
import { Gallery } from "./gallery.js";
import { takeFiles } from "./intake.js";
import { watchSettings } from "./settings.js";
import { count } from "./wording.js";

const DRAW_EVERY_MS = 100;

/** Each `{name, file, result}`. Every result comes from the present `choice`. */
let items = [];
let choice = null;
let batches = null;
let timer = null;

const gallery = new Gallery((_, opened) => {
  drawDetail();
  if (!opened) return;
  document.body.classList.add("reading");
  // On a narrow screen the detail takes the gallery's place.
  if (!$("browser").offsetParent) {
    $("detail").focus();
    $("detail").scrollIntoView();
  }
});

function draw() {
  clearTimeout(timer);
  timer = null;
  const waiting = items.filter(({ result }) => !result).length;
  const running = waiting > 0 && batches !== null && !batches.stopped;
  document.body.classList.toggle("filled", items.length > 0);
  Object.assign(document.querySelector("progress"), {
    hidden: !waiting,
    max: items.length || 1,
    value: items.length - waiting,
  });
  const total = count(items.length, "image");
  $("count").textContent = waiting
    ? `${(items.length - waiting).toLocaleString("en")} of ${total}`
    : items.length
      ? total
      : "";
  $("count").setAttribute("aria-busy", running);
  $("stop").hidden = !running;
  $("resume").hidden = running || !waiting || !choice;
  $("download").disabled = running || waiting === items.length;
  gallery.show(arrange(items), choice?.card);
  drawDetail();
}

function drawDetail() {
  showDetail(gallery.selected, choice);
  $("previous").setAttribute("aria-disabled", gallery.position <= 0);
  $("next").setAttribute("aria-disabled", gallery.position >= gallery.items.length - 1);
}

function drawSoon() {
  timer ??= setTimeout(draw, DRAW_EVERY_MS);
}

/** Classify every image that has no result. */
function start() {
  batches?.stop();
  batches =
    choice &&
    new Batches(choice, drawSoon, (error) => {
      announce("problem", error.message);
      draw();
    });
  if (choice) announce("problem", null);
  batches?.add(items.filter(({ result }) => !result));
  draw();
}

function add(files, skipped) {
  const added = files.map(({ name, file }) => ({ name, file, result: null }));
  const left = skipped
    ? `Left out ${count(skipped, "file")} that ${skipped === 1 ? "is not an image" : "are not images"}.`
    : "";
  $("skipped").textContent = added.length ? left : `That folder has no images. ${left}`;
  if (!added.length) return;
  items = items.concat(added);
  resetFilters(choice?.card);
  gallery.selected = added[0];
  document.body.classList.toggle("reading", items.length === 1);
  if (!batches || batches.stopped) start();
  else batches.add(added);
  draw();
  gallery.step(0);
}

takeFiles(add);
watchFilters(() => {
  gallery.rewind();
  draw();
});
$("stop").onclick = () => {
  batches.stop();
  draw();
  $("resume").focus();
};
$("resume").onclick = start;
$("clear").onclick = () => {
  items = [];
  $("skipped").textContent = "";
  gallery.clear();
  start();
  $("pick-files").focus();
};
$("download").onclick = () => {
  const { card, query } = choice;
  save(`${card.name}-${card.version}-${query.fusion}.csv`, toCsv(items, card.classes), "text/csv");
};
$("previous").onclick = () => gallery.step(-1);
$("next").onclick = () => gallery.step(1);
$("back").onclick = () => {
  document.body.classList.remove("reading");
  gallery.focus();
};
$("detail").onkeydown = ({ key }) => {
  if (key === "Escape") $("back").click();
};

await watchSettings((chosen) => {
  choice = chosen;
  for (const item of items) item.result = null;
  showAbout(choice);
  resetFilters(choice?.card);
  start();
});
