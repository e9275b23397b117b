// Sends the waiting images to the service, a batch at a time.

import { bytesOf, requestJson } from "../client/api.js";
import { facts } from "../common/facts.js";

const LANES = 2;
const BATCH_FILES = Math.min(32, facts.maxFiles);
const BATCH_BYTES = Math.min(4 * 2 ** 20, facts.maxBytes / 2);

export class Batches {
  #waiting = [];
  #next = 0;
  #lanes = 0;
  #abort = new AbortController();

  /** `onResults(items, results)` follows each batch. `onFailure(error)` ends the run, for a cause other than a file. */
  constructor(choice, onResults, onFailure) {
    Object.assign(this, { choice, onResults, onFailure });
  }

  get stopped() {
    return this.#abort.signal.aborted;
  }

  stop() {
    this.#abort.abort();
  }

  add(items) {
    this.#waiting = this.#waiting.concat(items);
    for (let idle = LANES - this.#lanes; idle > 0; idle--) this.#work();
  }

  async #work() {
    this.#lanes++;
    try {
      while (this.#next < this.#waiting.length && !this.stopped) await this.#classify(this.#take());
    } catch (error) {
      if (!this.stopped) {
        this.stop();
        this.onFailure(error);
      }
    }
    this.#lanes--;
  }

  #take() {
    const batch = [];
    let bytes = 0;
    for (const item of this.#waiting.slice(this.#next, this.#next + BATCH_FILES)) {
      bytes += item.file.size;
      if (batch.length && bytes > BATCH_BYTES) break;
      batch.push(item);
    }
    this.#next += batch.length;
    return batch;
  }

  async #classify(batch) {
    const { signal } = this.#abort;
    let results;
    try {
      const blobs = await Promise.all(batch.map(({ file }) => bytesOf(file, facts.maxBytes)));
      const body = batch.length === 1 ? blobs[0] : new FormData();
      // File names can identify patients, and the service has no use for them.
      if (batch.length > 1) blobs.forEach((blob) => body.append("files", blob, "image"));
      const query = { ...this.choice.query, grid: true };
      ({ results } = await requestJson(`${this.choice.path}/predict`, { query, body, signal }));
    } catch (error) {
      if (!error.causedByFile && error.status !== 408) throw error;
      // One file may be the cause, so each is tried alone.
      if (batch.length > 1) {
        for (const item of batch) await this.#classify([item]);
        return;
      }
      results = [{ status: "error", error: { code: error.code, message: error.message } }];
    }
    signal.throwIfAborted();
    this.onResults(batch, results);
  }
}
