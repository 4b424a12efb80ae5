// How this site's cores are shared between its queues.

import { h } from "./dom.js";
import * as format from "./format.js";
import { card, table } from "./parts.js";

const COLUMNS = [
  ["name", "Queue"],
  ["use", "Cores"],
  ["figure", "Running"],
  ["figure", "Quota"],
  ["figure", "Waiting"],
];

/** Nothing at a site without queues. */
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
