// What a run or a rewind changes in the session's workspace.

import { readBytes, save } from "./blobs.js";
import { fill, h } from "./dom.js";
import { badge, bytes, count, word } from "./format.js";
import { call, diffOf } from "./rpc.js";
import { oneAtATime } from "./waiting.js";

export const FILES_AT_ONCE = 200;
const LINE_KINDS = { "+": "ins", "-": "del", "@": "span.hunk", "\\": "span.dim" };
// Control characters but the tab, and those that reorder the text around them or end its line.
const UNSEEN = /[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]/g;

const escaped = (char) => `\\${char > "\xff" ? "u" : "x"}${char.charCodeAt(0).toString(16).padStart(2, "0")}`;
const visible = (text) => text.replace(UNSEEN, escaped);
const isFile = (entry) => entry?.kind === "FILE_KIND_FILE";

/** Names that are not UTF-8 could otherwise look the same. */
const nameOf = ({ path, rawPath }) => visible(rawPath ? atob(rawPath).replace(/[\x80-\xff]/g, escaped) : path);

function facts(entry) {
  if (entry.kind === "FILE_KIND_LINK") return `link to ${visible(entry.linkTarget)}`;
  return isFile(entry) ? bytes(entry.size) : word(entry.kind);
}

function changeLine(change) {
  const { before, after, kept } = change;
  const sides = [before, after].filter(Boolean);
  const modes = new Set(before?.kind === after?.kind ? sides.map(({ mode = 0 }) => mode.toString(8)) : []);
  const details = [[...new Set(sides.map(facts))].join(" → "), modes.size > 1 && `mode ${[...modes].join(" → ")}`];
  return [
    h("code.path", nameOf(change)),
    h("code.dim", details.filter(Boolean).join(", ")),
    badge(kept ? "kept as a person left it" : !before ? "added" : !after ? "removed" : "changed"),
  ];
}

/** The files of a Rewound. */
export function rewoundFiles({ files = [], filesError }, dryRun = false) {
  if (!files.length && !filesError) return false;
  const problem = dryRun ? "could not be looked at" : "are not put right until the next run";
  return h(
    "div.effects",
    { role: "group", "aria-label": "Files" },
    h("p", `In the workspace: ${count(files.length, "path")}`),
    h(
      "ul",
      files.slice(0, FILES_AT_ONCE).map((change) => h("li", changeLine(change))),
    ),
    files.length > FILES_AT_ONCE && h("p", `Only the first ${FILES_AT_ONCE} are shown.`),
    filesError && h("p.problem", `The files ${problem}: ${filesError}`),
  );
}

function diffBlock({ lines, omitted }) {
  if (!lines?.length) return h("p.dim", omitted ? `${omitted}, so it has no diff.` : "No line has changed.");
  return h(
    "pre.diff",
    { tabIndex: 0 },
    lines.map((line) => h(LINE_KINDS[line[0]] ?? "span", visible(line))),
  );
}

function changeView({ sessionId, runId }, change) {
  const { path, rawPath, before, after } = change;
  if (!isFile(before) && !isFile(after)) return h("div.change", changeLine(change));
  const file = { sessionId, runId, path, rawPath };
  const body = h("div");

  function download(name, isBefore) {
    const read = () => readBytes("ReadFile", { ...file, before: isBefore });
    return h("button.quiet", { onclick: async () => save(await read(), path.split("/").at(-1)) }, name);
  }

  async function ontoggle() {
    if (!details.open || body.firstChild) return;
    const versions = [isFile(before) && download("Save old", true), isFile(after) && download("Save new", false)];
    fill(body, diffBlock(await diffOf(file)), h("div.buttons", versions));
  }

  const details = h("details.tool", { ontoggle }, h("summary", changeLine(change)), body);
  return details;
}

/** `first` is the first page of the run's ListFileChanges. */
export function runChanges(run, first) {
  const { sessionId, runId } = run;
  const list = h("div.changes", { role: "group", "aria-label": "Changed files" });

  function add({ changes = [], nextPageToken: pageToken }) {
    list.append(...changes.map((change) => changeView(run, change)));
    if (!pageToken) return;
    const onclick = oneAtATime(async () => {
      add(await call("ListFileChanges", { sessionId, runId, pageSize: FILES_AT_ONCE, pageToken }));
      more.remove();
    });
    const more = h("button.quiet", { onclick }, "More files");
    list.append(more);
  }

  add(first);
  return list;
}
