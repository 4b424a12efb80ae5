// The jobs submitted at this site, a page at a time. The address holds the filters, so a view can be bookmarked.

import { get, search } from "./api.js";
import { h, patch } from "./dom.js";
import * as format from "./format.js";
import { keepFresh } from "./live.js";
import {
  badge,
  empty,
  ended,
  heading,
  pageButton,
  progress,
  prose,
  refusal,
  table,
  time,
  total,
} from "./parts.js";

const PAGE = 50;
const EVERY_MS = 30_000;
/** Typing waits for this pause before it asks, as a search may read every job. */
const TYPING_MS = 200;
const FILTERS = [
  "unfinished",
  "pending",
  "running",
  "suspended",
  "succeeded",
  "failed",
  "cancelled",
  "unreachable",
  "lost",
];
const COLUMNS = [
  ["id", "Job"],
  ["name", "Name"],
  ["state", "State"],
  ["done", "Tasks done"],
  ["cores", "Cores"],
  ["user", "User"],
  ["when", "Submitted"],
];

/** Where a job's page leads back to. */
export let listAddress = "#/jobs";

export function jobsPage({ page, signal, query }) {
  document.title = "Jobs · gridlb";
  const filters = {
    name: query.get("name") ?? "",
    user: query.get("user") ?? "",
    state: FILTERS.find((state) => state === query.get("state")) ?? "",
  };
  // Where each page so far began, which is what lets "Newer" go back.
  let trail = query.get("before")?.match(/\d+/g) ?? [];
  let asking = new AbortController();
  let typing;
  const results = h("section.results.card", { "aria-label": "Jobs" });

  function ask(newTrail) {
    if (signal.aborted) return;
    trail = newTrail;
    listAddress = `#/jobs${search({ ...filters, before: trail.join("-") })}`;
    history.replaceState(null, "", listAddress);
    asking.abort();
    asking = new AbortController();
    const current = AbortSignal.any([signal, asking.signal]);
    const state = filters.state === "unfinished" ? { state: null, active: true } : {};
    const asked = { ...filters, ...state, before: trail.at(-1), limit: PAGE };
    const isFiltered = Object.values(filters).some(Boolean);
    const show = (content) => {
      results.ariaBusy = "false";
      patch(results, content);
    };
    results.ariaBusy = "true";
    keepFresh(current, {
      events: ["job", "status"],
      every: EVERY_MS,
      load: async () => show(list(await get("jobs", asked, current), trail, isFiltered, ask)),
      refused: (problem) => show(refusal(problem)),
    });
  }

  const oninput = ({ target }) => {
    filters[target.id] = target.value.trim();
    results.ariaBusy = "true";
    clearTimeout(typing);
    typing = setTimeout(() => ask([]), target.id === "state" ? 0 : TYPING_MS);
  };
  patch(
    page,
    h(
      "div.title",
      h("div.named", heading("Jobs"), h("span.aside", "submitted at this site")),
      form(filters, oninput),
    ),
    results,
  );
  ask(trail);
}

function form(filters, oninput) {
  const box = (id, label) =>
    h("input", {
      id,
      type: "search",
      value: filters[id],
      placeholder: label,
      "aria-label": label,
      autocapitalize: "off",
    });
  const option = (state) =>
    h("option", { value: state, selected: state === filters.state }, state || "Any state");
  return h(
    "form.filters",
    { role: "search", oninput, onsubmit: (event) => event.preventDefault() },
    box("name", "Name contains"),
    box("user", "User"),
    h("select", { id: "state", "aria-label": "State" }, ["", ...FILTERS].map(option)),
  );
}

function list({ jobs, next }, trail, isFiltered, ask) {
  const nothing =
    isFiltered || trail.length > 0
      ? "No job matches."
      : "No job has been submitted at this site. Try `gridlb run -- hostname`.";
  return [
    jobs.length > 0 ? table("jobs", COLUMNS, jobs.map(row)) : empty(nothing),
    (trail.length > 0 || next !== null) &&
      h(
        "nav.pager",
        { "aria-label": "Pages of jobs" },
        h("span.aside", `Page ${trail.length + 1}`),
        pageButton("Newer", trail.length > 0 && (() => ask(trail.slice(0, -1)))),
        pageButton("Older", next !== null && (() => ask([...trail, next]))),
      ),
  ];
}

function row({ id, name, state, reason, array, counts, cores, user, submitted }) {
  const done = `${format.compact(ended(counts))} of ${format.compact(total(counts))}`;
  return [
    id,
    h("a.row-link", { href: `#/jobs/${id}` }, h("span", id)),
    [h("bdi", name), ["pending", "failed"].includes(state) && reason && h("div.aside", prose(reason))],
    badge(state),
    array && h("div.tally", progress(counts), h("span", done)),
    cores,
    h("bdi", user),
    time(submitted, format.ago(submitted)),
  ];
}
