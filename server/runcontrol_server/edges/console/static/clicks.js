// Keeps a click from a button that it was not aimed at. This holds for every button of the console.

/** The longest gap of a double click, by the default of Windows and macOS. */
const REST_MILLISECONDS = 500;
const timers = new WeakMap();
let pointer, pointedAt;

/** The button takes no click for a moment. Disabling it would drop its focus. */
export function rest(button) {
  button.ariaDisabled = true;
  clearTimeout(timers.get(button));
  timers.set(
    button,
    setTimeout(() => (button.ariaDisabled = null), REST_MILLISECONDS),
  );
}

const underPointer = () => pointer && document.elementFromPoint(pointer.x, pointer.y)?.closest("button");

function pointerMoved({ clientX: x, clientY: y }) {
  pointer = { x, y };
  pointedAt = underPointer();
}

/** A button that has come to the pointer, rather than the pointer to it, has not been read yet. */
function pageChanged() {
  const button = underPointer();
  if (button && button !== pointedAt) rest(button);
  pointedAt = button;
}

function clicked(event) {
  const button = event.target.closest("button");
  // `detail` counts the clicks of a double click, and is 0 for a key.
  if (!button || !event.detail) return;
  if (event.detail === 1 && !button.ariaDisabled) return rest(button);
  event.preventDefault();
  event.stopPropagation();
}

/** A key that is held on a button would go on to confirm the dialog that it has opened. */
function keyPressed(event) {
  if (event.repeat && event.key === "Enter" && !event.shiftKey) event.preventDefault();
}

export function guardClicks() {
  const listeners = { pointermove: pointerMoved, pointerdown: pointerMoved, click: clicked, keydown: keyPressed };
  for (const [type, listener] of Object.entries(listeners)) addEventListener(type, listener, { capture: true });
  const changes = { subtree: true, childList: true, characterData: true, attributeFilter: ["hidden", "open"] };
  new MutationObserver(pageChanged).observe(document.body, changes);
}
