// The ledger as a tree. Only the rows in view exist as elements.

import { arrange, h, keyed, oncePerFrame, redraw, svg } from "./dom.js";
import { elapsed, isSequel } from "./format.js";

const ROW = 28;
const LANE = 18;
const DEEPEST = 6;
const SPARE_ROWS = 6;
const SETTLE_MILLISECONDS = 80;

function graph(row, run, isHead) {
  const x = (lane) => 12 + Math.min(lane, DEEPEST) * LANE;
  const line = (lane, d) => svg("path", { d, class: lane ? "rewound" : row.queued ? "queued" : "" });
  const [own, middle] = [x(row.lane), ROW / 2];
  const parts = [];
  if (row.branches) parts.push(line(row.lane, `M${x(row.lane - 1)} 0q0 ${middle} ${middle} ${middle}H${own}`));
  else if (row.index) parts.push(line(row.lane, `M${own} 0V${middle}`));
  parts.push(...row.through.map((lane) => line(lane, `M${x(lane)} 0V${ROW}`)));
  if (row.continues) parts.push(line(row.lane, `M${own} ${middle}V${ROW}`));
  if (isHead) parts.push(svg("circle", { cx: own, cy: middle, r: 7.5, class: "halo" }));
  parts.push(svg("circle", { cx: own, cy: middle, r: isSequel(run) ? 3 : 4 }));
  return svg("svg", { width: own + 12, height: ROW, "aria-hidden": true }, ...parts);
}

export function tree(model, choose) {
  const canvas = h("div.rows");
  const element = h("div.tree", { role: "tree", tabIndex: 0, "aria-label": "Ledger" }, canvas);
  const rowElements = keyed((runId) => h("div.row", { role: "treeitem", onclick: () => choose(runId) }));
  let selected,
    shown,
    scrolledAt = 0,
    timer;

  function draw() {
    const { order, runs, session } = model;
    canvas.style.height = `${order.length * ROW}px`;
    const current = model.rows.get(selected);
    if (current && shown !== `${selected} ${current.index}`) {
      shown = `${selected} ${current.index}`;
      const top = current.index * ROW;
      element.scrollTop = Math.min(top - ROW, Math.max(element.scrollTop, top + 3 * ROW - element.clientHeight));
    }
    const first = Math.max(0, Math.floor(element.scrollTop / ROW) - SPARE_ROWS);
    const rows = order.slice(first, first + Math.ceil(element.clientHeight / ROW) + 2 * SPARE_ROWS);
    // Rows that only fly past are not worth a request each.
    const settled = performance.now() - scrolledAt > SETTLE_MILLISECONDS;
    const nodes = rowElements(rows.map((row) => row.runId));
    rows.forEach((row, place) => {
      const [node, run] = [nodes[place], runs.get(row.runId)];
      const [title, status] = [model.title(row.runId, settled), model.status(run)];
      const isHead = row.runId === session.headRunId;
      node.ariaSelected = row === current;
      redraw(node, [row, run, title, status], () => {
        const where = row.lane ? ", rewound" : isHead ? ", head" : "";
        node.id = `row-${row.index}`;
        node.style.top = `${row.index * ROW}px`;
        node.classList.toggle("rewound", row.lane > 0);
        node.dataset.status = status;
        node.ariaLevel = row.lane + 1;
        node.ariaLabel = `${title}, ${status}${where}`;
        return [
          h("span.turn", !isSequel(run) && row.turn),
          graph(row, run, isHead),
          h("span.title", { title }, title),
          h("span.dim", row.queued ? "queued" : elapsed(run)),
        ];
      });
    });
    arrange(canvas, nodes);
    element.setAttribute("aria-activedescendant", rows.includes(current) ? `row-${current.index}` : "");
  }

  function move(step) {
    const { order, rows } = model;
    const index = Math.max(0, Math.min(order.length - 1, (rows.get(selected)?.index ?? 0) + step));
    if (order.length) choose(order[index].runId);
  }

  const later = oncePerFrame(() => model.session && draw());
  element.onscroll = () => {
    scrolledAt = performance.now();
    clearTimeout(timer);
    timer = setTimeout(later, SETTLE_MILLISECONDS + 10);
    later();
  };
  new ResizeObserver(later).observe(element);
  element.onkeydown = (event) => {
    const page = Math.floor(element.clientHeight / ROW);
    const step = { ArrowDown: 1, ArrowUp: -1, PageDown: page, PageUp: -page, End: Infinity, Home: -Infinity }[
      event.key
    ];
    if (!step) return;
    event.preventDefault();
    move(step);
  };

  return {
    element,
    move,
    draw(runId) {
      selected = runId;
      draw();
    },
  };
}
