// Which files are images, and why the others are left out.

import { $, el, fill } from "../common/dom.js";
import { facts } from "../common/facts.js";
import { plain } from "../common/problems.js";
import { count } from "../common/wording.js";

const MOST_NAMED = 500;
const UNREADABLE = "It can't be read.";

const hasSuffix = (name, suffixes) => suffixes.some((suffix) => name.toLowerCase().endsWith(suffix));

/** `{images, leftOut}`. Each file that is left out has a `reason`. */
export async function sortFiles(found) {
  const sorted = { images: [], leftOut: [] };
  for (const each of found) {
    const reason = await whyNotAnImage(each);
    sorted[reason ? "leftOut" : "images"].push({ ...each, reason });
  }
  return sorted;
}

/** A file that was chosen by itself is always tried. Of a folder, only images are sent: the rest may be private. */
async function whyNotAnImage({ name, file, inFolder }) {
  if (!file) return UNREADABLE;
  if (hasSuffix(name, facts.slideSuffixes)) return "It is a whole slide: use `histovote slide`.";
  if (!inFolder || hasSuffix(name, facts.suffixes)) return null;
  try {
    const start = String.fromCharCode(...new Uint8Array(await file.slice(0, facts.signatureBytes).arrayBuffer()));
    const matches = (signature) => new RegExp(`^(?:${signature})`, "s").test(start);
    if (facts.imageSignatures.some(matches)) return null;
    return `It is ${facts.otherFormats.find(([signature]) => matches(signature))?.[1] ?? "not an image."}`;
  } catch {
    return UNREADABLE;
  }
}

export function showLeftOut(files, wasEmpty = false) {
  if (!files.length) return fill($("skipped"), wasEmpty && "That folder is empty.");
  const line = ({ name, reason }) => el("li", {}, el("bdi", {}, name), `: ${plain(reason)}`);
  const more = files.length > MOST_NAMED && el("li", {}, `and ${count(files.length - MOST_NAMED, "more file")}`);
  const list = el("ul", { tabindex: 0 }, files.slice(0, MOST_NAMED).map(line), more);
  fill($("skipped"), el("details", { open: true }, el("summary", {}, `Left out ${count(files.length, "file")}`), list));
}
