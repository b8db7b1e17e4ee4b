// One session as the server has it, kept up to date by one Watch.

import { undo } from "./effects.js";
import { FILES_AT_ONCE } from "./files.js";
import { isSequel, statusOf, word } from "./format.js";
import { layOut } from "./layout.js";
import { call, follow, pages, stream } from "./rpc.js";
import { Transcript } from "./transcript.js";
import { pause, repeat } from "./waiting.js";

const RETRY_MILLISECONDS = 500;
const REFRESH_MILLISECONDS = 60;
const TRANSCRIPTS_KEPT = 200;
const TITLE_LENGTH = 160;

const titleOf = ({ text, dataJson, files }) => (text ?? dataJson ?? files?.[0].name ?? "").slice(0, TITLE_LENGTH);

export class SessionModel {
  session;
  /** A Run is replaced when it changes, never altered. */
  runs = new Map();
  rows = new Map();
  /** The layout of `rows`, as an array. */
  order = [];
  /** The Effect whose undo action is under way. */
  undoing;
  /** For each run with an undo action that has failed while the page was open, those Effects. */
  failedUndos = new Map();
  /** Why the session cannot be shown. */
  error;
  /** Is given the ResumeEntries that close interrupts, with their `runId`, or `by` whom they were declined. */
  onInterruptsClosed;
  #canContinue = false;
  #changed;
  #cursor;
  #transcripts = new Map();
  #titles = new Map();
  #causes = new Map();
  #changes = new Map();
  #staleRuns = new Set();
  #staleUndos = new Set();
  #stale = false;
  #refreshing = false;

  constructor(sessionId, signal, changed) {
    this.sessionId = sessionId;
    this.signal = signal;
    this.#changed = changed;
    // A browser has six connections to a host, so a hidden tab gives its own up.
    repeat(signal, RETRY_MILLISECONDS, async (visible) => {
      await this.#follow(visible).catch((error) => visible.aborted || this.#failed(error));
      return !this.error;
    });
  }

  get active() {
    return this.runs.get(this.session?.activeRunId);
  }

  /** The run that a stop would reach: the active one, or the one that waits for input. */
  get stoppable() {
    return this.session?.openInterrupts ? this.runs.get(this.session.headRunId) : this.active;
  }

  /** The run that can be paused, to go on later. */
  get pausable() {
    return this.#canContinue && this.active?.status === "RUN_STATUS_RUNNING" ? this.active : undefined;
  }

  /** The head, if it has left its turn unfinished and a new run can proceed with that. */
  get unfinished() {
    const head = this.runs.get(this.session?.headRunId);
    const cutOff = head?.endTime && (head.failure || (head.stop && head.stop.cause !== "STOP_CAUSE_DECLINED"));
    return this.#canContinue && cutOff && !this.session.activeRunId && !this.session.live ? head : undefined;
  }

  /** Why the run went on in another process, each time that it did. Only its events tell. */
  causes(run) {
    if (!run.continuations) return undefined;
    const key = `${run.continuations} ${run.runId}`;
    if (!this.#causes.has(key)) {
      this.#causes.set(key, undefined);
      this.#fetch(this.#causes, key, this.#readCauses(run, key));
    }
    return this.#causes.get(key);
  }

