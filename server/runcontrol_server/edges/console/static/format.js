// Runs, times and amounts, in words.

import { h } from "./dom.js";
import { link } from "./route.js";

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
const cents = new Intl.NumberFormat("en", { minimumFractionDigits: 2, maximumFractionDigits: 2 });
const today = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const otherDay = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short", hourCycle: "h23" });

/** "RUN_STATUS_INPUT_REQUIRED" is "input required". It is for enums with a prefix of two words. */
export const word = (value = "") => value.split("_").slice(2).join(" ").toLowerCase();
export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
/** Ids that are made from the time begin alike, so the end is kept too. */
export const shortId = (id) => (/^[0-9a-f-]{20,}$/.test(id) ? `${id.slice(0, 6)}…${id.slice(-4)}` : id);
export const tokens = ({ inputTokens = 0, outputTokens = 0 } = {}) => inputTokens + outputTokens;
export const amount = (number) => compact.format(number);
export const dollars = (usd) => (usd === undefined ? "" : `$${usd < 1 ? usd.toFixed(4) : cents.format(usd)}`);
/** It goes on with an earlier run's turn, by a resume or by proceeding, and so has no message of the user's. */
export const isSequel = (run) => run.turnRunId !== run.runId;

/** A run whose interrupts are closed no longer `waits`, and keeps its status all the same. */
export function statusOf({ status, stop }, waits = true) {
  if (status === "RUN_STATUS_INPUT_REQUIRED" && !waits) return "asked for input";
  return status === "RUN_STATUS_STOPPING" && stop?.afterStep ? "pausing" : word(status);
}

export function bytes(size = 0) {
  const power = Math.min(2, Math.floor(Math.log2(Math.max(1, size)) / 10));
  return `${(size / 1024 ** power).toFixed(power && 1)} ${["B", "KiB", "MiB"][power]}`;
}

function duration(milliseconds) {
  const seconds = Math.floor(milliseconds / 1000);
  const two = (number) => String(Math.floor(number)).padStart(2, "0");
  if (seconds < 60) return `${seconds}s`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)}m ${two(seconds % 60)}s`;
  return `${Math.floor(seconds / 3600)}h ${two((seconds % 3600) / 60)}m`;
}

const since = (time) => duration(Math.max(0, Date.now() - Date.parse(time)));

/** How long the run took, or a clock that goes on while it runs. */
export function elapsed({ startTime, endTime }) {
  if (!startTime) return "";
  if (!endTime) return h("span", { "data-since": startTime }, since(startTime));
  const milliseconds = Date.parse(endTime) - Date.parse(startTime);
  if (milliseconds < 1000) return `${milliseconds}ms`;
  return milliseconds < 10_000 ? `${(milliseconds / 1000).toFixed(1)}s` : duration(milliseconds);
}

setInterval(() => {
  // Nobody knows whether a run still goes on.
  if (document.body.classList.contains("offline")) return;
  for (const clock of document.querySelectorAll("[data-since]")) clock.textContent = since(clock.dataset.since);
}, 500);

export function moment(time) {
  const date = new Date(time);
  const format = date.toDateString() === new Date().toDateString() ? today : otherDay;
  return h("time", { dateTime: time, title: time }, format.format(date));
}

export const badge = (status, text = status) => h("span.badge", { "data-status": status }, text);

export function sessionBadges({ activeRunId, openInterrupts, queueHeld, live }, active) {
  const doing = activeRunId ? (active ? statusOf(active) : "running") : openInterrupts && "input required";
  const statuses = [live && "live call", doing, queueHeld && "queue held"].filter(Boolean);
  return statuses.length ? statuses.map((status) => badge(status)) : badge("idle");
}

/** An id in full. One such as APP/USER/ID breaks best after its slashes. */
export const wholeId = (id) =>
  h(
    "code.id",
    id.split(/(?<=\/)/).map((part) => [part, h("wbr")]),
  );

/** Names a session. Titles can be alike, so its id is always there too. */
export const subjectOf = ({ title, sessionId }) => [title && h("bdi", title), wholeId(sessionId)];

export function sessionLink(session, run) {
  return h("a.subject", { href: link("session", { id: session.sessionId, run }) }, subjectOf(session));
}

export function labels(run) {
  const entries = Object.entries(run.labels ?? {}).sort();
  return entries.map(([name, value]) => h("span.label", `${name}=${value}`));
}
