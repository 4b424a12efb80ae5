// How this site is shared: its queues, reservations and credits. Each card shows only if there are any.

import { h } from "./dom.js";
import * as format from "./format.js";
import { card, table, time } from "./parts.js";

const COLUMNS = [
  ["name", "Queue"],
  ["use", "Cores"],
  ["figure", "Running"],
  ["figure", "Quota"],
  ["figure", "Waiting"],
];

export function queuesCard({ site, sites, queues }) {
  if (queues.length === 0) return null;
  const cores = sites.find(({ name }) => name === site)?.cores || 1;
  const row = (queue) => [
    queue.name,
    [h("b", queue.name), h("small", terms(queue, cores))],
    h(
      "div.share",
      { "aria-hidden": "true" },
      h("i.held", { style: `width: ${(100 * queue.running_cores) / cores}%` }),
      h("i.quota", { style: `left: ${queue.quota_percent}%` }),
    ),
    [
      format.number(queue.running_cores),
      queue.suspended_cores > 0 && h("small", `${format.number(queue.suspended_cores)} suspended`),
    ],
    `${queue.quota_percent}%`,
    format.compact(queue.waiting_cores),
  ];
  return card("queues", `Queues at ${site}`, null, table("shares", COLUMNS, queues.map(row)));
}

function terms({ name, policy, shareable, limit_cores: limit }, cores) {
  const parts = [name !== "guests" && policy, !shareable && "never lends", limit < cores && `at most ${limit}`];
  return parts.filter(Boolean).join(", ");
}

export function reservationsCard(found) {
  const current = found?.reservations.filter(({ state }) => state === "booked" || state === "active") ?? [];
  if (current.length === 0) return null;
  const columns = [
    ["name", "Reservation"],
    ["when", "When"],
    ["figure", "Cores"],
  ];
  const row = ({ id, user, state, start, end, cores, sites }) => [
    id,
    [h("b", id), h("small", h("bdi", user))],
    [time(start, format.moment(start)), " to ", time(end, format.moment(end)), h("small", state)],
    [format.number(cores), h("small", `at ${sites.join(", ")}`)],
  ];
  return card("reservations", "Reservations", null, table("shares", columns, current.map(row)));
}

export function creditsCard(ledger) {
  if (!ledger?.accounts.length) return null;
  const columns = [
    ["name", "Account"],
    ["figure", "Spent"],
    ["figure", "Balance"],
  ];
  const row = ({ name, spent, balance }) => {
    const last = ledger.entries.find(({ account, job }) => account === name && job);
    const note = last && h("small", `${(-last.credits).toFixed(2)} by ${last.job}, its latest job`);
    return [name, [h("b", h("bdi", name)), note], spent.toFixed(2), balance.toFixed(2)];
  };
  return card("credits", "Credits", null, table("shares", columns, ledger.accounts.map(row)));
}
