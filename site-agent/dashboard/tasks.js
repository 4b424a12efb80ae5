// An array's tasks. The page never holds more than a few, so a million cost no more than ten.

import { runTime } from "./details.js";
import { h } from "./dom.js";
import * as format from "./format.js";
import { STATES, badge, card, choice, empty, pageButton, prose, table } from "./parts.js";

export const TASKS_SHOWN = 20;
const COLUMNS = [
  ["id", "Task"],
  ["state", "State"],
  ["site", "Site"],
  ["figure", "Exit"],
  ["figure", "Time"],
  ["note", "Note"],
];

/** `act` changes the view and reloads the job. */
export function tasksCard(id, { job, overview, from, trail, only }, act) {
  const states = overview ? STATES.filter((state) => job.counts[state] > 0 || state === only) : [];
  const options = [[null, "all"], ...states.map((state) => [state, state])];
  const tasks = only ? overview.sample.filter((task) => task.state === only) : job.tasks;
  const row = (task) => [
    task.index,
    h("a.row-link", { href: `#/jobs/${id}.${task.index}` }, task.index),
    badge(task.state),
    task.site,
    task.exit_code,
    runTime(task),
    remark(task) ? prose(remark(task)) : task.line && h("code", task.line),
  ];
  const sampled = `The first ${tasks.length} of ${format.number(job.counts[only])}.`;
  return card(
    "tasks",
    "Tasks",
    (states.length > 1 || only) && choice("Tasks in the state", options, only, (only) => act({ only })),
    tasks.length > 0 ? table("list", COLUMNS, tasks.map(row)) : empty("There is no such task."),
    only && job.counts[only] > tasks.length && h("p.aside", sampled),
    !only && (trail.length > 0 || job.next !== null) && pager(job.next, from, trail, act),
  );
}

const remark = (task) => task.notes[0]?.message ?? task.reason;

function pager(next, from, trail, act) {
  const go = (index) => index !== from && act({ from: index, trail: [...trail, from] });
  const onsubmit = (event) => {
    event.preventDefault();
    go(event.target.elements.index.valueAsNumber);
  };
  const box = { name: "index", type: "number", min: 0, max: 2 ** 32 - 1, required: true };
  return h(
    "nav.pager",
    { "aria-label": "Pages of tasks" },
    h("form", { onsubmit }, h("input", { ...box, placeholder: "Go to task", "aria-label": "Go to task" })),
    pageButton("Back", trail.length > 0 && (() => act({ from: trail.at(-1), trail: trail.slice(0, -1) }))),
    pageButton("Next", next !== null && (() => go(next))),
  );
}
