// What an operator can do to a session. Each names the run that was on screen, so a late click hits no other.

import { fileMessage, readBlob } from "./blobs.js";
import { dialog, notify, oneAtATime } from "./dialog.js";
import { field, h } from "./dom.js";
import { effectsOf, explainRefusedRestore, isLeft, showUndoActions } from "./effects.js";
import { rewoundFiles } from "./files.js";
import { count } from "./format.js";
import { checked } from "./json.js";
import { go } from "./route.js";
import { call, firstOf, newId } from "./rpc.js";
import { acceptedOf } from "./transcript.js";

/** Returns once the run is accepted. It then belongs to the server, whatever becomes of this page. */
export async function start(request) {
  await firstOf("StartRun", { onDisconnect: "ON_DISCONNECT_CONTINUE", ...request });
}

/** What a rewind has done outside the conversation, if anything. */
function reach(rewound) {
  const parts = [rewound.effects && effectsOf(rewound), rewoundFiles(rewound)].filter(Boolean);
  return parts.length > 0 && parts;
}

/** `how` may have `rewind` or `afterStep`. */
export async function stop({ sessionId, runId }, how = {}) {
  const { stopped, rewound, run } = await call("Cancel", { sessionId, runId, ...how });
  const details = rewound && reach(rewound);
  if (rewound) notify("The turn is undone.", { details });
  else if (!stopped) notify("The run had already ended.");
  if (run.stop?.method === "STOP_METHOD_FENCED") {
    notify("The run has ended, but its code is still inside a blocking call.", { error: true, details });
  }
}

export const proceed = oneAtATime(({ sessionId, runId, labels }) =>
  start({ sessionId, runId: newId(), labels, expectedHeadRunId: runId, input: { proceed: true } }),
);

/** For a list, whose rows can move under the pointer. */
export function confirmStop(run) {
  return dialog({
    title: "Stop this run",
    action: "Stop",
    tone: "danger",
    body: h(
      "p",
      "The run ",
      h("code", run.runId),
      " of ",
      h("code", run.agent),
      " in the session ",
      h("code", run.sessionId),
    ),
    submit: () => stop(run),
  });
}

export const releaseQueue = ({ sessionId }) => call("ReleaseQueue", { sessionId });

/** What a rewind would do. `expectedHeadRunId` makes the server refuse it if the session moves on meanwhile. */
async function preview(model, target) {
  const { rewound, session } = await call("Rewind", { sessionId: model.sessionId, ...target, dryRun: true });
  const { rewoundRunIds = [], restoredRunIds = [], effects = [] } = rewound;
  const undoes = effects.some(isLeft);
  const later = undoes ? "only if no effect is taken back" : "later";
  const lines = [
    session.activeRunId && "The active run is stopped first.",
    restoredRunIds.length > 0 && `This restores ${count(restoredRunIds.length, "run")}.`,
    rewoundRunIds.length > 0 && `This undoes ${count(rewoundRunIds.length, "run")}, which you can restore ${later}.`,
    "State and artifacts go back with the conversation.",
  ];
  const keep = h("input", { type: "checkbox" });
  // The active run may yet store an action.
  const keeping = (undoes || session.activeRunId) && h("label.check", keep, "Keep the effects: run no undo actions");
  return {
    body: [
      h("p", lines.filter(Boolean).join(" ")),
      rewoundRunIds.length > 0 && effectsOf(rewound),
      keeping,
      rewoundFiles(rewound, true),
    ],
    expectedHeadRunId: session.headRunId ?? "",
    keep,
  };
}

async function move(model, title, action, target) {
  const { body, expectedHeadRunId, keep } = await preview(model, target);
  const reason = h("input", { placeholder: "Optional. It is kept in the ledger" });
  const request = { sessionId: model.sessionId, ...target, expectedHeadRunId, requestId: newId() };
  await dialog({
    title,
    action,
    body: [h("blockquote", model.title(target.beforeRunId ?? target.toRunId)), body, field("Reason", reason)],
    async submit() {
      const { rewound } = await call("Rewind", { ...request, reason: reason.value, keepEffects: keep.checked });
      // Anything else is as the preview said.
      if (rewound.effects?.some(({ undo }) => undo) || rewound.files?.some(({ kept }) => kept) || rewound.filesError) {
        notify("The head has moved.", { details: reach(rewound) });
      }
      go("session", { id: model.sessionId });
    },
  });
}

async function restore(model, toRunId) {
  try {
    await move(model, "Restore up to this run", "Restore", { toRunId });
  } catch (error) {
    if (error.reason !== "EFFECTS_UNDONE") throw error;
    await explainRefusedRestore(model, error.metadata.run_id);
  }
}

async function edit(model, runId) {
  const { sessionId } = model;
  const run = model.runs.get(model.runs.get(runId).turnRunId);
  const [accepted, { body, expectedHeadRunId, keep }] = await Promise.all([
    acceptedOf(run),
    preview(model, { beforeRunId: run.runId }),
  ]);
  const { text, dataJson, stateJson, settingsJson, tools, files = [] } = accepted;
  const message = h("textarea", { rows: 5, value: text ?? "" });
  const data = dataJson && h("textarea.code", { rows: 5, value: dataJson });
  const request = { sessionId, runId: newId(), replaceRunId: run.runId, labels: run.labels, expectedHeadRunId };
  await dialog({
    title: "Edit and resubmit",
    action: "Resubmit",
    body: [
      field("Message", message),
      data && field("Data", data),
      files.length > 0 && h("p.dim", `Sent again with ${count(files.length, "file")}.`),
      body,
    ],
    async submit() {
      const edited = { text: message.value, dataJson: data && checked("Data", data.value) };
      const input = { ...edited, stateJson, settingsJson, tools };
      // To the server, no input at all means "the same again".
      if (!input.text && !data && !files.length) throw new Error("The message is empty");
      const again = async (blob) => fileMessage(blob.name, blob.mediaType, await readBlob(sessionId, blob));
      input.files = await Promise.all(files.map(again));
      await start({ ...request, input, keepEffects: keep.checked });
      go("session", { id: sessionId });
    },
  });
}

function fork({ sessionId }, atRunId) {
  const id = h("input", { placeholder: "Generated if empty" });
  return dialog({
    title: "Fork from this run",
    action: "Fork",
    body: [
      h("p", "A new, independent session continues from here. This one stays as it is."),
      field("New session id", id),
    ],
    async submit() {
      const { session } = await call("ForkSession", { sessionId, atRunId, newSessionId: id.value });
      go("session", { id: session.sessionId });
    },
  });
}

export function deleteSession({ sessionId }) {
  return dialog({
    title: "Delete this session",
    action: "Delete",
    tone: "danger",
    body: [
      h("p", "This stops its runs and erases it, with its rewound runs and files. It cannot be undone."),
      field("Type “delete” to confirm", h("input", { required: true, pattern: "delete" })),
    ],
    async submit() {
      await call("DeleteSession", { sessionId });
      go("sessions");
    },
  });
}

/** The actions that apply to a run, by name. */
export function offered(model, runId) {
  const [run, row] = [model.runs.get(runId), model.rows.get(runId)];
  if (!row) return {};
  if (row.queued) return { Remove: () => stop(run) };
  const forking = run.endTime && { Fork: () => fork(model, runId) };
  if (row.lane) {
    return { Restore: () => restore(model, runId), Effects: () => showUndoActions(model, runId), ...forking };
  }
  return {
    Edit: () => edit(model, runId),
    Rewind: () => move(model, "Rewind to before this run", "Rewind", { beforeRunId: runId }),
    ...forking,
  };
}
