// What a job asked for, and what it used.

import { h } from "./dom.js";
import * as format from "./format.js";
import { card, prose, time } from "./parts.js";

/** A job may follow a hundred thousand others. */
const PARENTS = 20;

/** A single task has `task`, and an array may have `overview`. */
export function detailsCard(job, task, overview) {
  const fields = [
    ...jobFields(job),
    ...(task ? taskFields(task) : []),
    ...(overview ? arrayFields(job, overview) : []),
  ];
  const given = fields.filter(([, value]) => value);
  return card(
    "details",
    "Details",
    null,
    h(
      "dl",
      given.map(([label, value]) => h("div", { "data-key": label }, h("dt", label), h("dd", value))),
    ),
  );
}

export function runTime({ state, started, elapsed_seconds }) {
  if (elapsed_seconds !== null) return format.duration(elapsed_seconds);
  return state === "running" && started ? format.duration(format.secondsSince(started)) : null;
}

const moment = (timestamp) => timestamp && time(timestamp, format.moment(timestamp));

const verbatim = (text) => text && h("code", text);

const paragraphs = (texts) => texts.length > 0 && texts.map((text) => h("div", prose(text)));

const countedNote = ({ note, first, tasks }) =>
  `Task ${first}${tasks > 1 ? ` and ${format.number(tasks - 1)} more` : ""}: ${note.message}`;

function jobFields(job) {
  const needs = [
    format.count(job.cores, "core"),
    job.memory_bytes && format.bytes(job.memory_bytes),
    job.gpus && format.count(job.gpus, "GPU"),
    ...Object.entries(job.require).map(([key, value]) => `${key}=${value}`),
  ];
  const parents = job.after.slice(0, PARENTS).map((id) => [h("a", { href: `#/jobs/${id}` }, id), " "]);
  return [
    ["Command", h("pre", { tabindex: 0 }, format.command(job.command))],
    ["Directory", verbatim(job.workdir)],
    ["User", h("bdi", job.user)],
    ["Queue", job.queue],
    ["Deadline", moment(job.deadline)],
    ["Budget", job.budget && `${job.budget} credits`],
    ["Class", job.class],
    ["Reservation", job.reservation],
    ["Needs", needs.filter(Boolean).join(", ")],
    ["Array", job.array && h("div.ranges", job.array)],
    ["At once", job.at_once],
    ["Time limit", job.time_limit_seconds && format.duration(job.time_limit_seconds)],
    ["Estimate", job.estimate_seconds && format.duration(job.estimate_seconds)],
    ["Priority", job.priority],
    ["Retries", job.retries],
    [
      "After",
      parents.length > 0 && [parents, job.after.length > PARENTS && `and ${job.after.length - PARENTS} more`],
    ],
    ["Submitted", moment(job.submitted)],
    ["Ended", moment(job.ended)],
  ];
}

function taskFields(task) {
  return [
    ["Line", verbatim(task.line)],
    ["Site", task.site && `${task.site}${task.forwarded ? " (moved there)" : ""}`],
    ["Attempts", task.attempts > 1 && task.attempts],
    ["Started", moment(task.started)],
    ["Run time", runTime(task)],
    ["CPU time", task.cpu_seconds !== null && format.duration(task.cpu_seconds)],
    ["Peak memory", task.peak_memory_bytes && format.bytes(task.peak_memory_bytes)],
    ["Exit code", task.exit_code?.toString()],
    ["Results", verbatim(task.results)],
    ["Notes", paragraphs(task.notes.map((note) => note.message))],
  ];
}

function arrayFields(job, { sites, cpu_seconds, peak_memory_bytes, has_results, notes }) {
  const largest = Object.entries(sites).sort(([, a], [, b]) => b - a);
  return [
    [
      "Sites",
      format.names(
        largest.map(([site, tasks]) => `${format.number(tasks)} at ${site}`),
        8,
      ),
    ],
    ["CPU time", peak_memory_bytes !== null && `${format.duration(cpu_seconds)} in all`],
    ["Peak memory", peak_memory_bytes && `${format.bytes(peak_memory_bytes)} in the largest task`],
    ["Results", has_results && verbatim(job.results)],
    ["Notes", paragraphs(notes.map(countedNote))],
  ];
}
