// The study: its ratios, zones and patients, and the tables that follow from them.

import { bytesOf, download, requestJson } from "../client/api.js";
import { change, follow } from "../client/workspace.js";
import { openDialog } from "../common/dialog.js";
import { el, lastPage, link, pager, redraw, table } from "../common/dom.js";
import { facts } from "../common/facts.js";
import { attempt, sentence, warning } from "../common/problems.js";
import { percent } from "../common/wording.js";
import { ratioText } from "./areas.js";

const PAGE = 25;
/** Each table's file, and the columns that name its rows. */
const TABLES = {
  Slides: ["cohort.csv", ["slide", "patient", "model"]],
  Patients: ["cohort.patients.csv", ["patient", "slides", "slides_missing"]],
  Annotations: ["cohort.annotations.csv", ["slide", "annotation"]],
};

/** The columns of a slide model's answer. */
const ANSWER = ["label", "risk_group", "verdict"];

function zoneText({ name, of, band }) {
  if (band) return `${name}=${of}:${band[0]}..${band[1]}`;
  return name === `${of} bed` ? name : `${name}=${of}`;
}

const sum = (names) => (names.length > 1 ? `(${names.join("+")})` : names[0]);
const ratioFormula = ({ name, numerator, denominator, zone }) =>
  `${name}=${sum(numerator)}/${sum(denominator)}${zone ? ` in ${zoneText(zone)}` : ""}`;

export function showCohort() {
  const [settings, figures] = [el("div"), el("div")];
  const signal = openDialog(
    "Patients and ratios",
    el("div", { class: "card cohort" }, settings, patientsField(), figures),
  );
  let [chosen, offset] = ["Slides", 0];
  const turn = (name, to) => {
    [chosen, offset] = [name, to];
    follower.reload();
  };
  const follower = follow(async () => {
    const [study, cohort] = await Promise.all(["study", "cohort"].map((path) => requestJson(path, { signal })));
    redraw(settings, [study.ratios, study.zones, study.hotspot], () => studyForm(study));
    const [file, names] = TABLES[chosen];
    const { columns, rows } = cohort[chosen.toLowerCase()];
    offset = Math.min(offset, lastPage(PAGE, rows.length));
    const page = rows.slice(offset, offset + PAGE);
    const tab = (name) => el("button", { "aria-pressed": String(name === chosen), onclick: () => turn(name, 0) }, name);
    redraw(figures, [chosen, page, rows.length, columns, cohort.warnings], () => [
      el(
        "div",
        { class: "row" },
        Object.keys(TABLES).map(tab),
        link(`Download ${file}`, () => attempt(() => download(file))),
      ),
      cohort.warnings.map((text) => warning(sentence(text))),
      cohortTable(chosen, names, columns, page, study.ratios),
      pager(offset, PAGE, rows.length, (to) => turn(chosen, to)),
    ]);
  }, signal);
}

function cohortTable(title, own, columns, rows, ratios) {
  if (!rows.length) return el("p", { class: "note" }, `There are no ${title.toLowerCase()} yet.`);
  const names = [...own, ...ANSWER.filter((name) => columns.includes(name))];
  const shares = columns.filter((name) => name.startsWith("share_"));
  const remark = (row) => row.error ?? row.warning ?? (row.status === "ok" ? null : row.status?.replace("_", " "));
  const cells = (row) => [
    ...names.map((name) => el("bdi", {}, row[name])),
    row.classified_mm2?.toFixed(3),
    ...ratios.map((ratio) => ratioText(row, ratio)),
    ...shares.map((name) => typeof row[name] === "number" && percent(row[name])),
    remark(row) && sentence(remark(row)),
  ];
  const headings = [...names.map((name) => name.replace("_", " ")), "mm²", ...ratios.map(({ name }) => name)];
  return table(title, [...headings, ...shares.map((name) => name.slice("share_".length)), "remark"], rows.map(cells));
}

function studyForm({ ratios, zones = [], hotspot }) {
  const lines = (placeholder, texts) => el("textarea", { placeholder, rows: 2, spellcheck: "false" }, texts.join("\n"));
  const fields = {
    ratios: lines("tsr=stroma/(tumor+stroma) in tumor bed", ratios.map(ratioFormula)),
    zones: lines("margin=tumor:-500..500", zones.map(zoneText)),
    hotspot: el("input", { type: "number", step: "any", min: 0, value: hotspot, placeholder: "none" }),
  };
  const onsubmit = (event) => {
    event.preventDefault();
    const read = ({ value }) =>
      value
        .split("\n")
        .map((line) => line.trim())
        .filter(Boolean);
    const json = {
      ratios: read(fields.ratios),
      zones: read(fields.zones),
      hotspot: fields.hotspot.valueAsNumber || null,
    };
    attempt(() => change("PATCH", "study", { json }));
  };
  return el(
    "form",
    { class: "study", onsubmit },
    el("label", {}, "Ratios, one a line", fields.ratios),
    el("label", {}, "Zones, one a line", fields.zones),
    el("label", {}, "Hotspot's diameter, µm", fields.hotspot),
    el("button", { class: "primary" }, "Measure"),
  );
}

/** Send the file that was chosen in an `<input>`. */
export async function putFile(path, input) {
  const [file] = input.files;
  input.value = "";
  if (file) await change("PUT", path, { body: await bytesOf(file, facts.maxBytes) });
}

function patientsField() {
  const input = el("input", {
    type: "file",
    hidden: true,
    onchange: () => attempt(() => putFile("study/patients", input)),
  });
  const choose = link("Choose a table of patients", () => input.click());
  return el(
    "p",
    {},
    choose,
    input,
    el("span", { class: "note" }, " A CSV file or workbook, with the columns “slide” and “patient”."),
  );
}
