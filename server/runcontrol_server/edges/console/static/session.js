// The page of one session. The address names the selected run; with none, the page follows the head.

import { proceed, releaseQueue, rename, stop } from "./actions.js";
import { mayWrite } from "./caller.js";
import { composer } from "./composer.js";
import { conversation } from "./conversation.js";
import { h, oncePerFrame, redraw } from "./dom.js";
import { undoBanner } from "./effects.js";
import { count, sessionBadges } from "./format.js";
import { inspector } from "./inspector.js";
import { interruptsPanel } from "./interrupts.js";
import { pathTo } from "./layout.js";
import { SessionModel } from "./model.js";
import { go } from "./route.js";
import { offered } from "./run.js";
import { tree } from "./tree.js";

export function sessionPage({ id = "" }, signal) {
  const changed = oncePerFrame(() => signal.aborted || draw());
  const model = new SessionModel(id, signal, changed);
  const ledger = tree(model, choose);
  const talk = conversation(model, (runId) => choose(runId, false), changed);
  const box = composer(model, () => choose());
  const side = inspector(model);
  const undos = undoBanner(model);
  const [status, totals, banner, queue] = [
    h("span", { role: "status" }),
    h("span.dim"),
    h("div.banner"),
    h("div.banner.held"),
  ];
  const asks = interruptsPanel(model, () => choose());
  const title = h("h1");
  const renaming = () => model.session && rename(model.session);
  const heading = h("header", title, status, h("button.quiet.writes", { onclick: renaming }, "Rename"));
  const element = h(
    "div.session",
    { hidden: true },
    h("aside.ledger", h("header", h("h2", "Ledger"), totals), ledger.element),
    h("div.middle", heading, banner, talk.element, asks.element, undos.element, queue, box.element),
    side.element,
  );
  const page = h("div.page", element);
  let chosen, viewed, path;

  const selected = () => (model.rows.has(chosen) ? chosen : model.session?.headRunId);

  function choose(runId, reveal = true) {
    const followed = runId === model.session.headRunId && reveal;
    chosen = followed ? undefined : runId;
    go("session", { id, run: chosen }, { quietly: true });
    if (reveal) talk.reveal(chosen);
    ledger.draw(selected());
    changed();
  }

  function draw() {
    // The tab must not keep the title of a session that has been deleted.
    document.title = `${(!model.error && model.session?.title) || id} · RunControl`;
    if (model.error) return redraw(page, [model.error], () => h("p.empty", { role: "alert" }, model.error.message));
    const { session, rows, order } = model;
    if (!session) return;
    element.hidden = false;
    const row = rows.get(selected());
    const tip = row?.lane ? row.branch.tip : rows.get(session.headRunId);
    if (viewed?.order !== order || viewed.tip !== tip) {
      viewed = { order, tip };
      path = [...pathTo(tip), ...(tip?.lane ? [] : order.filter((row) => row.queued).map((row) => row.runId))];
    }
    const aside = row?.lane > 0;
    redraw(title, [session.title], () => (title.title = session.title ?? id));
    redraw(status, [session, model.active], () => sessionBadges(session, model.active));
    redraw(totals, [order], () => {
      const rewound = order.filter((row) => row.lane).length;
      return count(rows.get(session.headRunId)?.turn ?? 0, "turn") + (rewound ? ` · ${rewound} rewound` : "");
    });
    redraw(
      banner,
      [aside],
      () =>
        aside && [
          h("span", "This branch is rewound. The agent, state and artifacts no longer have it."),
          h("button", { onclick: () => choose() }, "Back to the conversation"),
        ],
    );
    const held = session.queueHeld && session.queuedRunIds?.length;
    redraw(
      queue,
      [held],
      () =>
        held && [
          h("span", `The queue is held, with ${count(held, "run")} waiting.`),
          h("button.writes", { onclick: () => releaseQueue(model) }, "Release queue"),
        ],
    );
    asks.draw();
    box.draw();
    side.draw();
    undos.draw();
    talk.draw(path, selected());
    ledger.draw(selected());
  }

  const act =
    (...names) =>
    () =>
      names.map((name) => offered(model, selected())[name]).find(Boolean)?.();
  const writingKeys = {
    m: box.focus,
    a: asks.focus,
    e: act("Edit"),
    r: act("Rewind", "Restore"),
    R: renaming,
    f: act("Fork"),
    S: () => model.stoppable && stop(model.stoppable),
    U: () => model.stoppable && stop(model.stoppable, { rewind: true }),
    P: () => model.pausable && stop(model.pausable, { afterStep: true }),
    p: () => model.unfinished && proceed(model.unfinished),
  };
  return {
    element: page,
    title: id,
    failed: () => Boolean(model.error),
    show({ run }) {
      chosen = run;
      talk.reveal(run);
      changed();
    },
    keys: {
      j: () => ledger.move(1),
      k: () => ledger.move(-1),
      l: () => ledger.element.focus(),
      ...(mayWrite() && writingKeys),
    },
  };
}
