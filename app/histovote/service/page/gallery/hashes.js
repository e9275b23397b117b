// The SHA-256 of each image, by which the workspace knows its label.

import { hasImageLabels } from "../corrections/labels.js";

let hashing = Promise.resolve();

/** Give an item its `sha256`, and then call `onDone()`. A browser can do so only on HTTPS or on the same machine. */
export function hashImage(item, onDone) {
  if (item.sha256 !== undefined || !hasImageLabels() || !window.isSecureContext) return;
  item.sha256 = null;
  const hash = async () => {
    const digest = new Uint8Array(await crypto.subtle.digest("SHA-256", await item.file.arrayBuffer()));
    item.sha256 = [...digest].map((byte) => byte.toString(16).padStart(2, "0")).join("");
    onDone();
  };
  // A file that can't be read says so in its result.
  hashing = hashing.then(hash).catch(() => {});
}
