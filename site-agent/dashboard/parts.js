// Small pieces that several pages use.

import { h } from "./dom.js";
import * as format from "./format.js";

/** In the order in which a progress bar fills. */
export const STATES = [
  "succeeded",
  "failed",
  "lost",
  "cancelled",
  "unreachable",
  "running",
  "suspended",
  "pending",
];

export const total = (counts) => STATES.reduce((sum, state) => sum + counts[state], 0);

export const ended = (counts) => counts.succeeded + counts.failed + counts.lost + counts.cancelled;

export const heading = (...text) => h("h1", { tabindex: -1 }, text);

export const badge = (state) => h("span.badge", { class: state }, state);

export const empty = (text) => h("p.empty", prose(text));

export const refusal = (problem) => problem && h("p.refusal", { role: "alert" }, prose(problem.message));

/** The agent's sentences put commands between backticks. */
export function prose(text) {
  return text.split(/`(gridlb [^`]*)`/).map((part, at) => (at % 2 ? h("code", part) : part));
}

export function time(timestamp, text) {
  return h("time", { datetime: timestamp, title: new Date(timestamp).toLocaleString() }, text);
}

export function card(name, title, tools, ...body) {
  return h(`section.${name}.card`, { "aria-label": title }, h("header", h("h2", title), tools), body);
}

/** A row of buttons, of which one is chosen. `options` are pairs of a value and its label. */
export function choice(label, options, chosen, choose) {
  const button = ([value, text]) =>
    h(
      "button",
      { "data-key": value, "aria-pressed": String(value === chosen), onclick: () => choose(value) },
      text,
    );
  return h("div.choice", { role: "group", "aria-label": label }, options.map(button));
}

/** Stays focusable when it has nothing to do, so that the keyboard does not lose its place on the last page. */
export function pageButton(label, action) {
  return h("button", { "aria-disabled": String(!action), onclick: action || null }, label);
}

export function progress(counts) {
  const present = STATES.filter((state) => counts[state] > 0);
  const label = present.map((state) => `${format.number(counts[state])} ${state}`).join(", ");
  const part = (state) =>
    h("i", { class: state, style: `flex-grow: ${(100 * counts[state]) / total(counts)}` });
  return h("div.progress", { role: "img", "aria-label": label, title: label }, present.map(part));
}

/** `columns` are pairs of a class and a heading. Each row has a key, and a cell for each column. */
export function table(name, columns, rows) {
  const cells = (row) => row.map((cell, at) => h("td", { class: columns[at][0] }, cell));
  return h(
    `table.${name}`,
    h(
      "thead",
      h(
        "tr",
        columns.map(([kind, text]) => h("th", { class: kind, scope: "col" }, text)),
      ),
    ),
    h(
      "tbody",
      rows.map(([key, ...row]) => h("tr", { "data-key": key }, cells(row))),
    ),
  );
}
