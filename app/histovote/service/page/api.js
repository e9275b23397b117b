// Requests to the service.

import { askForKey, currentKey } from "./key.js";

const MAX_WAITS = 30;

/** A failure with the service's `code`. `status` is 0 when no answer came. */
export class Failure extends Error {
  constructor(code, message, status = 0) {
    super(message);
    Object.assign(this, { code, status });
  }
}

export const modelPath = (ref) => `models/${encodeURIComponent(ref)}`;

/** GET, or POST if there is a `body`. It asks for the key and waits out a full queue. Throws a Failure. */
export async function request(path, { query = {}, body, signal } = {}) {
  const search = new URLSearchParams(Object.entries(query).filter(([, value]) => value !== null));
  for (let waits = 0; ;) {
    const key = currentKey();
    const headers = key === null ? {} : { "X-API-Key": key };
    const response = await send(`api/v1/${path}?${search}`, { method: body ? "POST" : "GET", headers, body, signal });
    if (response.ok) return response;
    const answer = await response
      .clone()
      .json()
      .catch(() => null);
    // When every file fails, each still has its own result.
    if (answer?.results) return response;
    const { code, message } = answer?.error ?? {
      code: "http_error",
      message: `The server answered ${response.status}.`,
    };
    if (code === "unauthorized") await askForKey(key);
    else if (code === "overloaded" && waits++ < MAX_WAITS) await pause(Number(response.headers.get("Retry-After")));
    else throw new Failure(code, message, response.status);
  }
}

export const requestJson = async (path, options) => (await request(path, options)).json();

async function send(url, options) {
  try {
    return await fetch(url, options);
  } catch {
    options.signal?.throwIfAborted();
    throw new Failure("unreachable", "The service can't be reached. Check that it is still running.");
  }
}

const pause = (seconds) => new Promise((resolve) => setTimeout(resolve, 1000 * seconds));

/** A file's bytes, read now, so that one that has been moved fails alone, and not as a network error. */
export async function bytesOf(file, maxBytes) {
  if (file.size > maxBytes) {
    const limit = `${Math.round(maxBytes / 2 ** 20)} MB`;
    throw new Failure(
      "too_large",
      `The file is over this service's limit of ${limit}. For a whole slide, use \`histovote slide\`.`,
    );
  }
  try {
    return new Blob([await file.arrayBuffer()], { type: "application/octet-stream" });
  } catch {
    throw new Failure("unreadable", "The file can't be read. It may have been moved or changed: add it again.");
  }
}
