// Pictures of the files. The service decodes every format, so the page shows just what the model was given.

import { bytesOf, request } from "../client/api.js";
import { facts } from "../common/facts.js";

const THUMBNAIL_SIDE = 320;
const LANES = 3;
const RETRY_MS = 3000;
const wanted = new Set();
let lanes = 0;

/** `{blob, width, height, sha256}`: a PNG of at most `side` pixels a side, and the size and hash of the image itself. */
export async function fetchPreview(item, side, signal) {
  if (item.thumbnail && Math.max(item.thumbnail.width, item.thumbnail.height) <= THUMBNAIL_SIDE) return item.thumbnail;
  const body = await bytesOf(item.file, facts.maxBytes);
  const { blob, headers } = await request("preview", { query: { side }, body, type: "image/png", signal });
  const [width, height] = ["X-Width", "X-Height"].map((name) => Number(headers.get(name)));
  return { blob, width, height, sha256: headers.get("X-SHA256") };
}

/** The workspace knows an image by its hash. The service gives it, since browsers can't hash over plain HTTP. */
export async function hashOf(item) {
  return (item.sha256 ??= (await fetchPreview(item, 16)).sha256);
}

const targets = new WeakMap();
const observer = new IntersectionObserver(
  (changes) => {
    for (const { target, isIntersecting } of changes) wanted[isIntersecting ? "add" : "delete"](target);
    for (let idle = LANES - lanes; idle > 0; idle--) work();
  },
  { root: document.getElementById("scroller"), rootMargin: "300px" },
);

/** Give an `<img>` the item's thumbnail when it comes into view, so that a large folder is not sent twice. */
export function showThumbnail(image, item, onLoad) {
  targets.set(image, [item, onLoad]);
  observer.observe(image);
}

/** Stop watching an `<img>` that has left the page. */
export function dropThumbnail(image) {
  observer.unobserve(image);
  wanted.delete(image);
}

async function work() {
  lanes++;
  for (const image of wanted) {
    wanted.delete(image);
    const [item, onLoad] = targets.get(image);
    try {
      observer.unobserve(image);
      item.thumbnail = await fetchPreview(item, THUMBNAIL_SIDE);
      item.sha256 = item.thumbnail.sha256;
      onLoad();
      image.onload = () => URL.revokeObjectURL(image.src);
      image.src = URL.createObjectURL(item.thumbnail.blob);
    } catch (error) {
      // A file that can't be shown keeps its blank square, and its result says why. Any other failure may pass.
      if (!error.causedByFile && error.status !== 422) {
        setTimeout(() => image.isConnected && observer.observe(image), RETRY_MS);
      }
    }
  }
  lanes--;
}
