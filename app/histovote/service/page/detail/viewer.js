// The image beside its overlay.

import { el, fill } from "../common/dom.js";
import { withRetry } from "../common/problems.js";
import { roundLength } from "../common/scale.js";
import { isRegion } from "../common/wording.js";
import { fetchPreview } from "../gallery/previews.js";
import { frame } from "./frame.js";
import { overlay } from "./overlay.js";
import { pointAtWindows } from "./windows.js";

const SIDE = 2048;

// This outlasts the image, since a reviewer wants the same view of the next one.
let enlarged = false;

/** The viewer for an item that has a result. What it has asked for is dropped when `signal` aborts. */
export function viewer(item, choice, signal) {
  const { error, scale, verdict, grid } = item.result;
  const node = el("div", { class: "viewer" });
  const draw = async () => {
    const preview = await fetchPreview(item, SIDE, signal);
    const bitmap = await createImageBitmap(preview.blob);
    signal.throwIfAborted();
    const plain = el("figure", {}, frame(bitmap, "The image", scaleBar(scale, preview)), plainCaption(node, preview));
    const [painted, controls] = error || verdict === "rejected" ? [] : overlay(item, choice, bitmap, preview, signal);
    const frames = [plain, painted].filter(Boolean).map((figure) => figure.firstChild);
    fill(node, plain, painted, isRegion(item.result) && pointAtWindows(frames, grid, preview), controls);
    node.style.setProperty("--shape", preview.width / preview.height);
    node.classList.toggle("wide", preview.width > 2 * preview.height);
    node.classList.toggle("enlarged", enlarged);
  };
  const load = () => {
    fill(node, !error && el("div", { class: "placeholder" }));
    draw().catch(({ message }) => {
      fill(node, !error && el("p", { class: "problem" }, withRetry(`The picture did not load. ${message}`, load)));
    });
  };
  load();
  return node;
}

function plainCaption(node, { width, height }) {
  const onclick = ({ target }) => {
    enlarged = node.classList.toggle("enlarged");
    target.textContent = enlarged ? "Side by side" : "Enlarge";
  };
  const button = el("button", { class: "link enlarge", onclick }, enlarged ? "Side by side" : "Enlarge");
  return el(
    "figcaption",
    {},
    el("span", {}, `${width.toLocaleString("en")} × ${height.toLocaleString("en")} pixels`),
    button,
  );
}

/** Up to a third of the width. */
function scaleBar(scale, { width }) {
  if (!scale?.mpp) return null;
  const { microns, text } = roundLength((width * scale.mpp) / 3);
  const style = { width: `${(100 * microns) / (width * scale.mpp)}%` };
  return el("span", { class: "scale-bar", style }, el("span", {}, text, scale.source === "assumed" && " (assumed)"));
}
