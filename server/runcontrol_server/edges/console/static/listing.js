// What the lists of runs and of sessions share: filters, a table that updates in place, paging and polling.

import { arrange, field, fill, h, keyed, redraw, select } from "./dom.js";
import { badge, statusOf } from "./format.js";
import { go } from "./route.js";
import { call } from "./rpc.js";
import { repeat } from "./waiting.js";

const POLL_MILLISECONDS = 1000;
export const PAGE_SIZE = 50;

export function sessionBadge(session, active) {
  if (session.activeRunId) return badge(active ? statusOf(active) : "running");
  if (session.openInterrupts) return badge("input required");
  return badge(session.queueHeld ? "queue held" : "idle");
}

/** `columns` maps each heading to a function of the item. A heading that ends with "#" is for numbers. */
export function table(name, columns, keyOf, nothing) {
  const headings = Object.keys(columns);
  const cell = (tag, heading, ...rest) => h(heading.endsWith("#") ? `${tag}.number` : tag, ...rest);
  const [body, empty] = [h("tbody"), h("p.empty", { hidden: true }, nothing)];
  const head = h(
    "thead",
    h(
      "tr",
      headings.map((heading) => cell("th", heading, { "data-column": heading }, heading.replace("#", ""))),
    ),
  );
  const grid = h("table", { "aria-label": name }, head, body);
  const rows = keyed(() =>
    h(
      "tr",
      headings.map((heading) => cell("td", heading)),
    ),
  );
  body.onclick = ({ target }) => {
    if (!target.closest("a, button") && getSelection().isCollapsed) target.closest("tr").querySelector("a").click();
  };
  return {
    element: h("section.table", h("h2", name), h("div.frame", grid, empty)),
    draw(items) {
      const nodes = rows(items.map(keyOf));
      items.forEach((item, index) => {
        const focused = [...nodes[index].cells].find((shown) => shown.contains(document.activeElement));
        const version = JSON.stringify(item);
        headings.forEach((heading, column) =>
          redraw(nodes[index].cells[column], [version], () => columns[heading](item)),
        );
        focused?.querySelector("a, button")?.focus({ preventScroll: true });
      });
      arrange(body, nodes);
      [grid.hidden, empty.hidden] = [!items.length, items.length > 0];
    },
  };
}

/**
 * `load(filter, pageToken, signal)` fetches the lists, draws them and gives the next page's token.
 * `controls` are the filters beyond agent and user.
 */
export function listingPage({ name, title, parameters, signal, controls = [], content, load }) {
  const agent = select(
    "agent",
    [["", "All"], ...(parameters.agent ? [[parameters.agent, parameters.agent]] : [])],
    parameters.agent,
  );
  const user = h("input", { name: "user", value: parameters.user ?? "", placeholder: "Any" });
  const form = h("form.filters", { role: "search" }, field("Agent", agent), field("User", user), controls);
  const problem = h("p.problem", { role: "alert" });
  const newer = h("button", { hidden: true, onclick: () => restart(tokens.slice(0, -1)) }, "Newer");
  const older = h("button", { hidden: true, onclick: () => restart([...tokens, next]) }, "Older");
  const element = h(
    "div.page.listing",
    h("header", h("h1", title), form),
    problem,
    content,
    h("div.buttons", newer, older),
  );
  let tokens, next, polling, agents;

  function restart(pages) {
    tokens = pages;
    polling?.abort();
    polling = new AbortController();
    repeat(AbortSignal.any([signal, polling.signal]), POLL_MILLISECONDS, async (visible) => {
      try {
        if (!agents) {
          ({ agents = [] } = await call("ListAgents", {}, visible));
          agent.append(...agents.filter(({ name }) => name !== parameters.agent).map(({ name }) => new Option(name)));
        }
        next = await load(Object.fromEntries(new FormData(form)), tokens.at(-1), visible);
        [newer.hidden, older.hidden] = [!tokens.length, !next];
        fill(problem);
      } catch (error) {
        if (!visible.aborted && !error.transient) fill(problem, error.message);
      }
    });
  }

  form.onsubmit = (event) => event.preventDefault();
  form.oninput = () => {
    go(name, Object.fromEntries(new FormData(form)), { quietly: true });
    restart([]);
  };
  restart([]);

  function move(step) {
    const links = [...element.querySelectorAll("tbody a")];
    const index = links.findIndex((anchor) => anchor.closest("tr").contains(document.activeElement));
    links[Math.max(0, index + step)]?.focus();
  }

  return { element, title, keys: { j: () => move(1), k: () => move(-1), "/": () => user.focus() } };
}
