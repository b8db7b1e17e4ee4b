// The page of runs: what is active now, and what came before.

import { confirmStop } from "./actions.js";
import { field, h, redraw, select } from "./dom.js";
import { amount, badge, dollars, elapsed, labels, moment, shortId, statusOf, tokens, word } from "./format.js";
import { spending } from "./inspector.js";
import { listingPage, PAGE_SIZE, table } from "./listing.js";
import { link } from "./route.js";
import { call } from "./rpc.js";

const ACTIVE = ["RUNNING", "STOPPING", "QUEUED"];
const STATUSES = [...ACTIVE, "COMPLETED", "INPUT_REQUIRED", "CANCELLED", "FAILED"];
const MOST_ACTIVE = 200;

const COLUMNS = {
  Status: (run) => [badge(statusOf(run)), run.continuations && badge("went on"), run.rewound && badge("rewound")],
  Session: (run) =>
    h("a", { href: link("session", { id: run.sessionId, run: run.endTime && run.runId }) }, shortId(run.sessionId)),
  Run: (run) => h("code.dim", { title: run.runId }, shortId(run.runId)),
  Agent: (run) => run.agent,
  User: (run) => run.userId,
  Labels: labels,
  "Started#": (run) => moment(run.startTime ?? run.createTime),
  "Time#": elapsed,
  "Tokens#": (run) => tokens(run.usage) > 0 && tokens(run.usage).toLocaleString("en"),
  "Cost#": (run) => dollars(run.usage?.costUsd),
  "#": (run) => !run.endTime && h("button.stop", { onclick: () => confirmStop(run) }, "Stop"),
};

function parseLabels(text) {
  const pairs = text
    .split(",")
    .map((pair) => pair.trim())
    .filter(Boolean);
  if (!pairs.every((pair) => pair.includes("="))) {
    throw new Error("Write labels as name=value, with commas between them");
  }
  return Object.fromEntries(pairs.map((pair) => pair.split(/=(.*)/, 2)));
}

export function runsPage(parameters, signal) {
  const keyOf = (run) => JSON.stringify([run.sessionId, run.runId]);
  const active = table("Active", COLUMNS, keyOf, "Nothing is running.");
  const ended = table("Ended", COLUMNS, keyOf, "No ended run matches.");
  const summary = h("dl.summary");
  const choices = [["", "All"], ...STATUSES.map((name) => [name, word(`RUN_STATUS_${name}`)])];
  const controls = [
    field("Status", select("status", choices, parameters.status)),
    field("Labels", h("input", { name: "labels", value: parameters.labels ?? "", placeholder: "name=value, …" })),
  ];

  async function load({ agent, user, status, labels }, pageToken, signal) {
    const filter = { agent, userId: user, labels: parseLabels(labels), includeRewound: true };
    const list = (listed, more) =>
      call("ListRuns", { ...filter, status: listed ? `RUN_STATUS_${listed}` : undefined, ...more }, signal);
    const wanted = ACTIVE.filter((active) => !status || active === status);
    // Active runs are asked for by status, so that one which began long ago is not lost among later pages.
    const [past, ...lists] = await Promise.all([
      list(status, { pageSize: PAGE_SIZE, pageToken }),
      ...wanted.map((active) => list(active, { pageSize: MOST_ACTIVE })),
    ]);
    const over = (past.runs ?? []).filter((run) => run.endTime);
    const live = new Map(lists.flatMap((page) => page.runs ?? []).map((run) => [keyOf(run), run]));
    for (const run of over) live.delete(keyOf(run));
    const paged = ACTIVE.includes(status);
    active.draw(paged ? (past.runs ?? []) : [...live.values()]);
    ended.draw(over);
    [active.element.hidden, ended.element.hidden, summary.hidden] = [!wanted.length, paged, !wanted.length];
    drawSummary([...live.values()], lists.some((page) => page.nextPageToken) ? "+" : "");
    return past.nextPageToken;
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
  return listingPage({ name: "runs", title: "Runs", parameters, signal, controls, content, load });
}
