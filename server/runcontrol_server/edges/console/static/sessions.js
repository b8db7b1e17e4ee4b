// The page of sessions, and making a new one.

import { dialog } from "./dialog.js";
import { field, h, select } from "./dom.js";
import { moment } from "./format.js";
import { listingPage, PAGE_SIZE, sessionBadge, table } from "./listing.js";
import { go, link } from "./route.js";
import { call } from "./rpc.js";

const COLUMNS = {
  Status: (session) => sessionBadge(session),
  Session: (session) => h("a", { href: link("session", { id: session.sessionId }) }, session.sessionId),
  Agent: (session) => session.agent,
  User: (session) => session.userId,
  "Queued#": (session) => session.queuedRunIds?.length,
  "Events#": (session) => Number(session.lastSequence ?? 0).toLocaleString("en"),
  "Changed#": (session) => moment(session.updateTime),
};

export function sessionsPage(parameters, signal) {
  const list = table("Most recently changed", COLUMNS, (session) => session.sessionId, "No session matches.");

  async function load({ agent, user }, pageToken, signal) {
    const page = await call("ListSessions", { agent, userId: user, pageSize: PAGE_SIZE, pageToken }, signal);
    list.draw(page.sessions ?? []);
    return page.nextPageToken;
  }

  return listingPage({ name: "sessions", title: "Sessions", parameters, signal, content: list.element, load });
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
    body: [field("Agent", agent), field("Session id", id), field("User", user), field("Initial state", state)],
    async submit() {
      const request = { agent: agent.value, sessionId: id.value, userId: user.value, stateJson: state.value };
      go("session", { id: (await call("CreateSession", request)).session.sessionId });
    },
  });
}
