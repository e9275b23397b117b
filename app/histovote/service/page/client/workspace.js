// Following the workspace, which others change too. Each part of the page reads what it shows again when the
// workspace's revision has grown, and never edits what it has read.

import { showProblem } from "../common/problems.js";
import { pause, request, requestJson } from "./api.js";
import { noteDelay } from "./delays.js";

const ASK_EVERY_MS = 1000;
const followers = new Set();
let endOutage = null;

class Follower {
  /** The revision that is on screen. */
  #seen = null;
  #last = Promise.resolve();
  #wanted = null;
  #next = null;

  constructor(load, signal) {
    Object.assign(this, { load, signal });
  }

  /** One load follows another, so an older answer can't replace a newer one. */
  reach(revision) {
    this.#wanted = revision;
    return (this.#next ??= this.#last =
      this.#last.then(() => {
        this.#next = null;
        return this.#wanted !== this.#seen && this.#run();
      }));
  }

  /** Load again, although the workspace is the same. */
  reload() {
    return (this.#last = this.#last.then(() => this.#run()));
  }

  async #run() {
    const revision = this.#wanted;
    if (this.signal?.aborted) return;
    try {
      this.#seen = (await this.load()) ? null : revision;
    } catch (error) {
      if (this.signal?.aborted) return;
      this.#seen = error.mayPass ? null : revision;
      if (!error.mayPass) showProblem(error.message, () => this.reload());
    }
  }
}

/** Call `load` now and after each change, until `signal` aborts. It returns true while a scan is adding tiles. */
export function follow(load, signal) {
  const follower = new Follower(load, signal);
  followers.add(follower);
  signal?.addEventListener("abort", () => followers.delete(follower));
  follower.reload();
  return follower;
}

async function ask() {
  try {
    const { revision } = await requestJson("revision");
    endOutage?.();
    endOutage = null;
    return [...followers].map((follower) => follower.reach(revision));
  } catch {
    endOutage ??= noteDelay("lost");
    return [];
  }
}

/** Make a request that changes the workspace. Resolves with its answer, once the page shows the change. */
export async function change(method, path, options = {}) {
  const text = await (await request(path, { method, ...options })).blob.text();
  await refresh();
  return text && JSON.parse(text);
}

export const refresh = async () => Promise.all(await ask());

export async function watchWorkspace() {
  document.addEventListener("visibilitychange", ask);
  for (;;) {
    await pause(ASK_EVERY_MS);
    if (!document.hidden) await ask();
  }
}
