// The files that will go with the next message.

import { h, redraw } from "./dom.js";
import { bytes } from "./format.js";
import { notify } from "./notices.js";

// The server's limits for one request.
const MOST_BYTES = 32 * 1024 * 1024;
const MOST_FILES = 256;

export function attachments(changed) {
  const picker = h("input", { type: "file", multiple: true, hidden: true });
  const list = h("div.files", { role: "group", "aria-label": "Attached files" });
  const progress = h("progress", { hidden: true, "aria-label": "Upload" });
  let [files, sending] = [[], []];

  function refusal(file) {
    const room = MOST_BYTES - files.reduce((sum, kept) => sum + (sending.includes(kept) ? 0 : kept.size), 0);
    if (files.length - sending.length >= MOST_FILES) return `a message takes ${MOST_FILES} files`;
    if (file.size > room) return `it is ${bytes(file.size)}, and a message takes ${bytes(MOST_BYTES)} in all`;
  }

  picker.onchange = () => {
    const refused = [];
    for (const file of picker.files) {
      const why = refusal(file);
      if (why) refused.push(`${file.name} is not attached: ${why}.`);
      else files.push(file);
    }
    picker.value = "";
    if (refused.length) notify(refused.join(" "), { error: true });
    keep(files);
  };

  function chip(file) {
    const onclick = () => keep(files.filter((other) => other !== file));
    const remove = h("button.quiet", { type: "button", onclick, "aria-label": `Remove ${file.name}` }, "×");
    return h(
      "span.file",
      h("span.name", file.name),
      h("span.dim", bytes(file.size)),
      !sending.includes(file) && remove,
    );
  }

  function draw() {
    redraw(list, [sending, ...files], () => files.map(chip));
    progress.hidden = !sending.length;
  }

  function keep(kept) {
    files = kept;
    draw();
    changed();
  }

  return {
    element: h("div.attached", picker, list, progress),
    pick: () => picker.click(),
    isEmpty: () => !files.length,
    /** `send` gets the files and a function for its progress. Files that are attached meanwhile stay. */
    async sendWith(send) {
      const sent = (sending = [...files]);
      progress.value = 0;
      draw();
      try {
        await send(sent, (share) => (progress.value = share));
        files = files.filter((file) => !sent.includes(file));
      } finally {
        sending = [];
        draw();
      }
    },
  };
}
