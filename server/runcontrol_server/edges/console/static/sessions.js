// The page of sessions: the most recently changed, or those that a search finds.

import { h } from "./dom.js";
import { moment, sessionBadges, sessionLink } from "./format.js";
import { listingPage, PAGE_SIZE, textFilter } from "./listing.js";
import { poll } from "./rpc.js";
import { table } from "./table.js";

const WORD = /([\p{L}\p{M}\p{N}]+)/u;
const plain = (word) => word.normalize("NFD").replace(/\p{M}/gu, "").toLowerCase();

/** The text, with the words that begin as one of the query's do marked. */
function marked(text, query) {
  const wanted = (query.match(new RegExp(WORD, "gu")) ?? []).map(plain);
  return text.split(WORD).map((part) => (wanted.some((word) => plain(part).startsWith(word)) ? h("mark", part) : part));
}

const COLUMNS = {
  Status: ({ session }) => sessionBadges(session),
  Session: ({ session, runId, excerpt, query }) => [
    sessionLink(session, runId),
    excerpt && h("p.excerpt", marked(excerpt, query)),
  ],
  Agent: ({ session }) => session.agent,
  User: ({ session }) => session.userId,
  "Queued#": ({ session }) => session.queuedRunIds?.length,
  "Events#": ({ session }) => Number(session.lastSequence ?? 0).toLocaleString("en"),
  "Changed#": ({ session }) => moment(session.updateTime),
};

export function sessionsPage(parameters, signal) {
  const keyOf = ({ session, query }) => JSON.stringify([session.sessionId, query]);
  const recent = table("Most recently changed", COLUMNS, keyOf, "No session matches.");
  const found = table("Found", COLUMNS, keyOf, "No session has this id or these words.");
  const incomplete = h("p.dim", "Some sessions have yet to be indexed, so there may be more.");

  async function load({ query, agent, user }, pageToken, signal) {
    const request = { agent, userId: user, pageSize: PAGE_SIZE, pageToken };
    const page = await (query
      ? poll("SearchSessions", { ...request, query }, signal)
      : poll("ListSessions", request, signal));
    recent.draw((page.sessions ?? []).map((session) => ({ session })));
    found.draw((page.matches ?? []).map((match) => ({ ...match, query })));
    [recent.element.hidden, found.element.hidden, incomplete.hidden] = [Boolean(query), !query, !page.incomplete];
    return page.nextPageToken;
  }

  const before = textFilter("Search", "query", parameters, "Words, or the start of an id");
  const content = [incomplete, recent.element, found.element];
  return listingPage({ name: "sessions", title: "Sessions", parameters, signal, before, content, load });
}
