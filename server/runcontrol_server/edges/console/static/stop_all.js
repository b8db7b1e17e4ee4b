// Stops every run of an agent, a user or a label, after showing which those are.

import { dialog } from "./dialog.js";
import { field, fill, h } from "./dom.js";
import { badge, count, labels, statusOf, wholeId } from "./format.js";
import { notify } from "./notices.js";
import { call } from "./rpc.js";

const SHOWN = 50;

function tally({ activeCount = 0, queuedCount = 0, waitingCount = 0 }) {
  const parts = [`${activeCount} active`, `${queuedCount} queued`, waitingCount && `${waitingCount} waiting for input`];
  const total = activeCount + queuedCount + waitingCount;
  return { total, text: `${count(total, "run")}: ${parts.filter(Boolean).join(", ")}` };
}

function preview(dryRun) {
  const { total, text } = tally(dryRun);
  if (!total) return h("p", "No run matches now.");
  const runs = (dryRun.runs ?? []).slice(0, SHOWN);
  const line = (run) => h("li", wholeId(run.sessionId), h("span.dim", run.userId), badge(statusOf(run)));
  return h(
    "div.effects",
    h("p", `This stops ${text}.`),
    h("ul", runs.map(line)),
    total > runs.length && h("p", `Only the first ${runs.length} are shown.`),
  );
}

/** `filter` has `agent`, `userId` and `labels`. */
export async function stopAll(filter, signal) {
  const { agent, userId } = filter;
  const all = !agent && !userId && !Object.keys(filter.labels).length;
  const [without, including] = await Promise.all(
    [false, true].map((includeWaiting) => call("CancelRuns", { ...filter, all, includeWaiting, dryRun: true }, signal)),
  );
  const shown = h("div", preview(without));
  const waiting = h("input", {
    type: "checkbox",
    onchange: () => fill(shown, preview(waiting.checked ? including : without)),
  });
  const reason = h("input", { placeholder: "Optional. It is kept in the ledger" });
  const named = [agent && `agent ${agent}`, userId && `user ${userId}`].filter(Boolean);
  await dialog({
    title: all ? "Stop every run" : "Stop every matching run",
    subject: all ? "Of all agents and users" : [named.map((text) => h("span.label", text)), labels(filter)],
    action: "Stop all",
    tone: "danger",
    body: [
      shown,
      including.waitingCount &&
        h("label.check", waiting, `Also decline ${count(including.waitingCount, "run")} waiting for input`),
      h("p.dim", "Matching runs that start before you confirm are stopped too. New ones can start afterwards."),
      field("Reason", reason),
      all && field("Type “all” to confirm", h("input", { required: true, pattern: "all" })),
    ],
    async submit() {
      const done = await call("CancelRuns", { ...filter, all, includeWaiting: waiting.checked, reason: reason.value });
      notify(`Stopped ${tally(done).text}.`);
      if (done.failedCount) {
        throw new Error(`${count(done.failedCount, "run")} may not have stopped: ${done.failureMessage}`);
      }
    },
  });
}
