// Shows the page that the address names.

import { newSession } from "./actions.js";
import { mayWrite } from "./caller.js";
import { guardClicks } from "./clicks.js";
import { fill } from "./dom.js";
import { watchServer } from "./frame.js";
import { inboxPage } from "./inbox.js";
import { listenForKeys, showKeys } from "./keys.js";
import { dismissAll, report } from "./notices.js";
import { current, go } from "./route.js";
import { runsPage } from "./runs.js";
import { sessionPage } from "./session.js";
import { sessionsPage } from "./sessions.js";

const PAGES = new Map([
  ["runs", runsPage],
  ["sessions", sessionsPage],
  ["inbox", inboxPage],
  ["session", sessionPage],
]);
const THEME = "runcontrol.theme";
const root = document.documentElement;
let page, sessionId, leaving;

function route() {
  const { page: asked, parameters } = current();
  const name = PAGES.has(asked) ? asked : "runs";
  const id = name === "session" ? parameters.id : undefined;
  if (!id || id !== sessionId || page.failed()) {
    leaving?.abort();
    dismissAll();
    [sessionId, leaving] = [id, new AbortController()];
    page = PAGES.get(name)(parameters, leaving.signal);
    fill(document.querySelector("main"), page.element);
    document.title = `${page.title} · RunControl`;
    for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#/${name}` ? "page" : null;
  }
  page.show?.(parameters);
}

function switchTheme() {
  const dark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.setItem(THEME, (root.dataset.theme = dark ? "light" : "dark"));
}

function search() {
  addEventListener("hashchange", () => page.keys["/"](), { once: true });
  go("sessions");
}

root.dataset.theme = localStorage.getItem(THEME) ?? "";
guardClicks();
// An action that has no form of its own to show its error in ends up here.
addEventListener("unhandledrejection", (event) => report(event.reason));
document.getElementById("theme").onclick = switchTheme;
document.getElementById("keys").onclick = showKeys;
await watchServer();
Object.assign(document.getElementById("new-session"), { onclick: newSession, hidden: false });
listenForKeys(() => ({
  1: () => go("runs"),
  2: () => go("sessions"),
  3: () => go("inbox"),
  "/": search,
  n: mayWrite() && newSession,
  t: switchTheme,
  "?": showKeys,
  ...page.keys,
}));
addEventListener("hashchange", route);
route();
