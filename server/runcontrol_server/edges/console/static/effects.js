// What tools did outside the session, and whether a rewind takes it back.

import { dialog } from "./dialog.js";
import { h, redraw } from "./dom.js";
import { badge, subjectOf, word } from "./format.js";
import { callLine } from "./items.js";
import { call } from "./rpc.js";

const STATES = {
  UNDO_POSSIBLE: "can be taken back",
  UNDO_UNDER_WAY: "being taken back",
  UNDO_DONE: "taken back",
  UNDO_FAILED: "could not be taken back",
};

/** Whether it has an undo action that has yet to succeed. */
export const isLeft = ({ undo }) => undo === "UNDO_POSSIBLE" || undo === "UNDO_FAILED";

function effectList(effects) {
  const line = ({ call, outcome, undo, undoError }) =>
    h(
      "li",
      callLine(call, word(outcome), Infinity),
      badge(STATES[undo] ?? "not taken back"),
      undoError && h("p.problem", undoError),
    );
  return h("ul", effects.map(line));
}

export function effectsOf({ effects = [], truncated }) {
  if (!effects.length && !truncated) return h("p.dim", "No tool had an effect in what is undone.");
  return h(
    "div.effects",
    h("p", "What tools did outside the session"),
    effectList(effects),
    truncated && h("p", "The list was cut to fit, so there may be more."),
  );
}

/** The effects of a rewound run that have undo actions, after running those that are left unless `dryRun`. */
export async function undo(sessionId, undoRunId, dryRun, signal) {
  return (await call("Rewind", { sessionId, undoRunId, dryRun }, signal)).rewound?.effects ?? [];
}

/** Shows how a rewound run's undo actions stand, and runs those that have failed or were kept. */
export async function showUndoActions(model, runId) {
  const { sessionId } = model;
  const list = h("div.effects");
  const show = (effects) => redraw(list, [effects], () => effectList(effects));
  const effects = await undo(sessionId, runId, true, model.signal);
  await dialog({
    title: "Undo actions of this run",
    subject: subjectOf(model.session),
    body: [h("blockquote", model.title(runId)), effects.length ? show(effects) : h("p.dim", "It has none.")],
    action: effects.some(isLeft) && "Take back",
    dismiss: "Close",
    async submit() {
      const tried = await undo(sessionId, runId, false);
      show(tried);
      if (tried.some(isLeft)) throw new Error("Not everything could be taken back.");
    },
  });
}

/** Says why a restore was refused as EFFECTS_UNDONE. `runId` is the run that the refusal names. */
export async function explainRefusedRestore(model, runId) {
  const effects = await undo(model.sessionId, runId, true, model.signal);
  await dialog({
    title: "This cannot be restored",
    subject: subjectOf(model.session),
    dismiss: "Close",
    body: [
      h("p", "An effect of this run has been taken back, so its history would tell of something that is gone."),
      h("blockquote", model.title(runId) || runId),
      h("div.effects", effectList(effects)),
    ],
  });
}

/** The undo action under way, and those that have failed while the page was open, whoever asked for the rewind. */
export function undoBanner(model) {
  const element = h("div.undoing", { "aria-live": "polite" });
  const underWay = ({ call }) => h("div.banner.held", h("span", "Taking back ", h("code", call.name), "…"));
  const failure = ({ runId, call, undoError }) =>
    h(
      "div.banner.held",
      h("span", h("code", call.name), " could not be taken back: ", h("span.problem", undoError)),
      h("button.writes", { onclick: () => showUndoActions(model, runId) }, "Review"),
      h("button.quiet", { onclick: () => model.dismissFailedUndos(runId) }, "Dismiss"),
    );

  function draw() {
    const [{ undoing }, failed] = [model, [...model.failedUndos.values()].flat()];
    redraw(element, [undoing, ...failed], () => [undoing && underWay(undoing), failed.map(failure)]);
  }

  return { element, draw };
}
