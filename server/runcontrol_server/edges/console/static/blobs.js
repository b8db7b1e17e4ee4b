// Files, to and from the server.

import { h } from "./dom.js";
import { bytes } from "./format.js";
import { stream } from "./rpc.js";

/** Whatever its media type says, the result is opaque bytes, which a browser saves and never renders. */
export async function readBytes(method, request) {
  const parts = [];
  for await (const { data = "" } of stream(method, request)) {
    const text = atob(data);
    parts.push(new Uint8Array(text.length).map((_, index) => text.charCodeAt(index)));
  }
  return new Blob(parts, { type: "application/octet-stream" });
}

export const readBlob = (sessionId, { blobId }) => readBytes("ReadBlob", { sessionId, blobId });

export function save(content, name) {
  const href = URL.createObjectURL(content);
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

export function blobButton(sessionId, blob, name = blob.name || "file") {
  const onclick = async () => save(await readBlob(sessionId, blob), name);
  const title = `Download ${blob.mediaType ?? ""}`;
  return h("button.file", { onclick, title }, h("span.name", name), h("span.dim", bytes(blob.size)));
}

/** A File message of the API. */
export function fileMessage(name, mediaType, blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve({ name, mediaType, data: reader.result.slice(reader.result.lastIndexOf(",") + 1) });
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(blob);
  });
}
