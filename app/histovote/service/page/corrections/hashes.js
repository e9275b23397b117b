// The SHA-256 of each image, by which the workspace knows its label.

let last = Promise.resolve();

/** Resolves once the item has its `sha256`, or can't get one: browsers hash only over HTTPS or on the same machine. */
export function hashImage(item) {
  const hash = async () => {
    const digest = new Uint8Array(await crypto.subtle.digest("SHA-256", await item.file.arrayBuffer()));
    item.sha256 = [...digest].map((byte) => byte.toString(16).padStart(2, "0")).join("");
  };
  // One file at a time is held in memory.
  return (item.hashing ??= last = last.then(hash).catch(() => {}));
}
