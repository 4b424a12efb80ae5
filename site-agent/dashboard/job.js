// One job, or one task of an array: its state, why it is so, and its output or its tasks.

import { actionButtons } from "./actions.js";
import { get } from "./api.js";
import { detailsCard } from "./details.js";
import { h, patch } from "./dom.js";
import * as format from "./format.js";
import { listAddress } from "./jobs.js";
import { keepFresh } from "./live.js";
import { logCard } from "./log.js";
import { STATES, badge, card, heading, progress, prose, refusal, total } from "./parts.js";
import { TASKS_SHOWN, tasksCard } from "./tasks.js";

const EVERY_MS = 5000;
/** An explanation and an overview read every task that has started. Past this many, they wait to be asked for. */
const STUDIED = 20_000;

export function jobPage({ page, signal, mayChange }, id) {
  document.title = `${id} · gridlb`;
  const [whole, index] = id.split(".");
  const view = { job: null, explanation: null, overview: null, problem: null, outcome: null };
  // Where the list of tasks starts, the pages before that, and the state that it is narrowed to.
  Object.assign(view, { from: 0, trail: [], only: null, isAsked: false });
  const [top, main, side] = [h("div.head"), h("div.study"), h("div.side")];
  const log = logCard(id, signal);
  const isArray = () => view.job.array !== null && index === undefined;
  const isLarge = () => total(view.job.counts) - view.job.counts.pending > STUDIED;
  let studied = null;

  function change(changes) {
    if (signal.aborted) return;
    Object.assign(view, changes);
    const { job, outcome } = view;
    const buttons = job && mayChange && actionButtons(id, job, (outcome) => act({ outcome }));
    patch(top, crumbs(whole, index), title(id, job, buttons), refusal(view.problem));
    patch(said, outcome && (outcome.isRefusal ? refusal(outcome) : h("p.outcome", outcome.message)));
    if (!job) return;
    patch(main, isArray() && tally(job.counts), explanationCard(view, isLarge() && askForStudy));
    patch(side, detailsCard(job, isArray() ? null : job.tasks[0], view.overview));
    if (isArray()) patch(body, tasksCard(whole, view, act));
    else log.show(body, job);
  }

  function act(changes) {
    change(changes);
    reload.now();
  }

  function askForStudy() {
    change({ isAsked: true });
    restudy.now();
  }

  const refused = (problem) => change({ problem });
  const reload = keepFresh(signal, {
    events: ["job", "status"],
    every: EVERY_MS,
    refused,
    async load() {
      change({
        job: await get(`jobs/${id}`, { from: view.from, limit: TASKS_SHOWN }, signal),
        problem: null,
      });
      if (view.explanation) restudy.soon();
      else restudy.now();
    },
  });
  const restudy = keepFresh(signal, {
    refused,
    async load() {
      if (!view.job) return;
      // The forecast for a waiting job changes although the job does not.
      const basis = JSON.stringify([view.job.counts, view.job.ended, view.job.tasks[0]]);
      const isDue = basis !== studied || view.job.counts.pending > 0;
      if (!view.isAsked && (isLarge() || !isDue)) return;
      const explanation = await get(`jobs/${id}/explain`, {}, signal);
      const overview = isArray() ? await get(`jobs/${id}/overview`, {}, signal) : null;
      studied = basis;
      change({ explanation, overview, isAsked: false });
    },
  });

  const [said, body] = [h("div", { role: "status" }), h("div.body")];
  patch(page, top, said, h("div.job", main, body, side));
  change({});
}

function crumbs(whole, index) {
  const steps = index === undefined ? [whole] : [h("a", { href: `#/jobs/${whole}` }, whole), `task ${index}`];
  return h(
    "nav.crumbs",
    { "aria-label": "Path" },
    [h("a", { href: listAddress }, "Jobs"), ...steps].map((step) => h("span", step)),
  );
}

function title(id, job, buttons) {
  return h("div.title", h("div.named", heading(h("bdi", job?.name ?? id)), job && badge(job.state)), buttons);
}

function tally(counts) {
  const figure = (state) =>
    h("span", { "data-key": state }, h("i", { class: state }), h("b", format.number(counts[state])), state);
  const present = STATES.filter((state) => counts[state] > 0);
  return card(
    "counts",
    format.count(total(counts), "task"),
    null,
    progress(counts),
    h("p.legend", present.map(figure)),
  );
}

/** `ask` is given for an array that is too large to explain unasked. */
function explanationCard({ explanation, isAsked }, ask) {
  const { findings = [], sites = [] } = explanation ?? {};
  const label = isAsked ? "Reading every task…" : explanation ? "Explain again" : "Explain";
  return card(
    "explanation",
    "Explanation",
    ask && h("button", { onclick: ask, "aria-disabled": String(isAsked) }, label),
    ask &&
      h(
        "p.aside",
        "This array is large, so it is explained, and its tasks sorted by state, only when you ask.",
      ),
    h("ul.findings", findings.map(findingItem)),
    sites.length > 0 &&
      h(
        "ul.obstacles",
        { tabindex: 0 },
        sites.map(({ site, finding }) => h("li", h("b", site), " ", prose(finding))),
      ),
    explanation && findings.length === 0 && h("p.aside", "There is nothing to explain."),
  );
}

/** The figures behind a decision take a quieter line of their own. */
function findingItem(finding) {
  const [decision, ...figures] = finding.split(/ (?=Predicted(?: for task \d+)?: )/);
  return h(
    "li",
    prose(decision),
    figures.map((text) => h("div.aside", text)),
  );
}
