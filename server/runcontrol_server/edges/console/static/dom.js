// Building and updating elements. A string only ever becomes a text node.

/** h("button.quiet", {onclick}, "Stop"). A child that is false, null, undefined or "" is left out. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  if (children[0]?.constructor === Object) {
    for (const [name, value] of Object.entries(children.shift())) {
      if (name.includes("-")) element.setAttribute(name, value);
      else element[name] = value;
    }
  }
  return fill(element, ...children);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

export function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

const drawnFrom = new WeakMap();

/** Refills an element only when `inputs` have changed, so that focus and selected text survive. */
export function redraw(element, inputs, children) {
  const last = drawnFrom.get(element);
  if (last?.length === inputs.length && last.every((input, index) => input === inputs[index])) return element;
  drawnFrom.set(element, inputs);
  return fill(element, children());
}

/** Makes `nodes` the parent's children, without touching those that are already in place. */
export function arrange(parent, nodes) {
  const wanted = new Set(nodes);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const node of nodes) {
    if (node === next) next = next.nextElementSibling;
    else parent.insertBefore(node, next);
  }
}

/** A function that gives a value for each key, made once and kept for as long as its key is asked for. */
export function keyed(make) {
  let kept = new Map();
  return (keys) => {
    kept = new Map(keys.map((key) => [key, kept.get(key) ?? make(key)]));
    return [...kept.values()];
  };
}

export function oncePerFrame(draw) {
  let waiting = false;
  return () => {
    if (waiting) return;
    waiting = true;
    requestAnimationFrame(() => {
      waiting = false;
      draw();
    });
  };
}

export const field = (name, control) => h("label.field", h("span", name), control);

export function select(name, options, value = "") {
  return h(
    "select",
    { name },
    options.map(([choice, text]) => h("option", { value: choice, selected: choice === value }, text)),
  );
}
