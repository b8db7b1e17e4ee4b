// The Connect protocol, as JSON.

import { askForToken, token } from "./token.js";

const BASE = new URL("../runcontrol.v1.RunControl/", import.meta.url);
const END_OF_STREAM = 2;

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
  throw new RpcError({ code: "unavailable", message: "The server cannot be reached" });
}

async function post(method, type, body, signal) {
  for (;;) {
    const sent = token();
    const headers = { "content-type": type, ...(sent && { authorization: `Bearer ${sent}` }) };
    const request = fetch(new URL(method, BASE), { method: "POST", headers, body, signal });
    const response = await request.catch(() => unreachable(signal));
    const { status } = response;
    reached(status < 502);
    if (response.ok) return response;
    // A proxy's errors are not JSON.
    const plain = { code: status < 502 ? "unknown" : "unavailable", message: `The server answered HTTP ${status}` };
    const error = new RpcError({ ...plain, ...(await response.json().catch(() => ({}))) });
    if (error.code !== "unauthenticated") throw error;
    if (token() === sent) await askForToken(sent && error.message);
  }
}

export async function call(method, request, signal) {
  const response = await post(method, "application/json", JSON.stringify(request), signal);
  return response.json().catch(() => unreachable(signal));
}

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
export async function* stream(method, request, signal) {
  const json = new TextEncoder().encode(JSON.stringify(request));
  const prefix = new DataView(new ArrayBuffer(5));
  prefix.setUint32(1, json.length);
  const response = await post(method, "application/connect+json", new Blob([prefix, json]), signal);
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

export async function firstOf(method, request, signal) {
  for await (const response of stream(method, request, signal)) return response;
}

/** `crypto.randomUUID` is missing on plain HTTP. */
export function newId() {
  return Array.from(crypto.getRandomValues(new Uint8Array(16)), (byte) => byte.toString(16).padStart(2, "0")).join("");
}
