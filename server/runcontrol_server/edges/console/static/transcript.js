// One run's messages: read once from the ledger, then kept up to date from its events.

import { answeredCall } from "./answers.js";
import { isSequel } from "./format.js";
import { firstOf, pages } from "./rpc.js";

export async function acceptedOf({ sessionId, runId }, signal) {
  return (await firstOf("Watch", { sessionId, runId }, signal)).events[0].runAccepted;
}

export class Transcript {
  /** Each is a message `{role, pieces}`, a tool call `{id, call, result}`, or an answer `{interrupt, entry}`. */
  items = [];
  /** The latest Custom event. */
  progress;
  /** In a live call, the user's message once it has grown. */
  heard;
  loaded = false;
  #messages = new Map();
  /** For each id, the calls that have no result yet. A model may use one id for several. */
  #openCalls = new Map();
  #sequence = 0;
  #early = [];

  /** `interrupts` are those of the run before it. */
  async load(run, interrupts, signal) {
    const { sessionId, runId } = run;
    if (isSequel(run) && !run.proceeds) this.#addAnswers(interrupts, (await acceptedOf(run, signal)).resume);
    for await (const page of pages("ListMessages", { sessionId, runId, pageSize: 1000 }, signal)) {
      this.#sequence = Number(page.lastSequence);
      for (const message of page.messages ?? []) this.#add(message);
    }
    this.loaded = true;
    for (const event of this.#early.splice(0)) this.apply(event);
  }

  apply(event) {
    if (!this.loaded) return void this.#early.push(event);
    const { textDelta, messageEnded, toolCall, toolResult, custom, heard } = event;
    // Those of ADK's REST API only repeat the run's other events.
    if (custom && !custom.name.startsWith("adk:rest:")) this.progress = custom;
    if (Number(event.sequence) <= this.#sequence) return;
    if (textDelta) {
      const { messageId, author, reasoning, text = "" } = textDelta;
      const message =
        this.#messages.get(messageId) ?? this.#open(messageId, reasoning ? "reasoning" : "assistant", author);
      message.pieces.push(text);
    } else if (messageEnded?.withdrawn) {
      const withdrawn = this.#messages.get(messageEnded.messageId);
      this.items = this.items.filter((item) => item !== withdrawn);
    } else if (messageEnded) {
      const { messageId, text, incomplete, restarted } = messageEnded;
      const message = this.#messages.get(messageId) ?? this.#open(messageId, "assistant");
      Object.assign(message, { incomplete, restarted });
      if (text !== undefined) message.pieces = [text];
    } else if (heard) {
      this.#hear(heard.text ?? "");
    } else if (toolCall) {
      this.#tool(toolCall.toolCallId).call = toolCall;
    } else if (toolResult) {
      this.#addResult(toolResult);
    }
  }

  /** The transcript of what the user said can arrive after the answer has begun. */
  #hear(text) {
    if (this.items[0]?.role !== "user") this.items.unshift({ role: "user", pieces: [] });
    this.items[0].pieces.push(text);
    this.heard = this.items[0].pieces.join("");
  }

  /** A resume's messages hold results but not their calls, so each call is put here, where its result will join it. */
  #addAnswers(interrupts, entries) {
    interrupts.forEach((interrupt, index) => {
      const entry = entries[index];
      this.items.push({ interrupt, entry });
      if (interrupt.toolCall) this.#openCall(interrupt.toolCall.toolCallId).call = answeredCall(interrupt, entry);
    });
  }

  #add({ messageId, role, author, text, files, dataJson, incomplete, restarted, toolCalls = [], toolResult }) {
    if (text || files || dataJson) {
      Object.assign(this.#open(messageId, role.replace("ROLE_", "").toLowerCase(), author), {
        pieces: [text ?? ""],
        files,
        dataJson,
        incomplete,
        restarted,
      });
    }
    for (const call of toolCalls) this.#tool(call.toolCallId).call = call;
    if (toolResult) this.#addResult(toolResult);
  }

  #open(id, role, author) {
    const message = { role, author, pieces: [] };
    this.items.push(message);
    // The user chooses the id of their message, so it may be the same as one of the agent's.
    if (role !== "user") this.#messages.set(id, message);
    return message;
  }

  #openCall(id) {
    const item = { id };
    this.items.push(item);
    this.#openCalls.set(id, [...(this.#openCalls.get(id) ?? []), item]);
    return item;
  }

  #tool(id) {
    return this.#openCalls.get(id)?.[0] ?? this.#openCall(id);
  }

  #addResult(result) {
    this.#tool(result.toolCallId).result = result;
    this.#openCalls.get(result.toolCallId).shift();
  }
}
