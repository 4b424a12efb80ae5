// A task's output as it is written. Only its end is fetched and kept, however long it is.

import { Problem, open, pieces } from "./api.js";
import { h, patch } from "./dom.js";
import * as format from "./format.js";
import { sleep, whileVisible } from "./live.js";
import { card, choice, prose } from "./parts.js";

/** In bytes when asking, and in characters when keeping. */
const TAIL = 256 << 10;
const RETRY_MS = 1000;
const DRAW_MS = 100;
const CHANNELS = [
  ["stdout", "stdout"],
  ["stderr", "stderr"],
];
/** A terminal's colours, cursor moves and titles. */
const ESCAPES = /\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\))/g;
const CONTROLS = /[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]/g;

export function logCard(id, signal) {
  let [channel, parent, job, followed] = [null, null, null, null];
  let log = null;
  let reading = new AbortController();
  let drawing = null;

  function draw() {
    drawing = null;
    if (signal.aborted) return;
    const before = parent.querySelector("pre");
    const isAtEnd = !before || before.scrollHeight - before.scrollTop - before.clientHeight < 8;
    const choose = (chosen) => {
      channel = chosen;
      show(parent, job);
    };
    patch(
      parent,
      card("log", "Output", choice("Channel", CHANNELS, channel, choose), content(id, job, channel, log)),
    );
    const after = parent.querySelector("pre");
    if (isAtEnd || after !== before) after.scrollTop = after.scrollHeight;
  }

  function show(into, latest) {
    [parent, job] = [into, latest];
    channel ??= job.state === "failed" ? "stderr" : "stdout";
    const attempt = Math.max(job.tasks[0].attempt, 1);
    // A task that was cancelled before its start runs under the same number if it is retried.
    const wanted = `${channel} ${attempt} ${job.tasks[0].started}`;
    if (wanted !== followed) {
      followed = wanted;
      reading.abort();
      reading = new AbortController();
      log = { text: "", offset: 0, isCut: false, isWhole: false, problem: null };
      const changed = () => (drawing ??= setTimeout(draw, DRAW_MS));
      follow(id, { channel, attempt }, log, changed, AbortSignal.any([signal, reading.signal]));
    }
    draw();
  }

  return { show };
}

async function follow(id, which, log, changed, signal) {
  const decoder = new TextDecoder();
  const read = async (visible) => {
    const response = await open(
      `jobs/${id}/logs`,
      { ...which, offset: log.offset, tail: TAIL, follow: true },
      { signal: visible },
    );
    const start = Number(response.headers.get("gridlb-offset"));
    if (start > log.offset) Object.assign(log, { text: "", offset: start, isCut: true });
    log.problem = null;
    for await (const piece of pieces(response)) {
      log.offset += piece.length;
      log.text += decoder.decode(piece, { stream: true });
      if (log.text.length > 2 * TAIL) Object.assign(log, { text: log.text.slice(-TAIL), isCut: true });
      changed();
      // A task can print faster than anyone reads. Asking again skips to the end.
      if (log.offset - start > 4 * TAIL) return;
    }
    log.isWhole = true;
  };
  while (!signal.aborted && !log.isWhole) {
    await whileVisible(signal, read).catch(
      (error) => (log.problem = error instanceof Problem ? error : null),
    );
    changed();
    await sleep(RETRY_MS, signal);
  }
}

function content(id, job, channel, log) {
  const whole = `gridlb logs ${channel === "stderr" ? "--stderr " : ""}${id}`;
  const silence =
    job.state === "pending"
      ? "It has not started."
      : log.isWhole
        ? `It wrote nothing to ${channel}.`
        : "Nothing yet.";
  return [
    job.slurm && h("p.aside", "This is a Slurm script, which writes its output to files of its own."),
    log.isCut &&
      h("p.aside", prose(`This is the end of ${format.bytes(log.offset)}. For all of it, run \`${whole}\`.`)),
    log.problem && h("p.refusal", prose(log.problem.message)),
    h(
      "pre",
      { "data-key": channel, tabindex: 0, role: "region", "aria-label": channel, "data-empty": silence },
      blocks(log),
    ),
  ];
}

/** In blocks of lines, so that the browser lays out again only those that changed. */
function blocks({ text, isCut }) {
  // A carriage return starts the line again, which is how progress bars move.
  const last = (line) => line.split("\r").findLast(Boolean) ?? "";
  const lines = text.replace(ESCAPES, "").replace(CONTROLS, "").split("\n").map(last);
  if (lines.at(-1) === "") lines.pop();
  if (isCut && lines.length > 1) lines.shift();
  const size = 200;
  return Array.from({ length: Math.ceil(lines.length / size) }, (_, at) =>
    h("div", `${lines.slice(at * size, (at + 1) * size).join("\n")}\n`),
  );
}
