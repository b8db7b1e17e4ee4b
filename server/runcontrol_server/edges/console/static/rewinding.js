// Rewind, Restore and Edit. Each shows what it would do, and is done only if the session is still as shown.

import { reach, start } from "./actions.js";
import { fileMessage, readBlob } from "./blobs.js";
import { dialog } from "./dialog.js";
import { field, fill, h } from "./dom.js";
import { effectsOf, explainRefusedRestore, isLeft } from "./effects.js";
import { rewoundFiles } from "./files.js";
import { count, subjectOf } from "./format.js";
import { checked } from "./json.js";
import { notify } from "./notices.js";
import { go } from "./route.js";
import { call, newId } from "./rpc.js";
import { acceptedOf } from "./transcript.js";

const OUTDATED = ["HEAD_MOVED", "RUN_ALREADY_REWOUND"];

function consequences({ rewound, session }, keep) {
  const { rewoundRunIds = [], restoredRunIds = [], effects = [] } = rewound;
  const undoes = effects.some(isLeft);
  const later = undoes ? "only if no effect is taken back" : "later";
  const lines = [
    session.activeRunId && "The active run is stopped first.",
    restoredRunIds.length > 0 && `This restores ${count(restoredRunIds.length, "run")}.`,
    rewoundRunIds.length > 0 && `This undoes ${count(rewoundRunIds.length, "run")}, which you can restore ${later}.`,
    rewoundRunIds.length + restoredRunIds.length > 0
      ? "State and artifacts go back with the conversation."
      : "There is nothing to undo.",
  ];
  return [
    h("p", lines.filter(Boolean).join(" ")),
    rewoundRunIds.length > 0 && effectsOf(rewound),
    // The active run may yet store an action.
    (undoes || session.activeRunId) && h("label.check", keep, "Keep the effects: run no undo actions"),
    rewoundFiles(rewound, true),
  ];
}

/** What a rewind to `target()` would do. */
async function preview({ sessionId, signal }, target) {
  const [element, keep] = [h("div.content"), h("input", { type: "checkbox" })];
  let shown;

  async function renew() {
    const asked = target();
    const dryRun = await call("Rewind", { sessionId, ...asked, dryRun: true }, signal);
    // With one id for each preview, a retry after a lost answer does not act again.
    shown = { target: asked, expectedHeadRunId: dryRun.session.headRunId ?? "", id: newId() };
    fill(element, consequences(dryRun, keep));
  }

  await renew();
  return {
    element,
    /** Calls `act` with what was shown. If the session has moved on, shows what it would do now. */
    async confirm(act) {
      try {
        await act({ ...shown, keepEffects: keep.checked });
      } catch (error) {
        if (!OUTDATED.includes(error.reason)) throw error;
        await renew();
        throw new Error("The conversation has changed, so nothing was done. Read the new preview, and confirm again.");
      }
    },
  };
}

async function move(model, title, action, target) {
  const { sessionId } = model;
  const shown = await preview(model, () => target);
  const reason = h("input", { placeholder: "Optional. It is kept in the ledger" });

  async function submit({ id: requestId, expectedHeadRunId, keepEffects }) {
    const request = { sessionId, ...target, expectedHeadRunId, requestId, keepEffects, reason: reason.value };
    const { rewound } = await call("Rewind", request);
    // Anything else is as the preview said.
    if (rewound.effects?.some(({ undo }) => undo) || rewound.files?.some(({ kept }) => kept) || rewound.filesError) {
      notify("The head has moved.", { details: reach(rewound) });
    }
  }

  await dialog({
    title,
    action,
    subject: subjectOf(model.session),
    body: [h("blockquote", model.title(target.beforeRunId ?? target.toRunId)), shown.element, field("Reason", reason)],
    submit: () => shown.confirm(submit),
    then: () => go("session", { id: sessionId }),
  });
}

export const rewind = (model, beforeRunId) => move(model, "Rewind to before this run", "Rewind", { beforeRunId });

export async function restore(model, toRunId) {
  try {
    await move(model, "Restore up to this run", "Restore", { toRunId });
  } catch (error) {
    if (error.reason !== "EFFECTS_UNDONE") throw error;
    await explainRefusedRestore(model, error.metadata.run_id);
  }
}

export async function edit(model, runId) {
  const { sessionId } = model;
  const run = model.runs.get(model.runs.get(runId).turnRunId);
  // Another client may rewind or edit the same turn. The message then replaces what stands in its place, if anything.
  const inItsPlace = () =>
    model.order.find((row) => !row.lane && !row.queued && row.parent.runId === run.previousRunId)?.runId;
  const [accepted, { messages = [] }, shown] = await Promise.all([
    acceptedOf(run, model.signal),
    call("ListMessages", { sessionId, runId: run.runId, pageSize: 1 }, model.signal),
    preview(model, () => ({ beforeRunId: inItsPlace() ?? run.runId })),
  ]);
  const { dataJson, stateJson, settingsJson, tools, files = [] } = accepted;
  // What was said in a live call came after the run was accepted.
  const { text } = messages.find(({ role }) => role === "ROLE_USER") ?? accepted;
  const message = h("textarea", { rows: 5, value: text ?? "" });
  const data = dataJson && h("textarea.code", { rows: 5, value: dataJson });

  async function submit({ id, target, expectedHeadRunId, keepEffects }) {
    const edited = { text: message.value, dataJson: data && checked("Data", data.value) };
    const input = { ...edited, stateJson, settingsJson, tools };
    // To the server, no input at all means "the same again".
    if (!input.text.trim() && !data && !files.length) throw new Error("The message is empty");
    const again = async (blob) => fileMessage(blob.name, blob.mediaType, await readBlob(sessionId, blob));
    input.files = await Promise.all(files.map(again));
    const follows = expectedHeadRunId === (run.previousRunId ?? "");
    const replacing = !follows && { replaceRunId: target.beforeRunId, keepEffects };
    await start({ sessionId, runId: id, labels: run.labels, expectedHeadRunId, input, ...replacing });
  }

  await dialog({
    title: "Edit and resubmit",
    action: "Resubmit",
    subject: subjectOf(model.session),
    body: [
      field("Message", message),
      data && field("Data", data),
      files.length > 0 && h("p.dim", `Sent again with ${count(files.length, "file")}.`),
      shown.element,
    ],
    submit: () => shown.confirm(submit),
    then: () => go("session", { id: sessionId }),
  });
}
