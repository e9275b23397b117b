// The open slide: it follows the slide's job, and keeps the viewer and the panel beside it up to date.

import { pause, request, requestJson } from "../client/api.js";
import { $, announce, fill, option } from "../common/dom.js";
import { plain, showProblem } from "../common/problems.js";
import { closeView } from "../common/views.js";
import { count, perPixel, refOf } from "../common/wording.js";
import { slideLabels } from "../corrections/labels.js";
import { correctSlide } from "../corrections/panel.js";
import { Answers } from "./answers.js";
import { areasTable } from "./areas.js";
import { isActive, stateOf } from "./jobs.js";
import { offerReview } from "./review.js";
import { SlideViewer } from "./viewer/viewer.js";

const ACTIVE_MS = 400;
const IDLE_MS = 5000;

export class OpenSlide {
  job = null;
  viewer = null;
  #answers = null;
  #reviewed = null;
  #drawn = null;
  #closed = new AbortController();
  #wake = new AbortController();

  /** `onJob()` follows each change of its job. */
  constructor(id, onJob) {
    Object.assign(this, { id, onJob, path: `slides/${id}` });
    for (const part of ["canvas", "name", "state", "facts", "areas"]) fill($(`slide-${part}`));
    for (const part of ["error", "picture-problem", "pointed"]) announce(`slide-${part}`, null);
    $("slide-scale").hidden = true;
    offerReview(null);
    this.#follow();
  }

  close() {
    this.#closed.abort();
  }

  /** Look at the job now. */
  refresh() {
    this.#wake.abort();
  }

  /** Send a command, such as `cancel`. */
  async command(name, query) {
    try {
      await request(`${this.path}/${name}`, { method: "POST", query });
      showProblem(null);
      this.refresh();
    } catch (error) {
      showProblem(error.message, () => this.command(name, query));
    }
  }

  /** What to ask before deleting it. */
  get warning() {
    const { size } = slideLabels(this.id);
    return `Delete ${this.job.name} from the workspace, with its results${size ? ` and ${count(size, "label")}` : ""}?`;
  }

  showMap() {
    const only = this.#answers?.classes[$("slide-class").selectedIndex - 1] ?? null;
    if (this.#answers) this.viewer.showAnswers(this.#answers, only);
  }

  async #follow() {
    const { signal } = this.#closed;
    while (!signal.aborted) {
      this.#wake = new AbortController();
      let soon = true;
      try {
        soon = await this.#update(signal);
      } catch (error) {
        if (signal.aborted) return;
        if (error.status === 404) {
          closeView();
          return showProblem(error.message);
        }
        this.#drawn = null;
        announce("slide-error", `${plain(error.message)} The page will keep trying.`);
        await pause(ACTIVE_MS * 4, signal);
      }
      await pause(soon ? ACTIVE_MS : IDLE_MS, AbortSignal.any([signal, this.#wake.signal]));
    }
  }

  /** Returns whether more is to come. */
  async #update(signal) {
    const job = await requestJson(this.path, { signal });
    signal.throwIfAborted();
    this.job = job;
    if (job.size) (this.viewer ??= new SlideViewer(job, signal)).mpp = job.mpp?.[0];
    let answers = this.#answers;
    if (job.size && job.tile) {
      if (answers?.revision !== job.revision) answers = new Answers(job);
      const behind = answers.tiles.length < job.progress.done;
      if (behind && !(await answers.update(signal))) return true;
    }
    signal.throwIfAborted();
    if (answers !== this.#answers) offerClasses(answers.classes, this.#answers?.classes);
    this.#answers = answers;
    const complete = !isActive(job) && (answers?.tiles.length ?? 0) >= job.progress.done;
    const shown = JSON.stringify([job, answers?.tiles.length]);
    if (shown !== this.#drawn) this.#draw(complete);
    this.#drawn = shown;
    return !complete;
  }

  #draw(complete) {
    const { job } = this;
    const { done, total } = job.progress;
    $("slide-name").textContent = job.name;
    $("slide-state").textContent = stateOf(job);
    Object.assign($("slide-progress"), { hidden: !isActive(job), max: total || 1, value: done });
    $("slide-cancel").hidden = !isActive(job);
    $("slide-scan").hidden = isActive(job);
    $("slide-files").hidden = job.state !== "done";
    $("slide-facts").textContent = factsOf(job).filter(Boolean).join(" ");
    announce("slide-error", job.error && job.error.code !== "cancelled" ? plain(job.error.message) : null);
    fill($("slide-areas"), areasTable(job, this.#answers));
    const reviewable = complete && job.state === "done" ? this.#answers : null;
    if (reviewable !== this.#reviewed) offerReview(reviewable, (tile) => this.viewer.goTo(tile));
    this.#reviewed = reviewable;
    correctSlide(job);
    this.showMap();
    this.onJob();
  }
}

/** The chosen class stays, if the new model has it. */
function offerClasses(classes, earlier = []) {
  const chosen = earlier[$("slide-class").selectedIndex - 1];
  const options = classes.map((name, number) => option(number, name));
  fill($("slide-class"), option("", "All classes"), options).selectedIndex = classes.indexOf(chosen) + 1;
}

function factsOf({ model, size, mpp, summary }) {
  const source = summary?.settings.mpp ? ", as you set it" : "";
  return [
    size &&
      `${size.map((length) => length.toLocaleString("en")).join(" × ")} pixels${mpp ? ` at ${perPixel(mpp[0])}${source}` : ""}.`,
    model && `Model: ${refOf(model)}.`,
  ];
}
