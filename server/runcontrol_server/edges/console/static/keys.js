// Keyboard shortcuts.

import { dialog } from "./dialog.js";
import { h } from "./dom.js";

const HELP = {
  "j k": "Next and previous run or session",
  "/": "Search the sessions, or filter a list",
  l: "Go to the ledger: arrows, Home and End move in it",
  m: "Write a message: Enter sends, Ctrl+Enter steers, Shift+Enter breaks the line",
  a: "Go to the approval or question",
  e: "Edit and resubmit the selected turn",
  r: "Rewind the selected run, or restore it",
  f: "Fork from the selected run",
  p: "Proceed with a turn that was stopped or has failed",
  "Shift+R": "Rename the session",
  "Shift+P": "Pause after the step under way",
  "Shift+S": "Stop",
  "Shift+U": "Stop and undo",
  "1 2 3": "Runs, sessions and the inbox",
  n: "New session",
  t: "Light or dark",
  Esc: "Leave a field or close a dialog",
};

export function showKeys() {
  const lines = Object.entries(HELP).map(([keys, text]) => [
    h(
      "dt",
      keys.split(" ").map((key) => h("kbd", key)),
    ),
    h("dd", text),
  ]);
  return dialog({ title: "Keys", body: h("dl", lines), dismiss: "Close" });
}

/** `bindings` gives the current map from key to action. */
export function listenForKeys(bindings) {
  addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog[open]")) return;
    if (event.target.matches("input, textarea, select")) {
      if (event.key === "Escape") event.target.blur();
      return;
    }
    // Caps Lock must not turn a stray "s" into Stop.
    const action = bindings()[event.shiftKey ? event.key : event.key.toLowerCase()];
    if (!action) return;
    event.preventDefault();
    if (!event.repeat || "jk".includes(event.key)) action();
  });
}
