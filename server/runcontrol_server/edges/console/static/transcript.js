// One run's messages: read once from the ledger, then kept up to date from its events.

import { isSequel } from "./format.js";
import { firstOf, pages } from "./rpc.js";

export async function acceptedOf({ sessionId, runId }, signal) {
  return (await firstOf("Watch", { sessionId, runId }, signal)).events[0].runAccepted;
}

export class Transcript {
  /** Each is a message, `{role, pieces}`, or a tool call, `{call, result}`. */
  items = [];
  /** For a resume, what it was told. */
  answers = [];
  /** The latest Custom event. */
  progress;
  loaded = false;
  #messages = new Map();
  #calls = new Map();
  #sequence = 0;
  #early = [];

  async load(run, signal) {
    const { sessionId, runId } = run;
    if (isSequel(run) && !run.proceeds) this.answers = (await acceptedOf(run, signal)).resume;
    for await (const page of pages("ListMessages", { sessionId, runId, pageSize: 1000 }, signal)) {
      this.#sequence = Number(page.lastSequence);
      for (const message of page.messages ?? []) this.#add(message);
    }
    this.loaded = true;
    for (const event of this.#early.splice(0)) this.apply(event);
  }

  apply(event) {
    if (!this.loaded) return void this.#early.push(event);
    const { textDelta, messageEnded, toolCall, toolResult, custom } = event;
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
    } else if (toolCall) {
      this.#tool(toolCall.toolCallId).call = toolCall;
    } else if (toolResult) {
      this.#tool(toolResult.toolCallId).result = toolResult;
    }
  }

  #add({ messageId, role, author, text, files, dataJson, incomplete, restarted, toolCalls = [], toolResult }) {
    if (text || role === "ROLE_USER") {
      Object.assign(this.#open(messageId, role.replace("ROLE_", "").toLowerCase(), author), {
        pieces: [text ?? ""],
        files,
        dataJson,
        incomplete,
        restarted,
      });
    }
    for (const call of toolCalls) this.#tool(call.toolCallId).call = call;
    if (toolResult) this.#tool(toolResult.toolCallId).result = toolResult;
  }

  #open(id, role, author) {
    const message = { role, author, pieces: [] };
    this.items.push(message);
    // The user chooses the id of their message, so it may be the same as one of the agent's.
    if (role !== "user") this.#messages.set(id, message);
    return message;
  }

  /** A model may use the id of a call that has ended for a new one. */
  #tool(id) {
    if (!this.#calls.has(id) || this.#calls.get(id).result) {
      this.#calls.set(id, { id });
      this.items.push(this.#calls.get(id));
    }
    return this.#calls.get(id);
  }
}
