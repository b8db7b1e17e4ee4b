// One run in the conversation.

import { fork, stop } from "./actions.js";
import { answerLine, askedBy, isApproval } from "./answers.js";
import { mayWrite } from "./caller.js";
import { arrange, h, keyed, redraw } from "./dom.js";
import { showUndoActions } from "./effects.js";
import { runChanges } from "./files.js";
import { amount, badge, dollars, elapsed, isSequel, labels, moment, shortId, tokens, word } from "./format.js";
import { messageView, toolView } from "./items.js";
import { jsonBlock } from "./json.js";
import { edit, restore, rewind } from "./rewinding.js";

const note = (who, ...content) => h("div.item.note", h("span.who", who), h("div", content));

function facts(run, row, status) {
  const spent = tokens(run.usage);
  const title = `${run.usage?.inputTokens ?? 0} in, ${run.usage?.outputTokens ?? 0} out`;
  return [
    h("code", { title: run.runId }, shortId(run.runId)),
    badge(status),
    row.lane > 0 && badge("rewound"),
    moment(run.startTime ?? run.createTime),
    run.startTime && h("span", elapsed(run)),
    spent > 0 && h("span", { title }, `${amount(spent)} tokens`),
    run.usage?.costUsd !== undefined && h("span", dollars(run.usage.costUsd)),
    labels(run),
  ];
}

function failureText({ code, message = "", retryable }) {
  const retry = code === "PROVIDER_ERROR" ? `, a retry ${retryable ? "may" : "will not"} help` : "";
  return `${code}${retry}: ${message}`;
}

function ending({ stop, failure, outputJson, interrupts = [] }) {
  const how = stop && [word(stop.cause), stop.requestedBy && `by ${stop.requestedBy}`].filter(Boolean).join(" ");
  const step = stop?.afterStep && "after its step";
  return [
    // An approval is there already, as its call.
    interrupts.map((interrupt) => !isApproval(interrupt) && note("asked", askedBy(interrupt))),
    outputJson && note("output", jsonBlock(outputJson)),
    stop && note("stop", [how, step, word(stop.method), stop.reason].filter(Boolean).join(" · ")),
    failure && note("failure", h("span.problem", failureText(failure))),
  ];
}

/** The actions that apply to a run, by name. */
export function offered(model, runId) {
  const [run, row] = [model.runs.get(runId), model.rows.get(runId)];
  if (!row || !mayWrite()) return {};
  if (row.queued) return { Remove: () => stop(run) };
  const forking = run.endTime && { Fork: () => fork(model, runId) };
  if (row.lane) {
    return { Restore: () => restore(model, runId), Effects: () => showUndoActions(model, runId), ...forking };
  }
  return { Edit: () => edit(model, runId), Rewind: () => rewind(model, runId), ...forking };
}

export function runView(model, runId, choose) {
  const [turn, line, buttons] = [h("span.who"), h("div.facts"), h("div.actions")];
  const [items, files, end] = [h("div"), h("div"), h("div")];
  const header = h("header", { onclick: () => choose(runId) }, turn, line, buttons);
  const element = h("article.run", { "data-run": runId }, header, items, files, end);
  const views = keyed((item) => {
    const run = model.runs.get(runId);
    if (item.role) return messageView(item, run);
    if (item.entry)
      return { element: note("answer", answerLine(item.interrupt, item.entry, run.requestedBy)), update() {} };
    return toolView(item, run, (id) => model.earlierCall(run, id));
  });

  function update(selected) {
    const [run, row, transcript] = [model.runs.get(runId), model.rows.get(runId), model.transcript(runId)];
    const name = row.queued ? "queued" : run.proceeds ? "proceed" : isSequel(run) ? "resume" : `turn ${row.turn}`;
    const actions = offered(model, runId);
    element.ariaLabel = name;
    element.ariaBusy = !transcript.loaded;
    element.classList.toggle("selected", selected);
    element.classList.toggle("rewound", row.lane > 0);
    redraw(turn, [name], () => name);
    const status = model.status(run);
    redraw(line, [run, row.lane, status], () => facts(run, row, status));
    redraw(buttons, Object.keys(actions), () =>
      Object.entries(actions).map(([text, onclick]) => h("button.quiet", { onclick }, text)),
    );
    // Tab would otherwise stop at every run on its way to the message box.
    for (const button of buttons.children) button.tabIndex = selected ? 0 : -1;
    if (!transcript.loaded) return;
    const current = views(transcript.items);
    for (const view of current) view.update(run);
    arrange(
      items,
      current.map((view) => view.element),
    );
    const changes = model.changes(run);
    redraw(files, [changes], () => changes && h("div.item", h("span.who", "files"), runChanges(run, changes)));
    const progress = !run.endTime && transcript.progress;
    const causes = model.causes(run);
    redraw(end, [run, progress, causes], () => [
      causes && note("went on", causes.join(", then ")),
      progress && note("event", h("code", `${progress.name} ${progress.valueJson?.slice(0, 500) ?? ""}`)),
      ending(run),
    ]);
  }

  return { element, update };
}
