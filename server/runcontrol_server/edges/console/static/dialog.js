// Modal forms.

import { h } from "./dom.js";
import { problemLine, report } from "./notices.js";
import { oneAtATime } from "./waiting.js";

/**
 * Resolves once it is closed. If `submit` throws, it stays open with the error and all that was typed.
 * `subject` names what it acts on, and `then` gets what `submit` gave, unless the operator has left meanwhile.
 * A dialog belongs to its page and opens alone, unless it is `urgent`.
 */
export async function dialog({ title, subject, body, problem, action, submit, then, ...options }) {
  const { tone = "primary", dismiss = "Cancel", urgent = false } = options;
  if (!urgent && document.querySelector("dialog[open]")) return;
  const error = problemLine(problem);
  const confirm = action && h(`button.${tone}`, action);
  const close = () => element.close();
  const cancel = dismiss && h("button", { type: "button", onclick: close }, dismiss);
  const heading = h("header", h("h2", title), subject && h("p.subject", subject));
  const form = h("form", heading, h("div.content", body), error, h("footer", cancel, confirm));
  const element = h(urgent ? "dialog.urgent" : "dialog", { "aria-label": title }, form);
  const attempt = oneAtATime(async () => {
    form.ariaBusy = true;
    try {
      const result = await submit();
      if (element.open) then?.(result);
      close();
    } catch (failure) {
      report(failure, error);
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
  (form.querySelector("input:not([type=checkbox]), textarea, select") || confirm || cancel).focus();
  if (!urgent) addEventListener("hashchange", close);
  await new Promise((resolve) => (element.onclose = resolve));
  removeEventListener("hashchange", close);
  element.remove();
}
