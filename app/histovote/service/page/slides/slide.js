// The open slide: it follows the slide's results, and keeps the viewer and the panel beside it up to date.

import { download, requestJson } from "../client/api.js";
import { follow } from "../client/workspace.js";
import { $, el, link, option, redraw } from "../common/dom.js";
import { attempt, showProblem } from "../common/problems.js";
import { closeView } from "../common/views.js";
import { isSlideModel, refOf } from "../common/wording.js";
import { correctSlide } from "../corrections/panel.js";
import { areasTable, measures } from "./areas.js";
import { readResult } from "./result.js";
import { Stepper } from "./review.js";
import { slideAnswer } from "./slide-answer.js";
import { command, showStatus } from "./status.js";
import { SlideViewer } from "./viewer/viewer.js";

const MOST_UNCERTAIN = 500;
const FILES = { "tiles.csv": "CSV", "tiles.geojson": "GeoJSON", "outlines.geojson": "outlines", "mask.tif": "mask" };

export class OpenSlide {
  viewer = null;
  /** The result that the slide shows, and the one that it is compared with. */
  #after = null;
  #before = null;
  /** The version that the user chose to compare with, and whether its map is the one on screen. */
  #compared = null;
  #showingBefore = false;
  #tables = null;
  #closed = new AbortController();

  /** `onDraw()` follows each change. */
  constructor(id, onDraw) {
    Object.assign(this, { id, onDraw, path: `slides/${id}` });
    this.uncertain = new Stepper("review", "No tile has a class.", (row) => this.#goTo(row));
    this.changed = new Stepper("changed", "No tile changed.", (row) => this.#goTo(row));
    $("slide").ariaBusy = true;
    this.follower = follow(() => this.#load(), this.#closed.signal);
  }

  get job() {
    return this.#after?.job;
  }

  get #shown() {
    return (this.#showingBefore && this.#before) || this.#after;
  }

  close() {
    this.#closed.abort();
  }

  compareWith(ref) {
    this.#compared = ref;
    this.follower.reload();
  }

  async showBefore(showing) {
    this.#showingBefore = showing;
    if (showing) await this.follower.reload();
    else this.draw();
  }

  /** The other versions that have a finished map, and the one of them to compare with: by default, the one before. */
  #comparable({ results, model, wholeSlide }) {
    const refs = [...new Set(results.filter(({ state }) => state === "done").map((each) => refOf(each.model)))];
    const others = wholeSlide ? [] : refs.filter((ref) => ref !== refOf(model));
    const earlier = refs[refs.indexOf(refOf(model)) - 1];
    return { others, chosen: [this.#compared, earlier, others.at(-1)].find((ref) => others.includes(ref)) };
  }

  async #load() {
    const { signal } = this.#closed;
    try {
      const after = await readResult(this.id, null, this.#after, signal);
      const { chosen } = this.#comparable(after.job);
      this.#showingBefore &&= Boolean(chosen) && refOf(after.job.model) === refOf(this.job.model);
      const before = this.#showingBefore ? await readResult(this.id, chosen, this.#before, signal) : null;
      const query = { slide: this.id, model: before && chosen };
      if (after.complete) this.#tables = await readTables(query, signal);
      [this.#after, this.#before] = [after, before];
    } catch (error) {
      // A result that has just been replaced or removed is no fault: the next revision has what took its place.
      if (["not_done", "result_not_found"].includes(error.code)) return true;
      if (error.code !== "slide_not_found") throw error;
      closeView();
      return showProblem(error.message);
    }
    signal.throwIfAborted();
    this.draw();
    return !this.#after.complete;
  }

  draw() {
    const { job } = this;
    const shown = this.#shown;
    $("slide").ariaBusy = false;
    $("slide").classList.toggle("unopened", !job.size);
    if (job.size) this.viewer ??= new SlideViewer(job, this.#closed.signal);
    showStatus(job, shown.job);
    this.#drawFigures(shown);
    this.#drawPatient();
    this.#drawComparison();
    const { classes } = shown.job;
    const only = $("slide-class").value;
    redraw($("slide-class"), classes, () => [option("", "All classes"), classes.map((name) => option(name))]);
    $("slide-class").value = classes.includes(only) ? only : "";
    $("slide-class").parentElement.hidden = $("review").hidden = job.wholeSlide;
    $("slide-fine").parentElement.hidden = !shown.fineMap;
    const query = { limit: MOST_UNCERTAIN, model: refOf(shown.job.model) };
    const scanned = shown.complete && shown.job.state === "done";
    this.uncertain.offer(scanned ? shown.key : null, () => this.#readTiles("uncertain", query));
    correctSlide(job);
    this.viewer?.show(shown, shown !== this.#after);
    this.onDraw();
  }

  #drawFigures({ job, answers }) {
    const tables = job.summary && !job.wholeSlide ? this.#tables : null;
    const goTo = (box) => this.viewer.goTo(box);
    const goRound = (...circle) => this.viewer.goRound(...circle);
    redraw($("slide-areas"), [job.id, job.summary, answers?.tiles.length], () =>
      isSlideModel(job.summary) ? slideAnswer(job, goTo) : areasTable(job, answers),
    );
    redraw($("slide-measures"), [job.id, job.summary, tables], () => tables && measures(job, tables, goRound));
    const stem = job.name
      .split("/")
      .at(-1)
      .replace(/\.\w+(, scene (\d+))?$/, (_, __, scene) => (scene ? `-${scene}` : ""));
    const save = (file) =>
      attempt(() => download(`${this.path}/${file}`, `${stem}.${file}`, { model: refOf(job.model) }));
    redraw($("slide-files"), [job.id, job.model, job.files], () => [
      job.files.length > 0 && "Download:",
      job.files.map((file) => link(FILES[file] ?? file.split(".")[0], () => save(file))),
    ]);
  }

  /** A table of patients may know the slide by its path or its file's name. That entry is then the one to change. */
  #drawPatient() {
    const { id, name } = this.job;
    const [row] = this.#tables?.slides.rows ?? [];
    const entry = [name, name.split("/").at(-1)].find((each) => this.#tables?.entries.includes(each)) ?? row?.slide;
    const onchange = ({ target }) =>
      command("PATCH", "study", { json: { patients: { [entry]: target.value.trim() || null } } });
    const attributes = { value: row?.patient, maxlength: 200, disabled: !row, "aria-label": "Patient", onchange };
    redraw($("slide-patient"), [id, entry, row?.patient], () => el("input", attributes));
  }

  #drawComparison() {
    const { job } = this;
    const { others, chosen } = this.#comparable(job);
    $("comparison").hidden = !chosen;
    redraw($("compared"), others, () => others.map((ref) => option(ref)));
    $("compared").value = chosen;
    const before = this.#shown !== this.#after;
    [$("show-before").ariaPressed, $("show-after").ariaPressed] = [before, !before];
    const key = chosen && this.#after.complete ? `${this.#after.key} ${chosen}` : null;
    this.changed.offer(key, () => this.#readTiles("changed", { before: chosen }));
  }

  async #readTiles(list, query) {
    return (await requestJson(`${this.path}/${list}`, { query })).tiles;
  }

  #goTo(row) {
    const { answers } = this.#shown;
    this.viewer.goTo(answers.box(answers.tiles[row].cell), row);
  }
}

async function readTables(query, signal) {
  const [cohort, study] = await Promise.all([
    requestJson("cohort", { query, signal }),
    requestJson("study", { signal }),
  ]);
  return { ...cohort, ratios: study.ratios, diameter: study.hotspot, entries: Object.keys(study.patients) };
}
