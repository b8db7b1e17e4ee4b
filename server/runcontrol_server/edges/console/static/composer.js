// The message box, with the buttons that stop a run.

import { start, stop } from "./actions.js";
import { fileMessage } from "./blobs.js";
import { oneAtATime } from "./dialog.js";
import { fill, h, redraw } from "./dom.js";
import { checked } from "./json.js";
import { newId } from "./rpc.js";

export function composer(model, sent) {
  const { sessionId } = model;
  const draft = `runcontrol.draft.${sessionId}`;
  const input = h("textarea", { rows: 1, "aria-label": "Message", value: sessionStorage.getItem(draft) ?? "" });
  const picker = h("input", { type: "file", multiple: true, hidden: true });
  const attached = h("span.attached");
  const asJson = h("input", { type: "checkbox" });
  const send = h("button.primary");
  const stopping = (name, rewind) =>
    h("button.stop", { type: "button", onclick: () => model.stoppable && stop(model.stoppable, rewind) }, name);
  const stops = [stopping("Stop", false), stopping("Stop and undo", true)];
  const attach = h("button.quiet", { type: "button", onclick: () => picker.click() }, "Attach");
  const json = h("label.check", { title: "Send a JSON value rather than a message" }, asJson, "JSON");
  const element = h("form.composer", input, h("div.buttons", attach, picker, json, attached, stops, send));
  // Sending the same draft again after a failure joins its run, if the first attempt did arrive.
  let runId = newId();

  function edited() {
    runId = newId();
    const names = [...picker.files].map((file) => h("span.label", file.name));
    const remove = h("button.quiet", { type: "button", onclick: () => edited((picker.value = "")) }, "Remove files");
    fill(attached, names, names.length > 0 && remove);
    sessionStorage.setItem(draft, input.value.slice(0, 100_000));
  }

  const submit = oneAtATime(async () => {
    const typed = input.value;
    if (!typed.trim() && !picker.files.length) return;
    const request = { sessionId, runId, onBusy: "ON_BUSY_ENQUEUE" };
    const content = asJson.checked ? { dataJson: checked("The input", typed) } : { text: typed };
    const files = await Promise.all([...picker.files].map((file) => fileMessage(file.name, file.type, file)));
    await start({ ...request, input: { ...content, files } });
    // The operator may already be typing the next one.
    if (input.value.startsWith(typed)) input.value = input.value.slice(typed.length);
    picker.value = "";
    edited();
    sent();
  });

  element.oninput = edited;
  element.onsubmit = (event) => {
    event.preventDefault();
    submit();
  };
  input.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    submit();
  };

  return {
    element,
    focus: () => input.focus(),
    draw() {
      const busy = Boolean(model.stoppable);
      if (!busy && stops.includes(document.activeElement)) input.focus();
      for (const button of stops) button.hidden = !busy;
      redraw(send, [busy], () => (busy ? "Queue" : "Send"));
      input.placeholder = `Message ${model.session.agent}`;
    },
  };
}
