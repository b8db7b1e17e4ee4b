// Lays a session's runs out as a tree: the conversation in lane 0, each rewound branch beside its parent.

import { isSequel } from "./format.js";

const byStart = (a, b) => Date.parse(a.startTime) - Date.parse(b.startTime);

/**
 * Rows in reading order. In each, `through` has the lanes whose lines pass by, `branches` says that it
 * begins a branch, `continues` that its own line goes on, and `branch.tip` is the last row of its branch.
 */
export function layOut(started, session) {
  const runs = new Map(started.sort(byStart).map((run) => [run.runId, run]));
  const conversation = new Set();
  for (let run = runs.get(session.headRunId); run; run = runs.get(run.previousRunId)) conversation.add(run);
  const children = Map.groupBy(runs.values(), (run) => run.previousRunId);
  const rows = new Map();
  const waiting = [];

  function descend(parent) {
    const below = children.get(parent.runId) ?? [];
    const next = parent.lane ? below.at(-1) : below.find((child) => conversation.has(child));
    const { lane, through, branch } = parent;
    parent.continues = below.length > 0;
    let lineGoesOn = Boolean(next);
    if (next) waiting.push({ runId: next.runId, parent, lane, through, branch });
    for (const { runId } of below.filter((child) => child !== next).reverse()) {
      const passing = lineGoesOn ? [...through, lane] : through;
      waiting.push({ runId, parent, lane: lane + 1, through: passing, branch: {}, branches: true });
      lineGoesOn = true;
    }
  }

  descend({ lane: 0, through: [], branch: {}, turn: 0 });
  while (waiting.length) {
    const row = waiting.pop();
    row.turn = row.parent.turn + (isSequel(runs.get(row.runId)) ? 0 : 1);
    row.index = rows.size;
    row.branch.tip = row;
    rows.set(row.runId, row);
    descend(row);
  }
  for (const runId of session.queuedRunIds ?? []) {
    if (!rows.has(runId)) rows.set(runId, { runId, lane: 0, through: [], queued: true, index: rows.size });
  }
  return rows;
}

/** The ids of the runs from the first to this row's. */
export function pathTo(row) {
  const path = [];
  for (; row?.runId; row = row.parent) path.push(row.runId);
  return path.reverse();
}
