// Interrupts and their answers, in words.

import { h } from "./dom.js";
import { inOrder, member } from "./json.js";

export const isApproval = ({ reason, toolCall }) => reason === "tool_call" && Boolean(toolCall);
export const askedBy = (interrupt) =>
  isApproval(interrupt) ? interrupt.toolCall.name : (interrupt.message ?? interrupt.reason);

/** "approved", "denied", "declined" or "answered". Of a secret approval, only a denial is stored. */
export function verdict(interrupt, { status, payloadJson = "{}" }) {
  if (status === "RESUME_STATUS_CANCELLED") return "declined";
  if (!isApproval(interrupt)) return "answered";
  return member(payloadJson, "approved") === "false" ? "denied" : "approved";
}

/** The call that an interrupt held up, with the arguments that it was approved with. */
export function answeredCall(interrupt, { payloadJson = "{}" }) {
  const edited = isApproval(interrupt) && member(payloadJson, "editedArgs");
  return edited ? { ...interrupt.toolCall, argsJson: edited } : interrupt.toolCall;
}

export function answerLine(interrupt, entry, by) {
  const said = verdict(interrupt, entry);
  const { payloadJson = "{}" } = entry;
  const detail = {
    answered: entry.payloadJson ?? "not stored",
    denied: member(payloadJson, "reason"),
    approved: member(payloadJson, "editedArgs") && "with edited arguments",
  }[said];
  return [
    h("bdi.asked", askedBy(interrupt)),
    ` ${said}`,
    by && ` by ${by}`,
    detail && [": ", h("code", inOrder(detail))],
  ];
}
