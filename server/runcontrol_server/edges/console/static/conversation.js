// A path through the tree, as a window of runs that slides while the reader scrolls.

import { arrange, h, keyed } from "./dom.js";
import { count } from "./format.js";
import { runView } from "./run.js";

const STEP = 12;
const WIDEST = 48;
const NEAR = 300;

export function conversation(model, choose, redraw) {
  const earlier = h("button.quiet.more", { onclick: () => slide(-STEP) });
  const later = h("button.quiet.more", { onclick: () => slide(STEP) });
  const list = h("div");
  const empty = h("p.empty", "Nothing in this conversation yet.");
  const element = h("section.conversation", { tabIndex: 0, "aria-label": "Conversation" }, earlier, list, empty, later);
  const views = keyed((runId) => runView(model, runId, choose));
  // The window is path[from, to). The view is held at the end, at one run, or else where the reader left it.
  let [from, to, length] = [0, 0, 0];
  let [atEnd, pinned, placed] = [true, undefined, 0];

  function slide(step) {
    [atEnd, pinned] = [false, undefined];
    if (step < 0) {
      from = Math.max(0, from + step);
      to = Math.min(to, from + WIDEST);
    } else {
      to += step;
      from = Math.max(from, to - WIDEST);
    }
    redraw();
  }

  element.onscroll = () => {
    const { scrollTop, scrollHeight, clientHeight } = element;
    if (Math.abs(scrollTop - placed) < 1) return;
    const below = scrollHeight - scrollTop - clientHeight;
    [atEnd, pinned, placed] = [to >= length && below < 8, undefined, scrollTop];
    if (from > 0 && scrollTop < NEAR) slide(-STEP);
    else if (to < length && below < NEAR) slide(STEP);
  };
  // Opening a tool call must not scroll it away.
  element.onclick = ({ target }) => {
    if (target.closest("summary")) [atEnd, pinned] = [false, undefined];
  };
  const resizing = new ResizeObserver(redraw);
  resizing.observe(element);
  resizing.observe(list);

  function placeWindow(path) {
    const index = path.indexOf(pinned);
    if (to >= length && to - from < WIDEST) to = path.length;
    length = path.length;
    if (atEnd || from >= length) {
      const kept = from < length && length - from <= WIDEST ? from : Infinity;
      [from, to] = [Math.max(0, Math.min(kept, length - STEP)), length];
    } else if (index >= 0 && (index < from || index >= to)) {
      [from, to] = [Math.max(0, index - 2), index + STEP];
    }
    to = Math.min(to, length);
  }

  function draw(path, selected) {
    // A scroll that has not been reported yet would be undone below.
    element.onscroll();
    // The run that is being read stays in its place. One that is still loading is about to change its height.
    const inView = [...list.children].filter((run) => run.offsetTop + run.offsetHeight > element.scrollTop);
    const anchor = inView.find((run) => run.ariaBusy !== "true") ?? inView[0];
    const offset = anchor && anchor.offsetTop - element.scrollTop;
    placeWindow(path);
    const runIds = path.slice(from, to);
    const current = views(runIds);
    current.forEach((view, index) => view.update(runIds[index] === selected));
    arrange(
      list,
      current.map((view) => view.element),
    );
    for (const [button, hidden, noun] of [
      [earlier, from, "earlier run"],
      [later, length - to, "later run"],
    ]) {
      button.hidden = !hidden;
      button.textContent = count(hidden, noun);
    }
    empty.hidden = length > 0;
    const target = current[runIds.indexOf(pinned)]?.element;
    if (atEnd) element.scrollTop = element.scrollHeight;
    else if (target)
      element.scrollTop = target.offsetTop - Math.max(0, (element.clientHeight - target.offsetHeight) / 3);
    else if (anchor?.isConnected) element.scrollTop = anchor.offsetTop - offset;
    placed = element.scrollTop;
  }

  return {
    element,
    draw,
    /** Brings a run into view, or with none, follows the end. */
    reveal(runId) {
      [atEnd, pinned, placed] = [!runId, runId, element.scrollTop];
    },
  };
}
