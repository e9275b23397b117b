// The image beside its overlay: a class map, or the evidence for a class.

import { bytesOf, requestJson } from "./api.js";
import { el, fill, option } from "./dom.js";
import { facts } from "./facts.js";
import { paintClasses, paintEvidence, rampGradient, windowAt } from "./paint.js";
import { fetchPreview } from "./previews.js";
import { chance, ranked } from "./wording.js";

const SIDE = 2048;

// These outlast the image, since a reviewer wants the same view of the next one.
const view = { opacity: facts.evidenceOpacity, enlarged: false };

/** The viewer for an item that has a result. What it has asked for is dropped when `signal` aborts. */
export function viewer(item, choice, signal) {
  const { error, scale, verdict } = item.result;
  const node = el("div", { class: "viewer" });
  const show = async () => {
    const preview = await fetchPreview(item, SIDE, signal);
    const bitmap = await createImageBitmap(preview.blob);
    signal.throwIfAborted();
    const plain = el("figure", {}, frame(bitmap, "The image", scaleBar(scale, preview)), plainCaption(node, preview));
    fill(node, plain, !error && verdict !== "rejected" && overlay(item, choice, bitmap, preview, signal));
    node.style.setProperty("--shape", preview.width / preview.height);
    node.classList.toggle("wide", preview.width > 2 * preview.height);
    node.classList.toggle("enlarged", view.enlarged);
  };
  show().catch(({ message }) => fill(node, !error && el("p", { class: "problem" }, message)));
  return fill(node, !error && el("div", { class: "placeholder" }));
}

function frame(bitmap, label, ...layers) {
  const canvas = el("canvas", { width: bitmap.width, height: bitmap.height, role: "img", "aria-label": label });
  canvas.getContext("2d").drawImage(bitmap, 0, 0);
  return el("div", { class: "frame" }, canvas, layers);
}

function plainCaption(node, { width, height }) {
  const onclick = ({ target }) => {
    view.enlarged = node.classList.toggle("enlarged");
    target.textContent = view.enlarged ? "Side by side" : "Enlarge";
  };
  const button = el("button", { class: "link enlarge", onclick }, view.enlarged ? "Side by side" : "Enlarge");
  return el(
    "figcaption",
    {},
    el("span", {}, `${width.toLocaleString("en")} × ${height.toLocaleString("en")} pixels`),
    button,
  );
}

/** A bar of a round length, up to a third of the width. */
function scaleBar(scale, { width }) {
  if (!scale?.mpp) return null;
  const most = (width * scale.mpp) / 3;
  const power = 10 ** Math.floor(Math.log10(most));
  const length = Number(([5, 2, 1].find((first) => first * power <= most) * power).toPrecision(1));
  const text = `${length} µm${scale.source === "assumed" ? " (assumed)" : ""}`;
  const style = { width: `${(100 * length) / (3 * most)}%` };
  return el("span", { class: "scale-bar", style }, el("span", {}, text));
}

function overlay(item, choice, bitmap, size, signal) {
  const { result } = item;
  const { card } = choice;
  const paint = el("canvas", { class: "paint" });
  const message = el("p", { class: "message", role: "status" });
  const picture = frame(bitmap, "The overlay", paint, message);
  const caption = el("figcaption");

  const kinds = [result.composition && option("classes", "Class map"), option("evidence", "Evidence")];
  const kind = el("select", { id: "overlay-kind" }, kinds);
  const label = el("select", { id: "overlay-label" });
  const member = el(
    "select",
    { id: "overlay-member" },
    option("", "All, fused"),
    card.members.map(({ name }) => option(name)),
  );
  const opacity = el("input", {
    id: "overlay-opacity",
    type: "range",
    min: 0,
    max: 1,
    step: 0.05,
    value: view.opacity,
  });
  const field = (name, control) => el("div", {}, el("label", { for: control.id }, name), control);

  const answers = new Map();
  const explain = async (name) => {
    const body = await bytesOf(item.file, facts.maxBytes);
    return requestJson(`${choice.path}/explain`, { query: { ...choice.query, label: name }, body, signal });
  };
  let turn = 0;

  async function draw() {
    const mine = ++turn;
    const classes = kind.value === "classes";
    member.parentElement.hidden = classes || card.members.length === 1;
    message.textContent = "";
    fill(caption, classes ? el("span", {}, "Striped windows are uncertain.") : rampLegend());
    if (classes) return paintClasses(paint, result.grid, size, card, label.value || null);
    paint.width = 1;
    message.textContent = "Mapping the evidence…";
    const name = label.value;
    try {
      if (!answers.has(name)) answers.set(name, explain(name));
      const { fused, members } = await answers.get(name);
      if (mine !== turn) return;
      const { map, reason } = member.value ? members[member.value] : { map: fused };
      if (map) paintEvidence(paint, map, size);
      const why = reason ? `This member can't give a map. ${reason}` : "No member of this model can give a map.";
      message.textContent = map ? "" : why;
    } catch (error) {
      answers.delete(name);
      if (mine === turn) message.textContent = error.message;
    }
  }

  function chooseKind() {
    const names = ranked(result.composition ?? result.probabilities).map(([name]) => name);
    const chosen = label.value || (kind.value === "classes" ? "" : (result.label ?? names[0]));
    fill(
      label,
      kind.value === "classes" && option("", "All classes"),
      names.map((name) => option(name)),
    ).value = chosen;
    draw();
  }

  function fade() {
    view.opacity = Number(opacity.value);
    picture.style.setProperty("--opacity", view.opacity);
  }

  picture.onpointermove = picture.onpointerdown = ({ clientX, clientY }) => {
    if (kind.value !== "classes") return;
    const box = picture.getBoundingClientRect();
    const found = windowAt(result.grid, size, [(clientX - box.x) / box.width, (clientY - box.y) / box.height]);
    const text =
      found.label === null
        ? "rejected"
        : `${found.label}, ${chance(found.probabilities[found.label])}, ${found.verdict}`;
    fill(caption, el("bdi", {}, `This window: ${text}`));
  };
  kind.onchange = chooseKind;
  label.onchange = member.onchange = draw;
  opacity.oninput = fade;
  const fields = [
    result.composition && field("Overlay", kind),
    field(result.composition ? "Class" : "Evidence for", label),
  ];
  const controls = el("div", { class: "controls" }, fields, field("Member", member), field("Opacity", opacity));
  fade();
  chooseKind();
  return [el("figure", { class: "overlay" }, picture, caption), controls];
}

function rampLegend() {
  const ramp = el("i", { class: "ramp", style: { background: rampGradient() } });
  return [el("span", {}, "No evidence"), ramp, el("span", {}, "Strong")];
}
