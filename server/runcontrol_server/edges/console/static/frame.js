// The bar above every page: who is signed in, what waits for input, and whether the server answers.

import { caller, recognise, signOut, token } from "./caller.js";
import { h, redraw } from "./dom.js";
import { dismissUnreachable, report } from "./notices.js";
import { call, reachability } from "./rpc.js";
import { repeat } from "./waiting.js";

const POLL_MILLISECONDS = 2000;
const PATIENCE_MILLISECONDS = 5000;
const part = (id) => document.getElementById(id);

function drawCaller() {
  const { name, tenant, userId, readOnly } = caller();
  document.body.classList.toggle("read-only", Boolean(readOnly));
  part("sign-out").hidden = !token();
  redraw(part("caller"), [name, tenant, userId, readOnly], () => [
    name && h("bdi", { title: name }, name),
    [tenant && `tenant ${tenant}`, userId && `user ${userId}`, readOnly && "read-only"]
      .filter(Boolean)
      .map((text) => h("span.label", { title: text }, text)),
  ]);
}

function drawReachability({ detail: reached }) {
  document.body.classList.toggle("offline", !reached);
  redraw(part("offline"), [reached], () => !reached && "Reconnecting…");
  if (reached) dismissUnreachable();
}

/** Resolves once the caller is known. It goes on asking, which also shows up a server that has frozen. */
export function watchServer() {
  const { promise, resolve } = Promise.withResolvers();
  let reported;
  part("sign-out").onclick = signOut;
  reachability.addEventListener("change", drawReachability);
  repeat(new AbortController().signal, POLL_MILLISECONDS, async (visible) => {
    try {
      await recognise(await call("GetCaller", {}, visible, PATIENCE_MILLISECONDS), token());
      drawCaller();
      resolve();
      const { totalCount = 0 } = await call("ListInbox", { pageSize: 1 }, visible, PATIENCE_MILLISECONDS);
      redraw(part("waiting"), [totalCount], () => totalCount > 0 && totalCount.toLocaleString("en"));
    } catch (error) {
      if (!error.transient && error.message !== reported) report(error);
      reported = error.message;
    }
  });
  return promise;
}
