// What the lists share: filters, paging, polling, and the reader's place.

import { caller } from "./caller.js";
import { field, fill, h, select } from "./dom.js";
import { problemLine, report } from "./notices.js";
import { go } from "./route.js";
import { poll } from "./rpc.js";
import { repeat } from "./waiting.js";

const POLL_MILLISECONDS = 1000;
export const PAGE_SIZE = 50;

export const textFilter = (label, name, parameters, placeholder) =>
  field(label, h("input", { name, placeholder, value: parameters[name] ?? "", autocomplete: "off" }));

/**
 * `load(filter, pageToken, signal)` fetches the lists, draws them into `content` and gives the next page's token.
 * `before` and `after` are the controls on either side of the filters for agent and user.
 */
export function listingPage({ name, title, parameters, signal, before, after, content, load }) {
  const agent = select(
    "agent",
    [["", "All"], ...(parameters.agent ? [[parameters.agent, parameters.agent]] : [])],
    parameters.agent,
  );
  const user = !caller().userId && textFilter("User", "user", parameters, "Any");
  const form = h("form.filters", { role: "search" }, before, field("Agent", agent), user, after);
  const problem = problemLine();
  const previous = h("button", { onclick: () => turnTo(tokens.slice(0, -1)) }, "Previous");
  const following = h("button", { onclick: () => turnTo([...tokens, next]) }, "Next");
  const number = h("span.dim");
  const results = h("div.results", { hidden: true }, content, h("div.buttons", previous, number, following));
  const element = h("div.page.listing", h("header", h("h1", title), form), problem, results);
  // The browser keeps these with its entry in the history, so Back and a reload come to the same place.
  let { tokens = [], scrollTop = 0 } = history.state ?? {};
  let next, polling, agents;

  const filter = () => Object.fromEntries([...new FormData(form)].map(([key, value]) => [key, value.trim()]));
  const keepPlace = () => signal.aborted || history.replaceState({ tokens, scrollTop: element.scrollTop }, "");

  async function refresh(visible) {
    if (!agents) {
      ({ agents = [] } = await poll("ListAgents", {}, visible));
      agent.append(...agents.filter(({ name }) => name !== parameters.agent).map(({ name }) => new Option(name)));
    }
    next = await load(filter(), tokens.at(-1), visible);
    [previous.hidden, following.hidden, results.hidden] = [!tokens.length, !next, false];
    fill(number, (next || tokens.length > 0) && `Page ${tokens.length + 1}`);
    fill(problem);
    if (results.inert) [results.inert, element.scrollTop] = [false, scrollTop];
  }

  function restart() {
    polling?.abort();
    polling = new AbortController();
    // What is shown belongs to another filter or page until the first answer comes.
    results.inert = true;
    repeat(AbortSignal.any([signal, polling.signal]), POLL_MILLISECONDS, (visible) =>
      refresh(visible).catch((error) => {
        if (visible.aborted || (error.transient && !results.inert)) return;
        results.hidden = true;
        report(error, problem);
      }),
    );
  }

  function turnTo(pages) {
    [tokens, scrollTop] = [pages, 0];
    keepPlace();
    restart();
  }

  form.onsubmit = (event) => event.preventDefault();
  form.oninput = () => {
    go(name, filter(), { quietly: true });
    turnTo([]);
  };
  element.onscrollend = element.onclick = keepPlace;
  restart();

  function move(step) {
    const links = [...element.querySelectorAll("tbody a")];
    const index = links.findIndex((anchor) => anchor.closest("tr").contains(document.activeElement));
    links[Math.max(0, index + step)]?.focus();
  }

  const keys = { j: () => move(1), k: () => move(-1), "/": () => form.querySelector("input")?.focus() };
  return { element, title, keys, filter };
}
