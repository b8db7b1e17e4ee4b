// What the console has to tell. Notices take their own room above the page, so they cover nothing.

import { fill, h } from "./dom.js";

const NOTICE_MILLISECONDS = 6000;
const notices = document.getElementById("notices");

function dismiss(selector) {
  for (const notice of notices.querySelectorAll(selector)) notice.remove();
}

export const dismissAll = () => dismiss(".notice");
export const dismissErrors = () => dismiss(".error:not(.lasting)");

/** One with details stays until it is dismissed, and an error until the next notice. Others go by themselves. */
export function notify(text, { error = false, details } = {}) {
  dismiss(".notice:not(.lasting)");
  const close = h("button.quiet", { onclick: () => notice.remove() }, "Dismiss");
  const notice = h("div.notice", h("div", h("p", text), details), close);
  notice.classList.toggle("error", error);
  notice.classList.toggle("lasting", Boolean(details));
  notices.prepend(notice);
  if (!error && !details) setTimeout(() => notice.remove(), NOTICE_MILLISECONDS);
  return notice;
}

/** Shows an error in `place`, which is a form's own line for that, or as a notice if the form has gone. */
export function report(error, place) {
  // The operator has left the page that asked.
  if (error.name === "AbortError") return;
  const text = h("span", error.message);
  const shown = place?.isConnected ? fill(place, text).firstChild : notify(text, { error: true });
  shown.classList.toggle("unreachable", error.reason === "UNREACHABLE");
}

/** Once the server answers again, these are no longer true. */
export function dismissUnreachable() {
  for (const shown of document.querySelectorAll(".unreachable")) shown.remove();
}

export const problemLine = (text) => h("p.problem", { role: "alert" }, text);
