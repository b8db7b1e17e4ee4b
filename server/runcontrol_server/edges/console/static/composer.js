// The message box, with the buttons that stop a run or go on with it.

import { proceed, start, stop } from "./actions.js";
import { attachments } from "./attachments.js";
import { fileMessage } from "./blobs.js";
import { h, redraw } from "./dom.js";
import { checked } from "./json.js";
import { dismissErrors } from "./notices.js";
import { newId } from "./rpc.js";
import { oneAtATime } from "./waiting.js";

const control = (selector, name, onclick) => h(selector, { type: "button", hidden: true, onclick }, name);

export function composer(model, sent) {
  const { sessionId } = model;
  const draft = `runcontrol.draft.${sessionId}`;
  const input = h("textarea", { rows: 1, "aria-label": "Message", value: sessionStorage.getItem(draft) ?? "" });
  const attached = attachments(edited);
  const asJson = h("input", { type: "checkbox" });
  const send = h("button.primary");
  const stopping = (name, how) => control("button.stop", name, () => model.stoppable && stop(model.stoppable, how));
  const stops = [stopping("Stop"), stopping("Stop and undo", { rewind: true })];
  const pause = control("button", "Pause", () => model.pausable && stop(model.pausable, { afterStep: true }));
  const goOn = control("button", "", () => model.unfinished && proceed(model.unfinished).then(sent));
  const steer = control("button", "Steer", () => submit(true));
  steer.title = "Send the message once the step under way has finished";
  const controls = [pause, ...stops, goOn, steer];
  const attach = h("button.quiet", { type: "button", onclick: attached.pick }, "Attach");
  const json = h("label.check", { title: "Send a JSON value rather than a message" }, asJson, "JSON");
  const element = h("form.composer.writes", input, attached.element, h("div.buttons", attach, json, controls, send));
  // Sending the same draft again after a failure joins its run, if the first attempt did arrive.
  let runId = newId();

  function edited() {
    runId = newId();
    sessionStorage.setItem(draft, input.value.slice(0, 100_000));
  }

  const submit = oneAtATime(async (steers = false) => {
    const typed = input.value;
    if (!typed.trim() && attached.isEmpty()) return;
    dismissErrors();
    const request = { sessionId, runId, onBusy: steers ? "ON_BUSY_STEER" : "ON_BUSY_ENQUEUE" };
    const content = asJson.checked ? { dataJson: checked("The input", typed) } : { text: typed };
    await attached.sendWith(async (picked, progressed) => {
      const files = await Promise.all(picked.map((file) => fileMessage(file.name, file.type, file)));
      await start({ ...request, input: { ...content, files } }, files.length ? progressed : undefined);
    });
    // The operator may already be typing the next one.
    if (input.value.startsWith(typed)) input.value = input.value.slice(typed.length);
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
    if (!event.repeat) submit(!steer.hidden && (event.ctrlKey || event.metaKey));
  };

  return {
    element,
    focus: () => input.focus(),
    draw() {
      const busy = Boolean(model.stoppable);
      const { active, pausable, unfinished } = model;
      const { agent, live } = model.session;
      const focused = controls.find((button) => button === document.activeElement);
      for (const button of stops) button.hidden = !busy;
      [pause.hidden, goOn.hidden, steer.hidden] = [!pausable, !unfinished, !active || live];
      send.disabled = Boolean(live);
      if (focused?.hidden) input.focus();
      redraw(goOn, [unfinished], () => (unfinished?.failure ? "Retry" : "Proceed"));
      redraw(send, [busy], () => (busy ? "Queue" : "Send"));
      input.placeholder = live ? "Messages can be sent once the live call has ended" : `Message ${agent}`;
    },
  };
}
