// The Connect protocol, as JSON.

import { signIn, token } from "./caller.js";
import { fetchWithProgress } from "./upload.js";

const BASE = new URL("../runcontrol.v1.RunControl/", import.meta.url);
const END_OF_STREAM = 2;
/** Three of the server's heartbeats, as it sends them by default. */
const SILENCE_MILLISECONDS = 30_000;

export class RpcError extends Error {
  name = "RpcError";

  constructor({ code, message, details }) {
    super(message);
    this.code = code;
    const info = details?.find((detail) => detail.type === "google.rpc.ErrorInfo")?.debug;
    this.reason = info?.reason;
    this.metadata = info?.metadata ?? {};
  }

  get transient() {
    return this.code === "unavailable";
  }
}

/** Fires "change" with `detail` true or false, as calls do or do not get through. */
export const reachability = new EventTarget();
const reached = (detail) => reachability.dispatchEvent(new CustomEvent("change", { detail }));

function unreachable(signal) {
  signal?.throwIfAborted();
  reached(false);
  const error = new RpcError({ code: "unavailable", message: "The server cannot be reached" });
  throw Object.assign(error, { reason: "UNREACHABLE" });
}

/** One attempt, with the token `bearer`. `progressed` is told what share of the request has been sent. */
async function attempt(method, { type, body, signal, patience, progressed }, bearer) {
  const limited = patience ? AbortSignal.any([signal, AbortSignal.timeout(patience)]) : signal;
  const headers = { "content-type": type, ...(bearer && { authorization: `Bearer ${bearer}` }) };
  const [url, options] = [new URL(method, BASE), { method: "POST", headers, body, signal: limited }];
  const request = progressed ? fetchWithProgress(url, options, progressed) : fetch(url, options);
  const response = await request.catch(() => unreachable(signal));
  const { status } = response;
  if (response.ok) {
    reached(true);
    return response;
  }
  const refusal = await response.json().catch(() => undefined);
  // A proxy's errors are not JSON.
  if (!refusal && status >= 502) unreachable(signal);
  reached(status < 502);
  throw new RpcError({ code: "unknown", message: `The server answered HTTP ${status}`, ...refusal });
}

async function post(method, request) {
  for (;;) {
    const sent = token();
    try {
      return await attempt(method, request, sent);
    } catch (error) {
      if (error.code !== "unauthenticated") throw error;
      if (token() === sent) await signIn(whoHolds, sent && error.message);
    }
  }
}

async function whoHolds(bearer) {
  return (await attempt("GetCaller", { type: "application/json", body: "{}" }, bearer)).json();
}

/** After `patience` milliseconds, the server counts as unreachable. */
export async function call(method, request, signal, patience) {
  const response = await post(method, { type: "application/json", body: JSON.stringify(request), signal, patience });
  return response.json().catch(() => unreachable(signal));
}

/** For a call that is made again and again. A server that has frozen would otherwise keep it waiting for good. */
export const poll = (method, request, signal) => call(method, request, signal, SILENCE_MILLISECONDS);

/** It is no RPC, but is asked and refused like one. */
export const diffOf = (file) => call("../diff", file);

export async function* pages(method, request, signal) {
  let pageToken = "";
  do {
    const page = await call(method, { ...request, pageToken }, signal);
    yield page;
    pageToken = page.nextPageToken;
  } while (pageToken);
}

/** The responses of a streaming call. Leaving the loop closes it. */
export async function* stream(method, request, signal, progressed) {
  const json = new TextEncoder().encode(JSON.stringify(request));
  const prefix = new DataView(new ArrayBuffer(5));
  prefix.setUint32(1, json.length);
  const body = new Blob([prefix, json]);
  const response = await post(method, { type: "application/connect+json", body, signal, progressed });
  const reader = response.body.getReader();
  let rest = new Uint8Array();

  async function take(count) {
    const bytes = new Uint8Array(count);
    for (let filled = 0; filled < count;) {
      if (!rest.length) rest = (await reader.read().catch(() => ({}))).value ?? unreachable(signal);
      const part = rest.subarray(0, count - filled);
      bytes.set(part, filled);
      filled += part.length;
      rest = rest.subarray(part.length);
    }
    return bytes;
  }

  try {
    for (;;) {
      const head = new DataView((await take(5)).buffer);
      const message = JSON.parse(new TextDecoder().decode(await take(head.getUint32(1))));
      if (!(head.getUint8(0) & END_OF_STREAM)) yield message;
      else if (message.error) throw new RpcError(message.error);
      else return;
    }
  } finally {
    // On a stream that has failed, this fails again with the same error.
    reader.cancel().catch(() => {});
  }
}

/** A Watch that ends when it has gone silent, as one does whose replica has frozen. */
export async function* follow(request, signal) {
  const silence = new AbortController();
  const wait = () => setTimeout(() => silence.abort(), SILENCE_MILLISECONDS);
  let timer = wait();
  try {
    for await (const response of stream("Watch", request, AbortSignal.any([signal, silence.signal]))) {
      clearTimeout(timer);
      timer = wait();
      yield response;
    }
  } catch (error) {
    // Its token has expired. The next call asks for another.
    if (!silence.signal.aborted && error.code !== "unauthenticated") throw error;
  } finally {
    clearTimeout(timer);
  }
}

export async function firstOf(method, request, signal, progressed) {
  for await (const response of stream(method, request, signal, progressed)) return response;
}

/** `crypto.randomUUID` is missing on plain HTTP. */
export function newId() {
  return Array.from(crypto.getRandomValues(new Uint8Array(16)), (byte) => byte.toString(16).padStart(2, "0")).join("");
}
