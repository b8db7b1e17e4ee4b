// A session's facts, state and artifacts.

import { deleteSession } from "./actions.js";
import { blobButton } from "./blobs.js";
import { h, redraw } from "./dom.js";
import { dollars, moment, tokens, wholeId } from "./format.js";
import { jsonBlock } from "./json.js";

/** What the runs have spent. A cost that leaves out runs of unknown price says "at least". */
export function spending(runs) {
  const sum = (of) => runs.reduce((total, { usage = {} }) => total + (of(usage) ?? 0), 0);
  const priced = runs.some((run) => run.usage?.costUsd !== undefined);
  const partial = runs.some((run) => tokens(run.usage) && run.usage.costUsd === undefined);
  const cost = priced ? `${partial ? "≥ " : ""}${dollars(sum((usage) => usage.costUsd))}` : "–";
  return { tokens: sum(tokens), toolCalls: sum((usage) => usage.toolCalls), cost };
}

export function inspector(model) {
  const [facts, state, artifacts] = [h("dl"), h("div"), h("div.files")];
  const section = (name, content) => h("section", { "aria-label": name }, h("h2", name), content);
  const element = h(
    "aside.inspector",
    section("Session", facts),
    section("State", state),
    section("Artifacts", artifacts),
    h("button.quiet.writes", { onclick: () => deleteSession(model.session) }, "Delete session"),
  );

  function draw() {
    const { session, sessionId } = model;
    redraw(facts, [session], () => {
      const spent = spending([...model.runs.values()]);
      return Object.entries({
        Id: wholeId(sessionId),
        Agent: session.agent,
        User: session.userId ?? "–",
        Created: moment(session.createTime),
        Events: Number(session.lastSequence ?? 0).toLocaleString("en"),
        "Tool calls": spent.toolCalls.toLocaleString("en"),
        Tokens: spent.tokens.toLocaleString("en"),
        Cost: spent.cost,
      }).map(([name, value]) => [h("dt", name), h("dd", value)]);
    });
    const { stateJson = "{}", artifacts: blobs = [] } = session;
    redraw(state, [stateJson], () => (stateJson === "{}" ? h("p.dim", "Empty") : jsonBlock(stateJson)));
    redraw(
      artifacts,
      blobs.map((blob) => blob.blobId),
      () => (blobs.length ? blobs.map((blob) => blobButton(sessionId, blob)) : h("p.dim", "None")),
    );
  }

  return { element, draw };
}
