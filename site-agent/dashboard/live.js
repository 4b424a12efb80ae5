// Follows the agent's event stream, notices when the agent is lost, and tells each page when to look again.

import { Outage, Problem, get, open, pieces } from "./api.js";

const RETRY_MS = 1000;
/** After this much silence the agent is asked for a sign of life, and has this long to give one. */
const [QUIET_MS, ANSWER_MS] = [3000, 5000];
/** The stream has keep-alives, so one that is silent for this long has been cut on the way. */
const DEAD_MS = 30_000;
/** A reload waits this many times as long as the last one took, so a slow question never keeps the agent busy. */
const REST = 4;
const PAUSE_MS = 400;

/** Sends `status`, `job` and `link`, which is a change in `lostAt`. `refusal` is the agent's reason, if it gave one. */
export const live = Object.assign(new EventTarget(), { status: null, lostAt: null, refusal: null });

/** Until `signal` aborts. */
export async function follow(signal) {
  Object.assign(live, { status: null, lostAt: null });
  while (!signal.aborted) {
    await whileVisible(signal, async (visible) => {
      const error = await listen(visible).catch((error) => error);
      live.refusal = error instanceof Problem ? error.message : null;
      if (!visible.aborted) setLost(true);
    });
    await sleep(RETRY_MS, signal);
  }
}

/**
 * Calls `load` now, again after any of the `events` or `every` so many milliseconds, and never twice at once.
 * `refused` gets the agent's problems. Of what it returns, `soon` asks for one more call, and `now` skips the pause.
 */
export function keepFresh(signal, { events = [], every, load, refused }) {
  let [due, hurry] = [new AbortController(), new AbortController()];
  const soon = () => due.abort();
  const now = () => [due, hurry].forEach((wait) => wait.abort());
  for (const name of events) live.addEventListener(name, soon, { signal });
  live.addEventListener("link", now, { signal });
  signal.addEventListener("abort", now);
  let tookBefore = 0;
  const round = async () => {
    [due, hurry] = [new AbortController(), new AbortController()];
    const began = performance.now();
    let wait = every ?? Infinity;
    await load().catch((error) => {
      if (signal.aborted) return;
      if (error instanceof Problem) refused(error);
      else if (error instanceof Outage) wait = RETRY_MS;
      else reportError(error);
    });
    // One slow answer may be a stall. Two mean that the question is hard.
    const took = performance.now() - began;
    const pause = Math.max(PAUSE_MS, REST * Math.min(took, tookBefore));
    tookBefore = took;
    await Promise.all([sleep(wait, due.signal), sleep(pause, hurry.signal)]);
  };
  (async () => {
    while (!signal.aborted) await whileVisible(signal, round);
  })();
  return { soon, now };
}

/**
 * Runs `work` once the tab is in view, with a signal that aborts when it is hidden. A browser allows one host six
 * connections, so hidden tabs must not hold any.
 */
export async function whileVisible(signal, work) {
  while (document.hidden && !signal.aborted) await sleep(Infinity, signal);
  if (signal.aborted) return;
  const turn = new AbortController();
  const end = () => turn.abort();
  signal.addEventListener("abort", end, { signal: turn.signal });
  document.addEventListener("visibilitychange", end, { signal: turn.signal });
  await work(turn.signal).finally(end);
}

/** Ends early if `signal` aborts, or the tab comes into view or leaves it. */
export function sleep(ms, signal) {
  return new Promise((resolve) => {
    const over = new AbortController();
    const end = () => {
      clearTimeout(timer);
      over.abort();
      resolve();
    };
    const timer = Number.isFinite(ms) ? setTimeout(end, ms) : null;
    signal.addEventListener("abort", end, { signal: over.signal });
    document.addEventListener("visibilitychange", end, { signal: over.signal });
    if (signal.aborted) end();
  });
}

/** Returns or throws when the stream ends. */
async function listen(visible) {
  const cut = new AbortController();
  const signal = AbortSignal.any([visible, cut.signal]);
  const ask = () => get("me", {}, AbortSignal.any([signal, AbortSignal.timeout(ANSWER_MS)]));
  let heard = performance.now();
  const watchdog = setInterval(() => {
    const silence = performance.now() - heard;
    if (silence > DEAD_MS) cut.abort();
    else if (silence > QUIET_MS) ask().catch(() => cut.abort());
  }, QUIET_MS);
  try {
    const response = await open("events", {}, { signal });
    setLost(false);
    // Whatever happened while nobody listened is found by looking again.
    live.dispatchEvent(new Event("job"));
    const decoder = new TextDecoder();
    let rest = "";
    for await (const piece of pieces(response)) {
      heard = performance.now();
      const events = (rest + decoder.decode(piece, { stream: true })).split("\n\n");
      rest = events.pop();
      events.forEach(dispatch);
    }
  } finally {
    clearInterval(watchdog);
  }
}

function dispatch(event) {
  const field = (name) =>
    event
      .split("\n")
      .find((line) => line.startsWith(`${name}:`))
      ?.slice(name.length + 1)
      .trim();
  if (field("event") === "status") setStatus(JSON.parse(field("data")));
  else if (field("event")) live.dispatchEvent(new Event("job"));
}

function setStatus(status) {
  live.status = status;
  live.dispatchEvent(new Event("status"));
}

function setLost(isLost) {
  if (isLost === (live.lostAt !== null)) return;
  live.lostAt = isLost ? Date.now() : null;
  live.dispatchEvent(new Event("link"));
}
