// The page of sessions that wait for input. An answer is given in the session, where its context can be read.

import { isApproval } from "./answers.js";
import { h, redraw } from "./dom.js";
import { count, elapsed, moment, sessionLink } from "./format.js";
import { callLine } from "./items.js";
import { listingPage, PAGE_SIZE } from "./listing.js";
import { poll } from "./rpc.js";
import { table } from "./table.js";

const SHOWN = 3;
const QUESTION_LENGTH = 200;

function asks({ openInterrupts }) {
  const line = (interrupt) =>
    isApproval(interrupt)
      ? callLine(interrupt.toolCall)
      : (interrupt.message ?? interrupt.reason).slice(0, QUESTION_LENGTH);
  const more = openInterrupts.length - SHOWN;
  return [
    openInterrupts.slice(0, SHOWN).map((interrupt) => h("p.asks", line(interrupt))),
    more > 0 && h("p.dim", `and ${more} more`),
  ];
}

function expiry({ openInterrupts }) {
  const [first] = openInterrupts.flatMap(({ expireTime }) => expireTime ?? []).sort();
  return first && moment(first);
}

const COLUMNS = {
  Session: (session) => sessionLink(session),
  Asks: asks,
  Agent: (session) => session.agent,
  User: (session) => session.userId,
  "Expires#": expiry,
  "Waiting#": (session) => elapsed({ startTime: session.waitTime }),
};

export function inboxPage(parameters, signal) {
  const list = table("Longest wait first", COLUMNS, (session) => session.sessionId, "Nothing waits for input.");
  const total = h("p", { role: "status" });

  async function load({ agent, user }, pageToken, signal) {
    const page = await poll("ListInbox", { agent, userId: user, pageSize: PAGE_SIZE, pageToken }, signal);
    list.draw(page.sessions ?? []);
    redraw(total, [page.totalCount], () => page.totalCount && `${count(page.totalCount, "session")} waiting for input`);
    return page.nextPageToken;
  }

  return listingPage({ name: "inbox", title: "Inbox", parameters, signal, content: [total, list.element], load });
}
