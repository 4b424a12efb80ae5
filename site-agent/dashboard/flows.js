// Tasks that moved, as ribbons from the sites that sent them to those that took them.

import { h, svg } from "./dom.js";
import * as format from "./format.js";
import { card, empty, table } from "./parts.js";

/** The most labels on a side. The smaller sites share the last. */
const ENDS = 7;
const LISTED = 100;
/** In pixels: all ribbons together, the thinnest, the room for a label, and the gap between two. */
const [THICKNESS, THINNEST, LABEL, GAP] = [130, 2, 20, 8];

export function flowsCard(answer, span) {
  const { flows = [], silent = [] } = answer ?? {};
  const moved = flows.reduce((sum, flow) => sum + flow.moved, 0);
  const columns = [
    ["from", "From"],
    ["to", "To"],
    ["figure", "Moved"],
    ["figure", "There now"],
  ];
  const row = ({ from, to, moved, present }) => [
    `${from} ${to}`,
    from,
    to,
    format.number(moved),
    format.number(present),
  ];
  const listed = flows.length > LISTED ? `The ${LISTED} largest flows` : "Every flow";
  return card(
    "flows",
    "Work moving between sites",
    answer && h("span.aside", `${format.count(moved, "task")} in ${span}`),
    answer &&
      flows.length === 0 &&
      empty("No task has moved. A heavy site sends waiting tasks to one with room."),
    flows.length > 0 && [
      diagram(flows),
      flows.some((flow) => flow.present > 0) && h("p.hint.aside", "Dots: tasks are there now"),
      h(
        "details",
        h("summary", `${listed} as a table`),
        table("pairs", columns, flows.slice(0, LISTED).map(row)),
      ),
    ],
    silent.length > 1 && h("p.aside", `Flows among ${format.names(silent)} are missing: they gave no count.`),
  );
}

function diagram(flows) {
  const [senders, takers] = [side(flows, "from"), side(flows, "to")];
  const ribbons = [];
  senders.forEach((from, hue) => {
    for (const to of takers) {
      const shared = flows.filter((flow) => from.sites.has(flow.from) && to.sites.has(flow.to));
      if (shared.length > 0) ribbons.push({ from, to, hue, ...sums(shared) });
    }
  });
  const all = ribbons.reduce((sum, ribbon) => sum + ribbon.weight, 0);
  const thickness = Math.min(THICKNESS, 36 * ribbons.length);
  for (const ribbon of ribbons) {
    ribbon.width = Math.max((thickness * ribbon.weight) / all, THINNEST);
    // Where it lies within the bar at each end.
    ribbon.offsets = [ribbon.from, ribbon.to].map((end) => (end.width += ribbon.width) - ribbon.width);
  }
  const height = Math.max(stack(senders, 0), stack(takers, 0));
  for (const ends of [senders, takers]) stack(ends, (height - stack(ends, 0)) / 2);
  const label = (end, hue) =>
    h(
      "div.end",
      {
        "data-key": end.name,
        class: hue !== null && `hue${hue}`,
        style: `top: ${end.top}px; height: ${end.width}px`,
      },
      h("b", { title: [...end.sites].join(", ") }, end.name),
      h("span", format.compact(end.moved)),
    );
  return h(
    "div.diagram",
    {
      style: `height: ${height}px`,
      role: "img",
      "aria-label": "Flows from senders to takers, as in the table below",
    },
    h("div.senders", senders.map(label)),
    svg("svg", { viewBox: `0 0 100 ${height}`, preserveAspectRatio: "none" }, ribbons.map(draw)),
    h(
      "div.takers",
      takers.map((end) => label(end, null)),
    ),
  );
}

/** A task that moved before the span began still shows, for as long as it is there. */
function sums(flows) {
  const sum = (pick) => flows.reduce((sum, flow) => sum + pick(flow), 0);
  return {
    moved: sum((flow) => flow.moved),
    present: sum((flow) => flow.present),
    weight: sum((flow) => Math.max(flow.moved, flow.present)),
  };
}

/** The ends on one side, by name so that they keep their places as the figures change. */
function side(flows, field) {
  const end = (name, sites) => ({
    name,
    sites,
    width: 0,
    ...sums(flows.filter((flow) => sites.has(flow[field]))),
  });
  const all = [...new Set(flows.map((flow) => flow[field]))].map((site) => end(site, new Set([site])));
  all.sort((a, b) => b.weight - a.weight);
  const rest = all.length > ENDS ? all.splice(ENDS - 1).map((end) => end.name) : [];
  all.sort((a, b) => a.name.localeCompare(b.name));
  return rest.length > 0 ? [...all, end(`${rest.length} others`, new Set(rest))] : all;
}

/** Sets each end's top, and returns the height of all. */
function stack(ends, top) {
  let at = top;
  for (const end of ends) {
    const room = Math.max(end.width, LABEL);
    end.top = at + (room - end.width) / 2;
    at += room + GAP;
  }
  return at - GAP - top;
}

function draw({ from, to, hue, width, offsets, moved, present }) {
  const [left, right] = [from.top + offsets[0], to.top + offsets[1]];
  const across = (down) => `M0 ${left + down}C50 ${left + down} 50 ${right + down} 100 ${right + down}`;
  return svg(
    "g",
    { "data-key": `${from.name} ${to.name}`, class: `hue${hue}` },
    svg(
      "title",
      `${from.name} to ${to.name}: ${format.count(moved, "task")} moved, ${format.number(present)} there now`,
    ),
    svg("path.ribbon", {
      d: `${across(0)}v${width}C50 ${right + width} 50 ${left + width} 0 ${left + width}z`,
    }),
    present > 0 && svg("path.current", { d: across(width / 2) }),
  );
}
