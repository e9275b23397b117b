// The list of the workspace's labelled images, in which they are checked, given another class or removed.

import { request, requestJson } from "../client/api.js";
import { change, follow } from "../client/workspace.js";
import { openDialog } from "../common/dialog.js";
import { el, lastPage, link, option, pager, redraw } from "../common/dom.js";
import { attempt } from "../common/problems.js";
import { perPixel } from "../common/wording.js";

const PAGE = 24;

/** `classes` are those that can be given. */
export function reviewImages(classes) {
  const body = el("div", { class: "card" });
  const signal = openDialog("Labelled images", body);
  const pictures = new Map();
  let offset = 0;

  function picture(id) {
    if (pictures.has(id)) return pictures.get(id);
    const image = el("img", { alt: "", onload: () => URL.revokeObjectURL(image.src) });
    request(`labels/images/${id}`, { type: "image/png", signal }).then(
      ({ blob }) => (image.src = URL.createObjectURL(blob)),
      () => pictures.delete(id),
    );
    return pictures.set(id, el("div", { class: "picture" }, image)).get(id);
  }

  function entry({ id, label, name, mpp, own_mpp: own }) {
    const onchange = ({ target }) =>
      attempt(() => change("PATCH", "labels/images", { json: { images: [id], label: target.value } }));
    const options = [...new Set([...classes, label])].map((each) => option(each));
    const menu = Object.assign(el("select", { "aria-label": "Its label", onchange }, options), { value: label });
    const remove = link("Remove", () => attempt(() => change("DELETE", `labels/images/${id}`)));
    const facts = [name, (mpp ?? own) && perPixel(mpp ?? own)].filter(Boolean).join(", ");
    return el("li", {}, picture(id), menu, el("bdi", { class: "note" }, facts), remove);
  }

  const turn = (to) => {
    offset = to;
    follower.reload();
  };
  const follower = follow(async () => {
    const { images, total } = await requestJson("labels/images", { query: { offset, limit: PAGE }, signal });
    if (offset && !images.length) return turn(lastPage(PAGE, total));
    redraw(body, [images, total], () => [
      el(
        "p",
        { class: "quiet" },
        total ? "The labels of a slide's tiles are shown on the slide." : "No image has a label.",
      ),
      el("ul", { class: "labelled" }, images.map(entry)),
      pager(offset, PAGE, total, turn),
    ]);
  }, signal);
}
