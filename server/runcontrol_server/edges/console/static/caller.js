// Who is using the console, and their bearer token. Both are kept for this tab only.

import { dialog } from "./dialog.js";
import { field, h } from "./dom.js";

const TOKEN = "runcontrol.token";
const CALLER = "runcontrol.caller";
let asking, recognised;

export const token = () => sessionStorage.getItem(TOKEN) ?? "";
/** Whom the server takes the operator for. No page is drawn before that is known. */
export const caller = () => recognised;
export const mayWrite = () => !caller().readOnly;

/** Forgets the drafts and all that is on screen. It never resolves, so that no waiting call is sent again. */
function startAfresh(bearer) {
  document.body.hidden = true;
  sessionStorage.clear();
  sessionStorage.setItem(TOKEN, bearer);
  location.reload();
  return new Promise(() => {});
}

export const signOut = () => startAfresh("");

/** Takes note of whom the server takes `bearer` for. Nothing of one caller is left for another. */
export async function recognise({ name, tenant, userId, readOnly }, bearer) {
  const [known, found] = [sessionStorage.getItem(CALLER), JSON.stringify({ name, tenant, userId, readOnly })];
  if (known && known !== found) await startAfresh(bearer);
  sessionStorage.setItem(CALLER, found);
  recognised = { name, tenant, userId, readOnly };
}

/** `whoHolds` asks the server about a token. Calls that are refused together share one prompt. */
export function signIn(whoHolds, problem) {
  return (asking ??= ask(whoHolds, problem).finally(() => (asking = undefined)));
}

function ask(whoHolds, problem) {
  const input = h("input", {
    type: "password",
    required: true,
    pattern: "\\s*(Bearer +)?[!-~]+\\s*",
    autocomplete: "off",
  });
  return dialog({
    title: "Sign in",
    body: [
      h("p", "This server asks for a bearer token. It is kept in this tab until you close it."),
      field("Token", input),
    ],
    problem,
    action: "Sign in",
    dismiss: null,
    urgent: true,
    async submit() {
      const bearer = input.value.trim().split(" ").at(-1);
      await recognise(await whoHolds(bearer), bearer);
      sessionStorage.setItem(TOKEN, bearer);
    },
  });
}
