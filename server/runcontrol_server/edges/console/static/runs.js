// The page of runs: what is active now, and what came before.

import { confirmStop, releaseQueue } from "./actions.js";
import { field, h, redraw, select } from "./dom.js";
import {
  amount,
  badge,
  dollars,
  elapsed,
  labels,
  moment,
  sessionLink,
  shortId,
  statusOf,
  tokens,
  word,
} from "./format.js";
import { spending } from "./inspector.js";
import { listingPage, PAGE_SIZE, textFilter } from "./listing.js";
import { poll } from "./rpc.js";
import { stopAll } from "./stop_all.js";
import { table } from "./table.js";

const ACTIVE = ["RUNNING", "STOPPING", "QUEUED"];
const STATUSES = [...ACTIVE, "COMPLETED", "INPUT_REQUIRED", "CANCELLED", "FAILED"];
const MOST_ACTIVE = 200;

const COLUMNS = {
  Status: (run) => [
    badge(statusOf(run, Boolean(run.waiting))),
    run.queueHeld && badge("queue held"),
    run.continuations && badge("went on"),
    run.rewound && badge("rewound"),
  ],
  Session: (run) => sessionLink({ sessionId: run.sessionId, title: run.sessionTitle }, run.endTime && run.runId),
  Run: (run) => h("code.dim", { title: run.runId }, shortId(run.runId)),
  Agent: (run) => run.agent,
  User: (run) => run.userId,
  Labels: labels,
  "Started#": (run) => moment(run.startTime ?? run.createTime),
  "Time#": elapsed,
  "Tokens#": (run) => tokens(run.usage) > 0 && tokens(run.usage).toLocaleString("en"),
  "Cost#": (run) => dollars(run.usage?.costUsd),
  "#": (run) => [
    run.queueHeld && h("button.writes", { onclick: () => releaseQueue(run) }, "Release"),
    (!run.endTime || run.waiting) && h("button.stop.writes", { onclick: () => confirmStop(run) }, "Stop"),
  ],
};

function parseLabels(text) {
  const pairs = text.split(",").filter((pair) => pair.trim());
  const entries = pairs.map((pair) => pair.split(/=(.*)/, 2).map((part) => part.trim()));
  if (!entries.every(([name, value]) => name && value !== undefined)) {
    throw new Error("Write labels as name=value, with commas between them");
  }
  if (new Map(entries).size < entries.length) throw new Error("A run has one value for a label, so name each once");
  return Object.fromEntries(entries);
}

const matching = ({ agent, user, labels }) => ({ agent, userId: user, labels: parseLabels(labels) });

/** What to ask ListRuns for the list that has pages. */
function paged(status) {
  if (status === "INPUT_REQUIRED") return { waiting: true };
  return { status: status ? `RUN_STATUS_${status}` : undefined, ended: !ACTIVE.includes(status) };
}

export function runsPage(parameters, signal) {
  const keyOf = (run) => JSON.stringify([run.sessionId, run.runId]);
  const active = table("Active", COLUMNS, keyOf, "Nothing is running.");
  const ended = table("Ended", COLUMNS, keyOf, "No ended run matches.");
  const summary = h("dl.summary");
  const choices = [["", "All"], ...STATUSES.map((name) => [name, word(`RUN_STATUS_${name}`)])];
  const onclick = () => stopAll(matching(page.filter()), signal);
  const after = [
    field("Status", select("status", choices, parameters.status)),
    textFilter("Labels", "labels", parameters, "name=value, …"),
    h("button.stop.writes", { type: "button", onclick, title: "Of this agent, user and labels" }, "Stop all…"),
  ];

  async function load(filter, pageToken, signal) {
    const { status } = filter;
    const request = { ...matching(filter), includeRewound: true, withSessions: true };
    const list = (more) => poll("ListRuns", { ...request, ...more }, signal);
    const wanted = ACTIVE.filter((active) => !status || active === status);
    const [{ runs = [], nextPageToken }, ...lists] = await Promise.all([
      list({ ...paged(status), pageSize: PAGE_SIZE, pageToken }),
      ...wanted.map((active) => list({ ...paged(active), pageSize: MOST_ACTIVE })),
    ]);
    const onlyActive = ACTIVE.includes(status);
    const over = onlyActive ? [] : runs;
    // A run can move on between one answer and the next.
    const live = new Map(lists.flatMap((page) => page.runs ?? []).map((run) => [keyOf(run), run]));
    for (const run of over) live.delete(keyOf(run));
    active.draw(onlyActive ? runs : [...live.values()]);
    ended.draw(over);
    [active.element.hidden, ended.element.hidden, summary.hidden] = [!wanted.length, onlyActive, !wanted.length];
    drawSummary([...live.values()], lists.some((page) => page.nextPageToken) ? "+" : "");
    return nextPageToken;
  }

  function drawSummary(runs, more) {
    const [spent, queued] = [spending(runs), runs.filter((run) => !run.startTime).length];
    const figures = {
      Running: runs.length - queued,
      Queued: queued,
      "Tokens of active runs": amount(spent.tokens),
      "Cost of active runs": spent.cost,
    };
    redraw(summary, [more, ...Object.values(figures)], () =>
      Object.entries(figures).map(([name, value]) => h("div", h("dt", name), h("dd", value, more))),
    );
  }

  const content = [summary, active.element, ended.element];
  const page = listingPage({ name: "runs", title: "Runs", parameters, signal, after, content, load });
  return page;
}
