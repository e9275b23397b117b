// Training on the labels, what it changed, and making the new version the default.

import { pause, request, requestJson } from "../client/api.js";
import { $, el, fill } from "../common/dom.js";
import { plain, showProblem } from "../common/problems.js";
import { count, refOf } from "../common/wording.js";
import { isActive } from "../slides/jobs.js";
import { flush } from "./labels.js";
import { correcting } from "./panel.js";

const ASK_EVERY_MS = 300;

let onTrained;

/** `listener(ref)` gets each version that is trained while the page is open. */
export function watchTraining(listener) {
  onTrained = listener;
  $("train").onclick = () => $("train").ariaDisabled === "true" || follow(train);
  follow(latest);
}

const latest = async () => (await requestJson("training")).training;

async function train() {
  if (!(await flush())) return latest();
  const { model, slide } = correcting();
  await request("training", { method: "POST", query: { model: refOf(model), slide } });
  showProblem(null);
  return { state: "queued" };
}

/** Show a training run to its end. `first()` gives it, or null. */
async function follow(first) {
  $("train").ariaDisabled = true;
  let started = false;
  try {
    let run = await first();
    for (; run && isActive(run); run = await latest()) {
      started = true;
      const { step = "Starting", fraction = 0 } = run.progress ?? {};
      fill($("training"), el("progress", { value: fraction, "aria-label": "Training" }), ` ${step}`);
      await pause(ASK_EVERY_MS);
    }
    if (run?.error) fill($("training"), el("p", { class: "problem" }, plain(run.error.message)));
    else if (run) fill($("training"), outcome(run, started, (await requestJson("promotion")).model));
    if (started) $("training").scrollIntoView({ block: "nearest" });
    if (started && run.model) onTrained(refOf(run.model));
  } catch (error) {
    fill($("training"));
    showProblem(error.message, () => follow(started ? latest : first));
  }
  $("train").ariaDisabled = false;
}

function outcome({ model, base, held_back: heldBack, changed, notes }, open, promoted) {
  const row = ([name, { tiles, before, after }]) =>
    el(
      "tr",
      {},
      el("th", { scope: "row" }, el("bdi", {}, name)),
      [tiles, before, after].map((n) => el("td", {}, n)),
    );
  const headings = ["Your label", "Tiles", "Right before", "Right after"].map((text) => el("th", { scope: "col" }, text));
  const slides = Object.values(changed);
  const tiles = slides.reduce((sum, number) => sum + number, 0);
  return el(
    "details",
    { open },
    el("summary", {}, `Trained ${refOf(model)}`),
    el(
      "table",
      { "aria-label": "Held-back labels" },
      el("thead", {}, el("tr", {}, headings)),
      el("tbody", {}, Object.entries(heldBack).map(row)),
    ),
    el("p", { class: "note" }, `Each label was held back from training when it was tested. “Before” is ${base}.`),
    slides.length > 0 && el("p", {}, `${count(tiles, "tile")} changed class, on ${count(slides.length, "slide")}.`),
    promotion(refOf(model), promoted),
    el(
      "details",
      {},
      el("summary", {}, "Notes"),
      notes.map((note) => el("p", { class: "note" }, plain(note))),
    ),
  );
}

/** Whether a version answers when no model is named, and the button that changes that. */
function promotion(ref, promoted) {
  const [line, button] = [el("span"), el("button", { class: "link" })];
  const draw = () => {
    const now = promoted === ref;
    line.textContent = now
      ? "It is now the default for all who use this service. "
      : "It is not the service's default. ";
    button.textContent = now ? "Undo promotion" : "Promote it";
  };
  button.onclick = async () => {
    try {
      await request("promotion", promoted === ref ? { method: "DELETE" } : { method: "PUT", query: { model: ref } });
      promoted = promoted === ref ? null : ref;
      draw();
    } catch (error) {
      showProblem(error.message, button.onclick);
    }
  };
  draw();
  return el("p", {}, line, button);
}
