// The user's labels. Each change is saved in the workspace as it is made, and can be undone.

import { bytesOf, request, requestJson } from "../client/api.js";
import { facts } from "../common/facts.js";
import { showProblem } from "../common/problems.js";
import { hashImage } from "./hashes.js";

const RETRY_MS = 5000;

/** A Map from row to class for each slide's id, and the class for each image's SHA-256. */
let slides = new Map();
let images = new Map();
let counts = [];
const listeners = [];
const undoSteps = [];
/** Changes that are not saved yet, the oldest first. Each is a function that sends it. */
const unsaved = [];
let saving = null;
let retryTimer = null;

export const watchLabels = (listener) => listeners.push(listener);
const notify = () => listeners.forEach((listener) => listener());

export const slideLabels = (id) => slides.get(id) ?? new Map();
export const imageLabel = (item) => images.get(item.sha256) ?? null;
export const hasImageLabels = () => images.size > 0;

/** `[class, number of labels]` pairs. */
export const labelCounts = () => counts;
export const isSaved = () => !unsaved.length;
export const canUndo = () => undoSteps.length > 0;

/** A model's classes, then those that only the labels have, in the order that training gives them. */
export function withNewClasses(classes) {
  const painted = [...slides.values()].flatMap((labels) => [...new Set(labels.values())]);
  return [...new Set([...classes, ...[...painted, ...images.values()].sort()])];
}

export async function loadLabels() {
  const found = await requestJson("labels");
  // A change that was made meanwhile is on screen, and not in this answer.
  if (unsaved.length) return;
  const rows = (labels) => new Map(Object.entries(labels).map(([row, label]) => [Number(row), label]));
  slides = new Map(Object.entries(found.slides).map(([id, labels]) => [id, rows(labels)]));
  images = new Map(Object.entries(found.images));
  counts = Object.entries(found.counts);
  notify();
}

/** A `label` of null removes theirs. */
export function labelTiles({ id, revision }, rows, label) {
  const before = rows.map((row) => [row, slideLabels(id).get(row) ?? null]);
  if (before.every(([, earlier]) => earlier === label)) return;
  undoSteps.push(() => setTiles(id, revision, before));
  setTiles(
    id,
    revision,
    rows.map((row) => [row, label]),
  );
}

function setTiles(id, revision, changes) {
  const labels = slideLabels(id);
  for (const [row, label] of changes) {
    if (label === null) labels.delete(row);
    else labels.set(row, label);
  }
  slides.set(id, labels);
  const json = Object.fromEntries(changes);
  save(() => requestJson(`slides/${id}/labels`, { method: "PATCH", query: { revision }, json }));
}

/** `query` has the model and the mpp, which say how the images are cut into tiles. */
export function labelImages(items, label, query) {
  const before = new Map();
  undoSteps.push(() =>
    items.toReversed().forEach((item) => save(() => before.has(item) && setImage(item, before.get(item), query))),
  );
  for (const item of items) save(async () => before.set(item, await setImage(item, label, query)));
}

/** Returns its earlier label. */
async function setImage(item, label, query) {
  if (label === null) {
    await hashImage(item);
    const earlier = imageLabel(item);
    if (earlier) await request(`labels/images/${item.sha256}`, { method: "DELETE" });
    images.delete(item.sha256);
    return earlier;
  }
  const body = await bytesOf(item.file, facts.maxBytes);
  const saved = await requestJson("labels/images", { query: { ...query, label }, body });
  item.sha256 = saved.image;
  images.set(saved.image, saved.label);
  return saved.previous;
}

export const undo = () => undoSteps.pop()?.();

function save(send) {
  unsaved.push(send);
  flush();
  notify();
}

/** Resolves with whether every change is saved. */
export function flush() {
  saving ??= sendAll().finally(() => {
    saving = null;
    notify();
  });
  return saving;
}

/** A change that the service refuses is dropped. One that did not reach it stays, and so do those after it. */
async function sendAll() {
  if (retryTimer !== null) showProblem(null);
  clearTimeout(retryTimer);
  retryTimer = null;
  try {
    while (unsaved.length) {
      await Promise.resolve(unsaved[0]()).catch((error) => {
        if (error.mayPass) throw error;
        showProblem(`A label was not saved. ${error.message}`);
      });
      unsaved.shift();
      if (!unsaved.length) await loadLabels();
    }
  } catch (error) {
    if (!unsaved.length) return true;
    showProblem(`The last labels are not saved yet. ${error.message}`, flush);
    retryTimer = setTimeout(flush, RETRY_MS);
  }
  return isSaved();
}

window.addEventListener("beforeunload", (event) => isSaved() || event.preventDefault());
