// Shows JSON text without parsing it, so that numbers stay exactly as they were written.

import { fill, h } from "./dom.js";

const TOKEN = /"[^"\\]*(?:\\.[^"\\]*)*"|\[\s*\]|\{\s*\}|[{}[\],:]|[^\s{}[\],:"]+/g;
const COLOURED = 20_000;
const REORDERING = /[\u202a-\u202e\u2066-\u2069]/g;

/** The same JSON, with escapes for the characters that would make it read as something else. */
export const inOrder = (text) => text.replace(REORDERING, (char) => `\\u${char.charCodeAt(0).toString(16)}`);

function* layOut(text) {
  let depth = 0;
  const line = (step) => "\n" + "  ".repeat(Math.max(0, (depth += step)));
  for (const [token] of inOrder(text).matchAll(TOKEN)) {
    if (token === "{" || token === "[") yield token + line(1);
    else if (token === "}" || token === "]") yield line(-1) + token;
    else if (token === ",") yield token + line(0);
    else yield token === ":" ? ": " : token;
  }
}

export const indented = (text) => [...layOut(text)].join("");

function coloured(piece, next) {
  if (piece.startsWith('"')) return h(next === ": " ? "span.key" : "span.string", piece);
  return /^[-\dtfn]/.test(piece) ? h("span.literal", piece) : piece;
}

export function jsonBlock(text) {
  const pieces = [...layOut(text.slice(0, COLOURED))];
  const block = h(
    "pre.json",
    pieces.map((piece, index) => coloured(piece, pieces[index + 1])),
  );
  if (text.length > COLOURED) {
    block.append("\n", h("button", { type: "button", onclick: () => fill(block, indented(text)) }, "Show all"));
  }
  return block;
}

/** The text as it was typed, once it is known to be one JSON value. */
export function checked(name, text) {
  try {
    JSON.parse(text);
  } catch (error) {
    throw new Error(`${name} must be JSON: ${error.message}`);
  }
  return text;
}

/** The JSON text of one member of an object, with its numbers as they were written. */
export function member(text, name) {
  const exact = (_, value, { source }) => (typeof value === "number" ? JSON.rawJSON(source) : value);
  return JSON.stringify(JSON.parse(text, exact)?.[name] ?? undefined);
}
