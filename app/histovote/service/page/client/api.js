// Requests to the service.

import { save } from "../common/dom.js";
import { noteDelay } from "./delays.js";
import { askForKey, keyHeaders } from "./key.js";

const MAX_WAITS = 30;
const SLOW_MS = 8000;

/** A failure with the service's `code`, and the `option` that mends it. `status` is 0 when no answer came. */
export class Failure extends Error {
  constructor(code, message, status = 0, option = null) {
    super(message);
    Object.assign(this, { code, status, option });
  }

  /** Whether a file could not be sent, so that sending it again would not help. */
  get causedByFile() {
    return this.status === 413 || ["unreadable", "too_large"].includes(this.code);
  }

  /** Whether the service never got to judge the request, so that the same one may work later. */
  get mayPass() {
    return !this.causedByFile && ["unreachable", "foreign_answer", "overloaded"].includes(this.code);
  }
}

export const unreachable = () =>
  new Failure("unreachable", "The service can't be reached. Check that it is still running.");

const foreign = (status) =>
  new Failure(
    "foreign_answer",
    {
      200: "Something other than the service answered, such as a proxy or its login page.",
      413: "The file is larger than a proxy in front of the service allows.",
    }[status] ?? `The service did not answer: a proxy in front of it gave the error ${status}.`,
    status,
  );

export const modelPath = (ref) => `models/${encodeURIComponent(ref)}`;

export function address(path, query = {}) {
  const search = new URLSearchParams(Object.entries(query).filter(([, value]) => (value ?? null) !== null));
  return `api/v1/${path}?${search}`;
}

/**
 * `{blob, headers}` of an answer whose content type starts with `type`. It is a GET, or a POST if there is a `body`
 * or a value to send as `json`. It asks for the key, and waits for a busy service. Throws a Failure.
 */
export async function request(path, { query, json, body, method, type = "", signal } = {}) {
  if (json) body = new Blob([JSON.stringify(json)], { type: "application/json" });
  method ??= body ? "POST" : "GET";
  let endDelay = null;
  try {
    for (let waits = 0; ;) {
      const sent = keyHeaders();
      const { ok, status, headers, blob } = await send(address(path, query), { method, headers: sent, body }, signal);
      const html = blob.type.startsWith("text/html");
      if (ok && (type ? !blob.type.startsWith(type) : html)) throw foreign(200);
      if (ok) return { blob, headers };
      const text = await blob.text();
      // When every file fails, each still has its own result.
      if (parse(text)?.results) return { blob, headers };
      const failure = failureOf(status, text);
      if (failure.code === "unauthorized") await askForKey(sent);
      else if (failure.code === "overloaded" && waits++ < MAX_WAITS) {
        endDelay ??= noteDelay("busy");
        await pause(1000 * (Number(headers.get("Retry-After")) || 1), signal);
      } else throw failure;
    }
  } finally {
    endDelay?.();
  }
}

export async function requestJson(path, options) {
  const answer = parse(await (await request(path, options)).blob.text());
  if (!answer) throw foreign(200);
  return answer;
}

/** A link can't carry the API key, so the file is fetched and then saved. */
export async function download(path, name = path, query = {}) {
  const { blob } = await request(path, { query });
  save(name, blob, blob.type);
}

export function failureOf(status, text) {
  const error = parse(text)?.error;
  return error?.message ? new Failure(error.code, error.message, status, error.option) : foreign(status);
}

function parse(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null;
  }
}

/** A large image can rightly take minutes, so it is the user who gives up on an answer and has it asked for again. */
async function send(url, options, signal) {
  for (;;) {
    const attempt = new AbortController();
    let endDelay = null;
    const timer = setTimeout(() => (endDelay = noteDelay("slow", () => attempt.abort())), SLOW_MS);
    try {
      const response = await fetch(url, { ...options, signal: AbortSignal.any([attempt.signal, signal ?? []].flat()) });
      return { ok: response.ok, status: response.status, headers: response.headers, blob: await response.blob() };
    } catch {
      signal?.throwIfAborted();
      if (!attempt.signal.aborted) throw unreachable();
    } finally {
      clearTimeout(timer);
      endDelay?.();
    }
  }
}

/** Resolves after a time, or as soon as `signal` aborts. */
export function pause(milliseconds, signal) {
  return new Promise((resolve) => {
    const end = () => {
      signal?.removeEventListener("abort", end);
      resolve();
    };
    setTimeout(end, signal?.aborted ? 0 : milliseconds);
    signal?.addEventListener("abort", end);
  });
}

/** A file's bytes, read now, so that one that has been moved fails alone, and not as a network error. */
export async function bytesOf(file, maxBytes) {
  if (file.size > maxBytes) {
    throw new Failure("too_large", `The file is over this service's limit of ${Math.round(maxBytes / 2 ** 20)} MB.`);
  }
  try {
    return new Blob([await file.arrayBuffer()], { type: "application/octet-stream" });
  } catch {
    throw new Failure("unreadable", "The file can't be read. It may have been moved or changed: add it again.");
  }
}
