// One open interrupt, with the controls that answer it.

import { isApproval } from "./answers.js";
import { mayWrite } from "./caller.js";
import { rest } from "./clicks.js";
import { field, fill, h } from "./dom.js";
import { moment } from "./format.js";
import { checked, indented, jsonBlock } from "./json.js";

const LONGEST_TIMER = 2 ** 31 - 1;

const resolved = (payloadJson) => ({ status: "RESUME_STATUS_RESOLVED", payloadJson });
const cancelled = () => ({ status: "RESUME_STATUS_CANCELLED" });

function callBlock(toolCall) {
  if (!toolCall) return false;
  return h("div.field", h("span", `Arguments of ${toolCall.name}`), jsonBlock(toolCall.argsJson ?? "{}"));
}

function approval({ toolCall, responseSchemaJson = "{}" }) {
  const original = indented(toolCall.argsJson ?? "{}");
  const { editedArgs } = JSON.parse(responseSchemaJson).properties ?? {};
  // A call that cannot be edited has a schema that no arguments satisfy.
  const editable = editedArgs && JSON.stringify(editedArgs.not) !== "{}";
  const input = h("textarea.code", { value: original, rows: original.split("\n").length, spellcheck: false });
  const edits = () => (input.value === original ? "" : `,"editedArgs":${checked("Arguments", input.value)}`);
  const reason = h("input", { placeholder: "Optional. The model is told" });
  return {
    control: [
      editable ? field(`Arguments of ${toolCall.name}`, input) : callBlock(toolCall),
      field("Reason, if you deny it", reason),
    ],
    choices: {
      Approve: () => resolved(`{"approved":true${edits()}}`),
      Deny: () => resolved(JSON.stringify({ approved: false, reason: reason.value.trim() || undefined })),
    },
  };
}

function question({ toolCall, responseSchemaJson, secret }) {
  const { type } = JSON.parse(responseSchemaJson ?? "{}");
  if (type === "boolean") {
    return { control: callBlock(toolCall), choices: { Yes: () => resolved("true"), No: () => resolved("false") } };
  }
  const input = secret ? h("input", { type: "password", autocomplete: "off" }) : h("textarea.code", { rows: 2 });
  const payload = () => (type === "string" ? JSON.stringify(input.value) : checked("The answer", input.value));
  const schema = responseSchemaJson && h("details", h("summary", "Schema"), jsonBlock(responseSchemaJson));
  return {
    control: [callBlock(toolCall), field(type === "string" ? "Answer" : "Answer, as JSON", input), schema],
    choices: { Answer: () => resolved(payload()), Decline: cancelled },
  };
}

function offer(interrupt, expired) {
  const control = callBlock(interrupt.toolCall);
  if (!mayWrite()) return { control, choices: {} };
  if (expired) return { control, choices: { Close: cancelled } };
  return isApproval(interrupt) ? approval(interrupt) : question(interrupt);
}

/** Its `choice` is a function that gives its ResumeEntry, once one of its buttons has been pressed. */
export function card(interrupt, alone, chosen) {
  const { id, reason, message = reason, expireTime, metadataJson } = interrupt;
  const element = h("div.interrupt", { role: "group", "aria-label": message });
  const self = { id, element, choice: undefined, expire: () => draw(true) };

  function draw(expired) {
    const { control, choices } = offer(interrupt, expired);
    self.choice = undefined;
    const buttons = Object.entries(choices).map(([name, choice], index) => {
      function onclick() {
        self.choice = choice;
        for (const other of buttons) other.ariaPressed = other === buttons[index];
        chosen();
      }
      return h(alone && !index ? "button.primary" : "button", { onclick }, name);
    });
    // It may take the place of another just as a finger, which cannot be seen coming, lands on that one.
    buttons.forEach(rest);
    const deadline = expired
      ? h("span.problem", "It expired at ", moment(expireTime), ", and can only be closed.")
      : expireTime && h("span.dim", "Expires ", moment(expireTime));
    const metadata = metadataJson && h("details", h("summary", "Metadata"), jsonBlock(metadataJson));
    fill(element, h("p.ask", message), control, metadata, h("div.buttons", buttons, deadline));
  }

  const left = expireTime ? Date.parse(expireTime) - Date.now() : Infinity;
  draw(left <= 0);
  if (left > 0 && left < LONGEST_TIMER) setTimeout(self.expire, left);
  return self;
}
