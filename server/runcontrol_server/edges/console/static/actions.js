// What an operator can do to a session. Each names the run that was on screen, so a late click hits no other.

import { caller } from "./caller.js";
import { dialog } from "./dialog.js";
import { field, h, select } from "./dom.js";
import { effectsOf } from "./effects.js";
import { rewoundFiles } from "./files.js";
import { subjectOf } from "./format.js";
import { notify } from "./notices.js";
import { go } from "./route.js";
import { call, firstOf, newId } from "./rpc.js";
import { oneAtATime } from "./waiting.js";

/** Returns once the run is accepted. It then belongs to the server, whatever becomes of this page. */
export async function start(request, progressed) {
  await firstOf("StartRun", { onDisconnect: "ON_DISCONNECT_CONTINUE", ...request }, undefined, progressed);
}

/** What a rewind has done outside the conversation, if anything. */
export function reach(rewound) {
  const parts = [rewound.effects && effectsOf(rewound), rewoundFiles(rewound)].filter(Boolean);
  return parts.length > 0 && parts;
}

async function cancel({ sessionId, runId }, how = {}) {
  const { stopped, rewound, run } = await call("Cancel", { sessionId, runId, ...how });
  const details = rewound && reach(rewound);
  if (run.stop?.method === "STOP_METHOD_FENCED") {
    notify("The run has ended, but its code is still inside a blocking call.", { error: true, details });
  } else if (rewound) notify("The turn is undone.", { details });
  else if (!stopped) notify("The run had already ended.");
}

/** `how` may have `rewind` or `afterStep`. A Stop gets through while a Pause of the same run still waits. */
export const stop = oneAtATime(cancel, ({ sessionId, runId }, how) => JSON.stringify([sessionId, runId, how]));

export const proceed = oneAtATime(({ sessionId, runId, labels }) =>
  start({ sessionId, runId: newId(), labels, expectedHeadRunId: runId, input: { proceed: true } }),
);

/** For a list, whose rows can move under the pointer. */
export function confirmStop(run) {
  return dialog({
    title: "Stop this run",
    subject: subjectOf({ sessionId: run.sessionId, title: run.sessionTitle }),
    action: "Stop",
    tone: "danger",
    body: h(
      "p",
      "The run ",
      h("code", run.runId),
      " of ",
      h("code", run.agent),
      run.userId && [" for ", h("code", run.userId)],
    ),
    submit: () => stop(run),
  });
}

export const releaseQueue = ({ sessionId }) => call("ReleaseQueue", { sessionId });

const open = ({ session }) => go("session", { id: session.sessionId });

export function fork(model, atRunId) {
  const id = h("input", { placeholder: "Generated if empty" });
  return dialog({
    title: "Fork from this run",
    subject: subjectOf(model.session),
    action: "Fork",
    body: [
      h("blockquote", model.title(atRunId)),
      h("p", "A new, independent session continues from here. This one stays as it is."),
      field("New session id", id),
    ],
    submit: () => call("ForkSession", { sessionId: model.sessionId, atRunId, newSessionId: id.value.trim() }),
    then: open,
  });
}

export function rename(session) {
  const title = h("input", {
    value: session.titleIsSet ? session.title : "",
    placeholder: "The first message, if empty",
  });
  return dialog({
    title: "Rename this session",
    subject: subjectOf(session),
    action: "Rename",
    body: field("Title", title),
    submit: () => call("SetTitle", { sessionId: session.sessionId, title: title.value }),
  });
}

export function deleteSession(session) {
  return dialog({
    title: "Delete this session",
    subject: subjectOf(session),
    action: "Delete",
    tone: "danger",
    body: [
      h("p", "This stops its runs and erases it, with its rewound runs and files. It cannot be undone."),
      field("Type “delete” to confirm", h("input", { required: true, pattern: "delete" })),
    ],
    submit: () => call("DeleteSession", { sessionId: session.sessionId }),
    then: () => go("sessions"),
  });
}

export async function newSession() {
  const { agents = [] } = await call("ListAgents", {});
  const agent = select(
    "agent",
    agents.map((hosted) => [hosted.name, `${hosted.name} (${hosted.framework})`]),
  );
  const [id, user] = [h("input", { placeholder: "Generated if empty" }), h("input", { placeholder: "Optional" })];
  const state = h("textarea.code", { rows: 2, placeholder: "Optional. A JSON object" });
  await dialog({
    title: "New session",
    action: "Create",
    body: [
      field("Agent", agent),
      field("Session id", id),
      !caller().userId && field("User", user),
      field("Initial state", state),
    ],
    submit() {
      const [sessionId, userId, stateJson] = [id, user, state].map(({ value }) => value.trim());
      return call("CreateSession", { agent: agent.value, sessionId, userId, stateJson });
    },
    then: open,
  });
}
