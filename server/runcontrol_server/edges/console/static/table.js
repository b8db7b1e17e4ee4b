// A table that updates in place. On a narrow screen, each row becomes a card.

import { arrange, fill, h, keyed } from "./dom.js";

/** `columns` maps each heading to a function of the item. A heading that ends with "#" is for numbers. */
export function table(name, columns, keyOf, nothing) {
  const headings = Object.keys(columns);
  const cell = (tag, heading, ...content) =>
    h(heading.endsWith("#") ? `${tag}.number` : tag, { "data-column": heading.replace("#", "") }, content);
  const [body, empty] = [h("tbody"), h("p.empty", { hidden: true }, nothing)];
  const head = headings.map((heading) => cell("th", heading, heading.replace("#", "")));
  const grid = h("table", { "aria-label": name }, h("thead", h("tr", head)), body);
  const rows = keyed(() => ({
    element: h(
      "tr",
      headings.map((heading) => cell("td", heading)),
    ),
  }));
  body.onclick = ({ target, detail }) => {
    if (detail > 1 || target.closest("a, button") || !getSelection().isCollapsed) return;
    target.closest("tr").querySelector("a").click();
  };

  /** A cell that looks the same is left alone, so that its button keeps its focus and takes its click. */
  function drawRow(row, item) {
    const version = JSON.stringify(item);
    if (row.version === version) return;
    row.version = version;
    headings.forEach((heading, index) => {
      const [shown, wanted] = [row.element.cells[index], cell("td", heading, columns[heading](item))];
      if (shown.isEqualNode(wanted)) return;
      const focused = shown.contains(document.activeElement);
      fill(shown, ...wanted.childNodes);
      if (focused) shown.querySelector("a, button")?.focus({ preventScroll: true });
    });
  }

  return {
    element: h("section.table", h("h2", name), h("div.frame", grid, empty)),
    draw(items) {
      const current = rows(items.map(keyOf));
      current.forEach((row, index) => drawRow(row, items[index]));
      arrange(
        body,
        current.map((row) => row.element),
      );
      [grid.hidden, empty.hidden] = [!items.length, items.length > 0];
    },
  };
}
