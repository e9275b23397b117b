// An image's overlay and its controls: a class map, or the evidence for a class.

import { bytesOf, requestJson } from "../client/api.js";
import { el, fill, option } from "../common/dom.js";
import { facts } from "../common/facts.js";
import { withRetry } from "../common/problems.js";
import { ranked } from "../common/wording.js";
import { frame } from "./frame.js";
import { paintClasses, paintEvidence, rampGradient } from "./paint.js";

// These outlast the image, since a reviewer wants the same view of the next one.
const view = { kind: "classes", member: "", opacity: facts.evidenceOpacity };

const field = (name, control) => el("div", {}, el("label", { for: control.id }, name), control);

/** A menu that starts at `value`, or at its first option if it has no such. */
function menu(id, options, value) {
  const select = Object.assign(el("select", { id }, options), { value });
  select.selectedIndex = Math.max(0, select.selectedIndex);
  return select;
}

/** `[figure, controls]`. */
export function overlay(item, choice, bitmap, size, signal) {
  const { result } = item;
  const { card } = choice;
  const paint = el("canvas", { class: "paint" });
  const message = el("p", { class: "message", role: "status" });
  const picture = frame(bitmap, "The overlay", paint, message);
  const caption = el("figcaption");

  const kinds = [result.composition && option("classes", "Class map"), option("evidence", "Evidence")];
  const kind = menu("overlay-kind", kinds, view.kind);
  const label = el("select", { id: "overlay-label" });
  const members = [option("", "All, fused"), card.members.map(({ name }) => option(name))];
  const member = menu("overlay-member", members, view.member);
  const opacity = el("input", { id: "overlay-opacity", type: "range", max: 1, step: 0.05, value: view.opacity });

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
      if (mine === turn) fill(message, withRetry(error.message, !error.causedByFile && draw));
    }
  }

  /** The class map starts with every class, and the evidence with the class on screen or the commonest tissue. */
  function offerClasses() {
    const found = ranked(result.composition ?? result.probabilities);
    const names = found.map(([name]) => name);
    const tissue = found.find(([name, share]) => share > 0 && !card.glass_classes.includes(name))?.[0];
    const first = (result.composition ? tissue : result.label) ?? names[0];
    const chosen = kind.value === "classes" ? "" : label.value || first;
    const options = names.map((name) => option(name));
    fill(label, kind.value === "classes" && option("", "All classes"), options).value = chosen;
    draw();
  }

  function fade() {
    view.opacity = Number(opacity.value);
    picture.style.setProperty("--opacity", view.opacity);
  }

  kind.onchange = () => {
    view.kind = kind.value;
    offerClasses();
  };
  member.onchange = () => {
    view.member = member.value;
    draw();
  };
  label.onchange = draw;
  opacity.oninput = fade;
  const fields = [
    result.composition && field("Overlay", kind),
    field(result.composition ? "Class" : "Evidence for", label),
  ];
  const controls = el("div", { class: "controls" }, fields, field("Member", member), field("Opacity", opacity));
  fade();
  offerClasses();
  return [el("figure", { class: "overlay" }, picture, caption), controls];
}

function rampLegend() {
  const ramp = el("i", { class: "ramp", style: { background: rampGradient() } });
  return [el("span", {}, "No evidence"), ramp, el("span", {}, "Strong")];
}
