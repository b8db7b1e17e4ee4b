// Waiting, for the loops that keep a page up to date.

export const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** Resolves once the tab is visible, with a signal that aborts when it is hidden again or `signal` aborts. */
async function whileVisible(signal) {
  const change = (then) => document.addEventListener("visibilitychange", then, { once: true, signal });
  if (document.hidden) await new Promise(change);
  const hidden = new AbortController();
  change(() => hidden.abort());
  return AbortSignal.any([signal, hidden.signal]);
}

/** Runs `step` again and again while the tab is visible. It gets a signal, and returns false to end the loop. */
export async function repeat(signal, milliseconds, step) {
  while (!signal.aborted) {
    const round = new AbortController();
    const visible = await whileVisible(AbortSignal.any([signal, round.signal]));
    const more = await step(visible);
    round.abort();
    if (more === false) return;
    await pause(milliseconds);
  }
}

/** Ignores a call while an earlier one with the same `keyOf` its arguments is at work. */
export function oneAtATime(work, keyOf = () => "") {
  const busy = new Set();
  return async (...given) => {
    const key = keyOf(...given);
    if (busy.has(key)) return;
    busy.add(key);
    try {
      await work(...given);
    } finally {
      busy.delete(key);
    }
  };
}
