// The workspace's labels, with the changes that are on their way to it. Each change can be undone and redone.

import { bytesOf, request, requestJson } from "../client/api.js";
import { follow, refresh } from "../client/workspace.js";
import { facts } from "../common/facts.js";
import { showProblem } from "../common/problems.js";
import { hashOf } from "../gallery/previews.js";

/** A label's place is this, or the id of a slide. */
export const GALLERY = "gallery";
const RETRY_MS = 5000;

/** The service's last answer. */
let saved = { slides: {}, images: {}, counts: {} };
/** Each `{place, labels, send}`, the oldest first. They are drawn over `saved` until it has them. */
const unsaved = [];
/** For each place, `{undo, redo}`: lists of `{before, after, send}`. The first two map tiles or images to labels. */
const histories = new Map();
const changes = new EventTarget();
let saving = null;
let retryTimer = null;

export const watchLabels = (listener, signal) => changes.addEventListener("change", listener, { signal });
const notify = () => changes.dispatchEvent(new Event("change"));

export function followLabels() {
  follow(async () => {
    saved = await requestJson("labels");
    notify();
  });
}

/** A Map from each labelled tile's number to its class. */
export function slideLabels(id) {
  const labels = new Map(Object.entries(saved.slides[id] ?? {}).map(([row, label]) => [Number(row), label]));
  for (const [row, label] of unsaved.flatMap((each) => (each.place === id ? [...each.labels] : []))) {
    if (label === null) labels.delete(row);
    else labels.set(row, label);
  }
  return labels;
}

export function imageLabel(item) {
  const pending = unsaved.findLast(({ labels }) => labels.has(item));
  return pending ? pending.labels.get(item) : (saved.images[item.sha256] ?? null);
}

/** `[class, number of labels]` pairs. */
export const labelCounts = () => Object.entries(saved.counts);
export const hasImageLabels = () => Object.keys(saved.images).length > 0;
export const isSaved = () => !unsaved.length;

/** A model's classes, then those that only the labels have, in the order that training gives them. */
export function withNewClasses(classes) {
  const pending = unsaved.flatMap(({ labels }) => [...new Set(labels.values())]).filter(Boolean);
  return [...new Set([...classes, ...[...Object.keys(saved.counts), ...pending].sort()])];
}

/** A `label` of null removes theirs. `revision` is that of the answers which gave the tiles' numbers. */
export function labelTiles({ id, revision }, rows, label) {
  const now = slideLabels(id);
  const changed = rows.filter((row) => (now.get(row) ?? null) !== label);
  const before = new Map(changed.map((row) => [row, now.get(row) ?? null]));
  const send = (labels) =>
    request(`slides/${id}/labels`, { method: "PATCH", query: { revision }, json: Object.fromEntries(labels) });
  if (changed.length) doStep(id, before, new Map(changed.map((row) => [row, label])), send);
}

/** `query` has the model and the mpp, which say how the images are cut into tiles. */
export function labelImages(items, label, query) {
  // An image that has not been on screen has no hash yet, so its earlier label is known only as it is sent.
  const before = new Map();
  const sent = new Map();
  const send = async (labels) => {
    for (const [item, next] of labels) {
      if (sent.get(item) === labels) continue;
      const earlier = await setImage(item, next, query);
      if (!before.has(item)) before.set(item, earlier);
      sent.set(item, labels);
    }
  };
  if (items.length) doStep(GALLERY, before, new Map(items.map((item) => [item, label])), send);
}

/** Returns its earlier label. */
async function setImage(item, label, query) {
  if (label === null) {
    const earlier = saved.images[await hashOf(item)] ?? null;
    await request(`labels/images/${item.sha256}`, { method: "DELETE" }).catch((error) => {
      if (error.code !== "label_not_found") throw error;
    });
    return earlier;
  }
  const body = await bytesOf(item.file, facts.maxBytes);
  const answer = await requestJson("labels/images", { query: { ...query, label }, body });
  item.sha256 = answer.image;
  return answer.previous;
}

/** Labelled images are learnt from at the scale that the gallery shows them at. */
export function rescaleImages(items, mpp) {
  const images = items.filter(imageLabel);
  const send = async () =>
    request("labels/images", { method: "PATCH", json: { images: images.map((item) => item.sha256), mpp } });
  if (images.length) save(GALLERY, new Map(), send);
}

function historyOf(place) {
  if (!histories.has(place)) histories.set(place, { undo: [], redo: [] });
  return histories.get(place);
}

function doStep(place, before, after, send) {
  historyOf(place).undo.push({ before, after, send });
  historyOf(place).redo = [];
  save(place, after, send);
}

/** `way` is `undo` or `redo`. Each place has its own steps, so none changes what is off screen. */
export const canStep = (place, way) => historyOf(place)[way].length > 0;

export const forgetSteps = (place) => histories.delete(place);

/** A label that someone has changed since is left as it is. */
export async function takeStep(place, way) {
  if (place === GALLERY) await flush();
  const step = historyOf(place)[way].pop();
  if (!step) return;
  historyOf(place)[way === "undo" ? "redo" : "undo"].push(step);
  const [from, to] = way === "undo" ? [step.after, step.before] : [step.before, step.after];
  const tiles = slideLabels(place);
  const now = (key) => (place === GALLERY ? imageLabel(key) : (tiles.get(key) ?? null));
  save(place, new Map([...to].filter(([key]) => now(key) === from.get(key))), step.send);
}

function save(place, labels, send) {
  unsaved.push({ place, labels, send });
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
  while (unsaved.length) {
    const [{ labels, send }] = unsaved;
    try {
      await send(labels);
    } catch (error) {
      if (error.mayPass) {
        showProblem(`The last labels are not saved yet. ${error.message}`, flush);
        retryTimer = setTimeout(flush, RETRY_MS);
        return false;
      }
      showProblem(`A label was not saved. ${error.message}`);
    }
    await refresh();
    unsaved.shift();
  }
  return true;
}

window.addEventListener("beforeunload", (event) => isSaved() || event.preventDefault());
