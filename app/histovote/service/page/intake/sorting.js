// Which files are images, which are slides, and why the others are left out.

import { $, el, fill } from "../common/dom.js";
import { facts } from "../common/facts.js";
import { plain } from "../common/problems.js";
import { count } from "../common/wording.js";
import { hasPyramid } from "./tiff.js";

const MOST_NAMED = 500;
/** A folder can hold many thousands of tiles, so its small files are not looked into. */
const TILE_BYTES = 200_000;
const UNREADABLE = "It can't be read.";
const NO_WORKSPACE =
  "It is a whole slide. Start the service with `--workspace DIR` to view it, or use `histovote slide`.";
const PART_OF_A_SLIDE =
  "It is part of a slide of several files. Put them in the service's folder of slides, and open it from there.";
const SEVERAL_FILES = [".mrxs", ".vms", ".vmu"];
const DICOM = [".dcm", ".dicom"];

const hasSuffix = (name, suffixes) => suffixes.some((suffix) => name.toLowerCase().endsWith(suffix));

/** `{images, slides, leftOut}`. Each file that is left out has a `reason`. */
export async function sortFiles(found) {
  const sorted = { images: [], slides: [], leftOut: [] };
  for (const each of found) {
    const slide = await isSlide(each);
    const reason = !each.file ? UNREADABLE : slide ? whyNotUploaded(each) : await whyNotAnImage(each);
    sorted[reason ? "leftOut" : slide ? "slides" : "images"].push({ ...each, reason });
  }
  return sorted;
}

/** A TIFF file can be either. It is taken for a slide if it has a pyramid, or is too large to be sent as an image. */
async function isSlide({ name, file, asSlide, inFolder }) {
  if (asSlide || !hasSuffix(name, facts.slideSuffixes)) return asSlide;
  if (!hasSuffix(name, facts.suffixes) || file?.size > facts.maxBytes) return true;
  return facts.workspace && file?.size > (inFolder ? TILE_BYTES : 0) && hasPyramid(file);
}

/** One DICOM file can be a whole slide, but those of a folder are usually its levels. */
function whyNotUploaded({ name, inFolder }) {
  if (!facts.workspace) return NO_WORKSPACE;
  return hasSuffix(name, SEVERAL_FILES) || (inFolder && hasSuffix(name, DICOM)) ? PART_OF_A_SLIDE : null;
}

/** A file that was chosen by itself is always tried. Of a folder, only images are sent: the rest may be private. */
async function whyNotAnImage({ name, file, inFolder }) {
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