  async #readCauses({ sessionId, runId, continuations }, key) {
    const causes = [];
    for await (const { events = [] } of stream("Watch", { sessionId, runId }, this.signal)) {
      for (const { runContinued } of events) if (runContinued) causes.push(word(runContinued.cause));
      if (causes.length >= continuations) return void this.#causes.set(key, causes);
    }
  }

  /** The first page of what an ended run changed in the workspace, if it changed anything. */
  changes({ runId, endTime }) {
    if (endTime && !this.#changes.has(runId)) {
      this.#changes.set(runId, undefined);
      this.#fetch(this.#changes, runId, this.#readChanges(runId));
    }
    return this.#changes.get(runId);
  }

  async #readChanges(runId) {
    const request = { sessionId: this.sessionId, runId, pageSize: FILES_AT_ONCE };
    const page = await call("ListFileChanges", request, this.signal);
    if (page.changes) this.#changes.set(runId, page);
  }

  status(run) {
    return statusOf(run, run === this.stoppable);
  }

  transcript(runId) {
    let transcript = this.#transcripts.get(runId);
    if (!transcript) {
      const run = this.runs.get(runId);
      const { interrupts = [] } = this.runs.get(run.previousRunId) ?? {};
      transcript = new Transcript();
      this.#fetch(this.#transcripts, runId, transcript.load(run, interrupts, this.signal));
    }
    this.#transcripts.delete(runId);
    this.#transcripts.set(runId, transcript);
    if (this.#transcripts.size > TRANSCRIPTS_KEPT) this.#transcripts.delete(this.#transcripts.keys().next().value);
    return transcript;
  }

  /** The call with this id, as the run's turn made it before the run began. */
  earlierCall(run, id) {
    if (!isSequel(run)) return undefined;
    const { items } = this.transcript(run.previousRunId);
    return items.findLast((item) => item.id === id)?.call ?? this.earlierCall(this.runs.get(run.previousRunId), id);
  }

  /** A line about the run's input. With `wanted`, it is fetched if it is not known yet. */
  title(runId, wanted = true) {
    // In a live call the message grows as it is heard.
    const heard = this.#transcripts.get(runId)?.heard;
    if (heard) return heard.slice(0, TITLE_LENGTH);
    if (wanted && !this.#titles.has(runId)) {
      this.#titles.set(runId, "");
      this.#fetch(this.#titles, runId, this.#readTitle(this.runs.get(runId)));
    }
    return this.#titles.get(runId) ?? "";
  }

  async #readTitle(run) {
    const { sessionId, runId } = run;
    if (run.proceeds) return void this.#titles.set(runId, "↳ proceed");
    if (isSequel(run)) {
      const asked = this.runs.get(run.previousRunId)?.interrupts?.[0];
      return void this.#titles.set(runId, `↳ ${asked?.toolCall?.name ?? asked?.message ?? "answer"}`);
    }
    for await (const { messages } of pages("ListMessages", { sessionId, runId, pageSize: 1 }, this.signal)) {
      if (messages) return void this.#titles.set(runId, titleOf(messages[0]));
    }
  }

  /** After a failure the entry is forgotten, so the next drawing asks again. */
  async #fetch(cache, runId, loading) {
    try {
      await loading;
    } catch (error) {
      this.#failed(error);
      await pause(RETRY_MILLISECONDS);
      cache.delete(runId);
    }
    this.#changed();
  }

  #failed(error) {
    if (error.transient || this.signal.aborted) return;
    this.error ??= error;
    this.#changed();
  }

  async #follow(signal) {
    const { sessionId } = this;
    if (this.#cursor === undefined) {
      const { session } = await call("GetSession", { sessionId }, signal);
      const { agents = [] } = await call("ListAgents", {}, signal);
      this.#canContinue = agents.some((agent) => agent.name === session.agent && agent.canContinue);
      const runs = [];
      for await (const page of pages("ListRuns", { sessionId, includeRewound: true, pageSize: 1000 }, signal)) {
        runs.push(...(page.runs ?? []));
      }
      for (const run of runs.reverse()) this.runs.set(run.runId, run);
      this.#cursor = session.lastSequence ?? "0";
    }
    this.#refresh();
    for await (const { runId, events = [] } of follow({ sessionId, afterSequence: this.#cursor }, signal)) {
      for (const event of events) this.#apply(runId, event);
      this.#changed();
    }
  }

  #apply(runId, event) {
    this.#cursor = event.sequence;
    this.#transcripts.get(runId)?.apply(event);
    if (event.textDelta || event.messageEnded || event.custom || event.heard) return;
    if (event.undoChanged) this.#undoChanged(event.undoChanged);
    for (const restored of event.rewound?.restoredRunIds ?? []) this.failedUndos.delete(restored);
    const { messageId, live } = event.runAccepted ?? {};
    if (messageId && !live) this.#titles.set(runId, titleOf(event.runAccepted));
    if (event.runEnded && !this.#titles.get(runId)) this.#titles.delete(runId);
    if (event.runEnded) this.runs.set(runId, event.runEnded);
    else if (runId) this.#staleRuns.add(runId);
    if (event.runAccepted?.resume) this.onInterruptsClosed({ runId, entries: event.runAccepted.resume });
    if (event.interruptsDeclined) this.#declined(event.interruptsDeclined);
    this.#refresh();
  }

  #declined({ runId, interruptIds, stop }) {
    // Its waiting calls have results now.
    this.#transcripts.delete(runId);
    const entries = interruptIds.map((interruptId) => ({ interruptId, status: "RESUME_STATUS_CANCELLED" }));
    this.onInterruptsClosed({ entries, by: stop?.requestedBy });
  }

  #undoChanged(effect) {
    this.undoing = effect.undo === "UNDO_UNDER_WAY" ? effect : undefined;
    if (effect.undo === "UNDO_FAILED" || this.failedUndos.has(effect.runId)) this.#staleUndos.add(effect.runId);
  }

  dismissFailedUndos(runId) {
    this.failedUndos.delete(runId);
    this.#changed();
  }

  /** Asks the server what the events have led to, rather than repeating its rules here. */
  async #refresh() {
    this.#stale = true;
    if (this.#refreshing) return;
    this.#refreshing = true;
    while (this.#stale && !this.error && !this.signal.aborted) {
      this.#stale = false;
      const runIds = [...this.#staleRuns];
      this.#staleRuns.clear();
      try {
        await this.#read(runIds);
      } catch (error) {
        this.#failed(error);
        for (const runId of runIds) this.#staleRuns.add(runId);
        this.#stale = true;
        await pause(RETRY_MILLISECONDS);
      }
      await pause(REFRESH_MILLISECONDS);
    }
    this.#refreshing = false;
  }

  async #read(runIds) {
    await Promise.all(runIds.map((runId) => this.#readRun(runId)));
    // A run that starts after the session is read would look rewound, so it waits for the next round.
    const started = [...this.runs.values()].filter((run) => run.startTime);
    const { session } = await call("GetSession", { sessionId: this.sessionId }, this.signal);
    // The session may also be ahead of the events that have arrived.
    await Promise.all((session.queuedRunIds ?? []).map((runId) => this.runs.has(runId) || this.#readRun(runId)));
    const known = new Set(started.map((run) => run.runId));
    for (let runId = session.headRunId; runId && !known.has(runId); runId = started.at(-1).previousRunId) {
      await this.#readRun(runId);
      started.push(this.runs.get(runId));
    }
    this.session = session;
    this.rows = layOut(started, session);
    this.order = [...this.rows.values()];
    this.#changed();
    // The answer would wait for the action under way, whose end brings another round.
    for (const runId of this.undoing ? [] : [...this.#staleUndos]) await this.#readFailedUndos(runId);
  }

  async #readFailedUndos(runId) {
    this.#staleUndos.delete(runId);
    try {
      const effects = await undo(this.sessionId, runId, true, this.signal);
      this.failedUndos.set(
        runId,
        effects.filter((effect) => effect.undo === "UNDO_FAILED"),
      );
      this.#changed();
    } catch (error) {
      // The run has been restored since.
      if (error.reason === "INVALID_FIELD") return;
      this.#staleUndos.add(runId);
      throw error;
    }
  }

  async #readRun(runId) {
    const ended = () => this.runs.get(runId)?.endTime;
    if (ended()) return;
    const { run } = await call("GetRun", { sessionId: this.sessionId, runId }, this.signal);
    if (!ended()) this.runs.set(runId, run);
  }
}
