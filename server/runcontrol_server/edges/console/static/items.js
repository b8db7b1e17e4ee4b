// Messages and tool calls. Each view is an element, and a function that brings it up to date.

import { blobButton } from "./blobs.js";
import { fill, h, redraw } from "./dom.js";
import { badge, word } from "./format.js";
import { inOrder, jsonBlock } from "./json.js";

const BLOCK = 4000;
const PREVIEW = 200;

/** Text that grows. It is kept in blocks, so that a token lays out only the last one again. */
function growingText() {
  const element = h("div.text");
  let source, taken, last;

  function newBlock() {
    last = new Text();
    element.append(h("div", last));
  }

  function update(pieces) {
    if (pieces !== source) {
      [source, taken] = [pieces, 0];
      fill(element);
      newBlock();
    }
    let text = pieces.slice(taken).join("");
    taken = pieces.length;
    for (let end; (end = text.indexOf("\n", BLOCK - last.length) + 1); text = text.slice(end)) {
      last.appendData(text.slice(0, end));
      newBlock();
    }
    if (text) last.appendData(text);
  }

  return { element, update };
}

export function messageView(message, run) {
  const { role, author, files = [], dataJson } = message;
  const text = growingText();
  const cut = h("span.cut", { hidden: true });
  const attached =
    files.length > 0 &&
    h(
      "div.files",
      files.map((file) => blobButton(run.sessionId, file)),
    );
  const who = role === "assistant" ? author || run.agent : role;
  const content = h("div", text.element, cut, dataJson && jsonBlock(dataJson), attached);
  return {
    element: h(`div.item.${role}`, h("span.who", { title: who }, who), content),
    update() {
      text.update(message.pieces);
      cut.hidden = !message.incomplete;
      redraw(cut, [message.restarted], () => (message.restarted ? "cut off and started again" : "cut off"));
    },
  };
}

export function callLine({ name, argsJson = "", safety }, status, length = PREVIEW) {
  const mark = safety && h("span.label", word(safety));
  return [h("code.name", name), h("code.dim", inOrder(argsJson.slice(0, length))), mark, status && badge(status)];
}

/** `earlierCall` finds the call if an earlier run of the turn made it, and this one has only its result. */
export function toolView(item, run, earlierCall) {
  const [summary, body] = [h("summary"), h("div.parts")];
  const details = h("details.tool", { ontoggle: () => drawBody() }, summary, body);
  const part = (name, content) => content && [h("span.dim", name), content];
  const callOf = () => item.call ?? earlierCall(item.id);

  function drawBody() {
    const [call, { result }] = [callOf(), item];
    if (!details.open) return;
    redraw(body, [call, result], () => [
      part("Arguments", call?.argsJson && jsonBlock(call.argsJson)),
      part("Result", result?.resultJson && jsonBlock(result.resultJson)),
      part("Result", result?.resultBlob && blobButton(run.sessionId, result.resultBlob, "result.json")),
    ]);
  }

  return {
    element: h("div.item", h("span.who", "tool"), details),
    update({ endTime }) {
      const status = item.result ? word(item.result.outcome) : endTime ? "proposed" : "running";
      const call = callOf();
      redraw(summary, [call, status], () => callLine(call ?? { name: item.id }, status));
      drawBody();
    },
  };
}
