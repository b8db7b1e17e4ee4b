// Modal forms, and notices.

import { fill, h } from "./dom.js";

const NOTICE_MILLISECONDS = 6000;

/** Resolves once it is closed. If `submit` throws, it stays open with the error and all that was typed. */
export function dialog({ title, body, problem, action, tone = "primary", dismiss = "Cancel", submit }) {
  const error = h("p.problem", { role: "alert" }, problem);
  const confirm = action && h(`button.${tone}`, action);
  const cancel = dismiss && h("button", { type: "button", onclick: () => element.close() }, dismiss);
  const form = h("form", h("h2", title), h("div.content", body), error, h("footer", cancel, confirm));
  const element = h("dialog", { "aria-label": title }, form);
  const attempt = oneAtATime(async () => {
    form.ariaBusy = true;
    try {
      await submit();
      element.close();
    } catch (failure) {
      fill(error, failure.message);
    }
    form.ariaBusy = false;
  });
  form.onsubmit = (event) => {
    event.preventDefault();
    attempt();
  };
  form.onkeydown = (event) => {
    if (confirm && event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
  };
  document.body.append(element);
  element.showModal();
  // A space that was meant for a text field must not tick a box.
  (form.querySelector("input:not([type=checkbox]), textarea, select") ?? confirm ?? cancel).focus();
  return new Promise((resolve) => (element.onclose = () => resolve(element.remove())));
}

/** Ignores a second click or key press while the first is at work. Disabling a control would drop its focus. */
export function oneAtATime(work) {
  let busy = false;
  return async (...given) => {
    if (busy) return;
    busy = true;
    try {
      await work(...given);
    } finally {
      busy = false;
    }
  };
}

/** It takes the place of the last one. An error, or one with details, stays until it is dismissed. */
export function notify(text, { error = false, details } = {}) {
  const close = h("button.quiet", { onclick: () => notice.remove() }, "Dismiss");
  const notice = h(error ? "div.notice.error" : "div.notice", h("div", h("p", text), details), close);
  fill(document.getElementById("notices"), notice);
  if (!error && !details) setTimeout(() => notice.remove(), NOTICE_MILLISECONDS);
}
