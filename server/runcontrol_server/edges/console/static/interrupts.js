// The form that answers a session's open interrupts.

import { start } from "./actions.js";
import { askedBy, verdict } from "./answers.js";
import { card } from "./cards.js";
import { fill, h, redraw } from "./dom.js";
import { notify, problemLine, report } from "./notices.js";
import { call, newId } from "./rpc.js";
import { acceptedOf } from "./transcript.js";
import { oneAtATime } from "./waiting.js";

/** A resume must answer them all, so it is sent with the last choice. */
function interruptsForm(model, sent) {
  const { sessionId, headRunId, openInterrupts: interrupts } = model.session;
  const problem = problemLine();
  const cards = interrupts.map((interrupt) => card(interrupt, interrupts.length === 1, chosen));
  const ownRunIds = new Set();
  const isTouched = () => cards.some(({ choice }) => choice);
  let told = false;

  const send = oneAtATime(async () => {
    const runId = newId();
    ownRunIds.add(runId);
    fill(problem);
    try {
      const resume = cards.map(({ id, choice }) => ({ interruptId: id, ...choice() }));
      const head = model.runs.get(headRunId);
      const { tools } = await acceptedOf(head);
      await start({ sessionId, runId, labels: head.labels, input: { resume, tools } });
      sent();
    } catch (error) {
      const { interrupt_id: refused, outcome = "answered", requested_by: by } = error.metadata ?? {};
      if (error.reason === "INTERRUPT_EXPIRED") cards.find(({ id }) => id === refused).expire();
      else if (error.reason !== "INTERRUPT_ALREADY_ANSWERED") report(error, problem);
      else if (!told) tell(by, `${outcome} it`);
    }
  });

  function chosen() {
    if (cards.every(({ choice }) => choice)) send();
  }

  /** In a notice, since the form is about to go. */
  function tell(by, deed) {
    told = true;
    const news = `${by || "Another client"} ${deed}`;
    notify(isTouched() ? `Your answer was not used. ${news} first.` : `${news}.`, { error: isTouched() });
  }

  /** Says who was first, if these interrupts have been closed from somewhere else. */
  async function closed({ runId, entries, by }) {
    if (entries[0].interruptId !== interrupts[0].id || ownRunIds.has(runId)) return;
    if (!isTouched() && !runId) return;
    if (runId) by = (await call("GetRun", { sessionId, runId }, model.signal)).run.requestedBy;
    const verdicts = interrupts.map((each, index) => `${verdict(each, entries[index])} “${askedBy(each)}”`);
    tell(by, verdicts.join(" and "));
  }

  const hint = cards.length > 1 && h("p.dim.writes", `The run resumes once all ${cards.length} have an answer.`);
  return { content: [hint, cards.map(({ element }) => element), problem], closed };
}

export function interruptsPanel(model, sent) {
  const element = h("section.interrupts", { "aria-label": "Waiting for input" });
  // The event that closed a form's interrupts can arrive after the next form is shown.
  let [previous, current] = [];
  model.onInterruptsClosed = (how) => [previous, current].forEach((form) => form?.closed(how));

  function draw() {
    const ids = (model.session.openInterrupts ?? []).map(({ id }) => id);
    redraw(element, ids, () => {
      if (!ids.length) return false;
      [previous, current] = [current, interruptsForm(model, sent)];
      return current.content;
    });
  }

  return { element, draw, focus: () => element.querySelector("textarea, input, button")?.focus() };
}
