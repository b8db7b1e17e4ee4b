// The message box, with the buttons that stop a run or go on with it.

import { proceed, start, stop } from "./actions.js";
import { fileMessage } from "./blobs.js";
import { oneAtATime } from "./dialog.js";
import { fill, h, redraw } from "./dom.js";
import { checked } from "./json.js";
import { newId } from "./rpc.js";

/** These buttons take each other's places, so the second click of a double click could land on another. */
const control = (selector, name, act) =>
  h(selector, { type: "button", hidden: true, onclick: ({ detail }) => detail > 1 || act() }, name);

export function composer(model, sent) {
  const { sessionId } = model;
  const draft = `runcontrol.draft.${sessionId}`;
  const input = h("textarea", { rows: 1, "aria-label": "Message", value: sessionStorage.getItem(draft) ?? "" });
  const picker = h("input", { type: "file", multiple: true, hidden: true });
  const attached = h("span.attached");
  const asJson = h("input", { type: "checkbox" });
  const send = h("button.primary");
  const stopping = (name, how) => control("button.stop", name, () => model.stoppable && stop(model.stoppable, how));
  const stops = [stopping("Stop"), stopping("Stop and undo", { rewind: true })];
  const pause = control("button", "Pause", () => model.pausable && stop(model.pausable, { afterStep: true }));
  const goOn = control("button", "", () => model.unfinished && proceed(model.unfinished).then(sent));
  const steer = control("button", "Steer", () => submit(true));
  steer.title = "Send the message once the step under way has finished";
  const controls = [pause, ...stops, goOn, steer];
  const attach = h("button.quiet", { type: "button", onclick: () => picker.click() }, "Attach");
  const json = h("label.check", { title: "Send a JSON value rather than a message" }, asJson, "JSON");
  const element = h("form.composer", input, h("div.buttons", attach, picker, json, attached, controls, send));
  // Sending the same draft again after a failure joins its run, if the first attempt did arrive.
  let runId = newId();

  function edited() {
    runId = newId();
    const names = [...picker.files].map((file) => h("span.label", file.name));
    const remove = h("button.quiet", { type: "button", onclick: () => edited((picker.value = "")) }, "Remove files");
    fill(attached, names, names.length > 0 && remove);
    sessionStorage.setItem(draft, input.value.slice(0, 100_000));
  }

  const submit = oneAtATime(async (steers = false) => {
    const typed = input.value;
    if (!typed.trim() && !picker.files.length) return;
    const request = { sessionId, runId, onBusy: steers ? "ON_BUSY_STEER" : "ON_BUSY_ENQUEUE" };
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
    submit(!steer.hidden && (event.ctrlKey || event.metaKey));
  };

  return {
    element,
    focus: () => input.focus(),
    draw() {
      const busy = Boolean(model.stoppable);
      const { active, pausable, unfinished } = model;
      const focused = controls.find((button) => button === document.activeElement);
      for (const button of stops) button.hidden = !busy;
      [pause.hidden, goOn.hidden, steer.hidden] = [!pausable, !unfinished, !active];
      if (focused?.hidden) input.focus();
      redraw(goOn, [unfinished], () => (unfinished?.failure ? "Retry" : "Proceed"));
      redraw(send, [busy], () => (busy ? "Queue" : "Send"));
      input.placeholder = `Message ${model.session.agent}`;
    },
  };
}
