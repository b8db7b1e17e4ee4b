// The form that answers a session's open interrupts.

import { start } from "./actions.js";
import { oneAtATime } from "./dialog.js";
import { field, fill, h } from "./dom.js";
import { moment } from "./format.js";
import { checked, indented, jsonBlock } from "./json.js";
import { acceptedOf } from "./transcript.js";

const resolved = (payloadJson) => ({ status: "RESUME_STATUS_RESOLVED", payloadJson });
const cancelled = () => ({ status: "RESUME_STATUS_CANCELLED" });

function approval({ toolCall, responseSchemaJson = "{}" }) {
  const original = indented(toolCall.argsJson ?? "{}");
  const readOnly = !JSON.parse(responseSchemaJson).properties?.editedArgs;
  const rows = Math.min(8, original.split("\n").length);
  const input = h("textarea.code", { value: original, rows, readOnly, spellcheck: false });
  const edits = () => (input.value === original ? "" : `,"editedArgs":${checked("Arguments", input.value)}`);
  const reason = h("input", { placeholder: "Optional. The model is told" });
  return {
    control: [field(`Arguments of ${toolCall.name}`, input), field("Reason, if you deny it", reason)],
    choices: {
      Approve: () => resolved(`{"approved":true${edits()}}`),
      Deny: () => resolved(JSON.stringify({ approved: false, reason: reason.value.trim() || undefined })),
    },
  };
}

function question({ toolCall, responseSchemaJson, secret }) {
  const { type } = JSON.parse(responseSchemaJson ?? "{}");
  const asked = toolCall && [h("code.name", toolCall.name), jsonBlock(toolCall.argsJson ?? "{}")];
  if (type === "boolean") {
    return { control: asked, choices: { Yes: () => resolved("true"), No: () => resolved("false") } };
  }
  const input = secret ? h("input", { type: "password", autocomplete: "off" }) : h("textarea.code", { rows: 2 });
  const payload = () => (type === "string" ? JSON.stringify(input.value) : checked("The answer", input.value));
  const schema = responseSchemaJson && h("details", h("summary", "Schema"), jsonBlock(responseSchemaJson));
  return {
    control: [asked, field(type === "string" ? "Answer" : "Answer, as JSON", input), schema],
    choices: { Answer: () => resolved(payload()), Decline: cancelled },
  };
}

/** A resume must answer them all, so it is sent with the last choice. */
export function interruptsForm(model, sent) {
  const { sessionId, headRunId, openInterrupts } = model.session;
  const problem = h("p.problem", { role: "alert" });
  const chosen = new Map();

  const send = oneAtATime(async () => {
    try {
      const resume = openInterrupts.map(({ id }) => ({ interruptId: id, ...chosen.get(id)() }));
      const head = model.runs.get(headRunId);
      const { tools } = await acceptedOf(head);
      await start({ sessionId, labels: head.labels, input: { resume, tools } });
      sent();
    } catch (error) {
      fill(problem, error.message);
    }
  });

  function card(interrupt) {
    const { id, reason, message, expireTime, metadataJson, toolCall } = interrupt;
    const { control, choices } = reason === "tool_call" && toolCall ? approval(interrupt) : question(interrupt);
    const buttons = Object.entries(choices).map(([name, entry], index) => {
      function onclick() {
        chosen.set(id, entry);
        for (const other of buttons) other.ariaPressed = other === buttons[index];
        if (chosen.size === openInterrupts.length) send();
      }
      return h(index || openInterrupts.length > 1 ? "button" : "button.primary", { onclick }, name);
    });
    return h(
      "div.interrupt",
      { role: "group", "aria-label": message ?? reason },
      h("p.ask", message ?? reason),
      control,
      metadataJson && h("details", h("summary", "Metadata"), jsonBlock(metadataJson)),
      h("div.buttons", buttons, expireTime && h("span.dim", "Expires ", moment(expireTime))),
    );
  }

  const hint =
    openInterrupts.length > 1 && h("p.dim", `The run resumes once all ${openInterrupts.length} have an answer.`);
  return [hint, openInterrupts.map(card), problem];
}
