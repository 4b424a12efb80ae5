// Each site's load, now and over time. One small chart a site stays readable however many there are.

import { h, patch, svg } from "./dom.js";
import * as format from "./format.js";
import { card, empty } from "./parts.js";

/** As many as the agent gives the load of. */
const SHOWN = 100;
const [SLOTS, FEWEST_SLOTS] = [150, 20];
const MINUTE = 60_000;
const TICK_STEPS = [0.25, 0.5, 1, 2, 5, 15, 30, 60, 120, 180, 360].map((minutes) => minutes * MINUTE);
const LEVELS = ["light", "medium", "busy", "heavy", "over"];

export function sitesCard(status, { activity, filter, cursor }, actions, isMany) {
  const matching = status.sites.filter((site) => site.name.includes(filter));
  const [axis, traces] = [timeAxis(activity), tracesOf(activity)];
  const elections = activity.timeline.filter(({ kind, at }) => kind === "master" && axis.share(at) >= 0);
  const marks = elections.map(({ at }) => `M${axis.share(at) * axis.slots} 0v100`).join("");
  const pointer = {
    onpointermove(event) {
      const { left, width } = event.currentTarget.getBoundingClientRect();
      actions.point(axis.clamp(Math.floor(((event.clientX - left) / width) * axis.slots)));
    },
    onpointerleave: () => actions.point(null),
  };
  const row = (site) => {
    const trace = traces.get(site.name) ?? [];
    return h(
      "li",
      { "data-key": site.name, class: site.state },
      identity(site, status),
      gauge(site, activity.thresholds),
      h(
        "div.history",
        pointer,
        chart(site.name, trace, axis.slots, activity.thresholds, marks),
        h("div.readout", readout(trace, axis, cursor)),
      ),
    );
  };
  const find = { type: "search", placeholder: "Find a site", "aria-label": "Find a site" };
  return card(
    "sites",
    "Load",
    (isMany || filter) && h("input", { ...find, oninput: (event) => actions.filter(event.target.value) }),
    h("div.scale", ruler(axis, cursor, actions.point)),
    h("ul", matching.slice(0, SHOWN).map(row)),
    matching.length === 0 && empty("No site has such a name."),
    matching.length > SHOWN &&
      empty(`And ${format.number(matching.length - SHOWN)} more. Find them by name.`),
    legend(activity.thresholds),
    gpuUsers(status),
  );
}

/** Redraws only what the cursor changes, as a pointer moves it many times a second. */
export function moveCursor(page, { activity, cursor }, actions) {
  const [axis, traces] = [timeAxis(activity), tracesOf(activity)];
  patch(page.querySelector(".scale"), ruler(axis, cursor, actions.point));
  for (const row of page.querySelectorAll(".sites li")) {
    patch(row.querySelector(".readout"), readout(traces.get(row.dataset.key) ?? [], axis, cursor));
  }
}

function tracesOf(activity) {
  const skipped = blankSlots(activity);
  return new Map(activity.load.map((trace) => [trace.site, trace.load.slice(skipped)]));
}

/** Those from before the agent started are left out, so that a young record fills the charts. */
function blankSlots({ start, slot_seconds, timeline }) {
  const started = timeline.find((happening) => happening.kind === "started")?.at ?? start;
  const blank = Math.floor((Date.parse(started) - Date.parse(start)) / (slot_seconds * 1000));
  return Math.min(Math.max(blank, 0), SLOTS - FEWEST_SLOTS);
}

function readout(trace, axis, cursor) {
  return (
    cursor !== null &&
    axis.cursor(cursor, Number.isFinite(trace[cursor]) ? format.load(trace[cursor]) : "unknown")
  );
}

function identity(site, status) {
  const tags = ["master", "backup", "draining"].filter(
    (tag) => status[tag] === site.name || site.state === tag,
  );
  const kit = [
    format.count(site.cores, "core") + (site.cluster ? " of Slurm" : ""),
    site.cores > 0 && format.bytes(site.memory_bytes),
    site.gpus > 0 && format.count(site.gpus, "GPU"),
  ].filter(Boolean);
  const labels = Object.entries(site.labels).map(([key, value]) => `${key}=${value}`);
  const trip = site.round_trip_seconds && `${format.duration(site.round_trip_seconds)} round trip`;
  const title = [site.name, ...kit, site.speed && `speed ${site.speed.toFixed(2)}`, trip, ...labels].filter(
    Boolean,
  );
  return h(
    "div.who",
    { title: title.join("\n") },
    h(
      "div.name",
      h("b", site.name),
      tags.map((tag) => h("span.tag", { class: tag }, tag)),
    ),
    h("div.kit", kit.join(" · ")),
    site.cores > 0 && h("div.kit", sandbox(site)),
  );
}

function sandbox({ sandbox, cluster, refuses_jobs }) {
  if (refuses_jobs) return h("b.bad", "no sandbox: refuses your jobs");
  if (sandbox === "none") return "no sandbox";
  if (sandbox === "unknown") return "sandbox unknown";
  return `${sandbox} sandbox${cluster ? " at login" : ""}`;
}

/** A GPU that does not work has a notice instead. */
function gpuUsers({ site, unavailable_gpus }) {
  const describe = ({ program, pid, user }) => {
    const details = [pid !== null && `pid ${pid}`, user && `user ${user}`].filter(Boolean).join(", ");
    return (program ?? "an unknown program") + (details && ` (${details})`);
  };
  return unavailable_gpus
    .filter(({ fault }) => fault === null)
    .map(({ gpu, processes }) =>
      h("p.legend", `At ${site}, GPU ${gpu} is in use by ${processes.map(describe).join(", ")}.`),
    );
}

function gauge({ name, state, cores, load, level }, { light, medium, heavy }) {
  if (state === "unreachable") return h("div.gauge", h("div.reading", h("b.bad", "out of reach")));
  if (cores === 0) return h("div.gauge", h("div.reading", h("span", "runs no jobs")));
  const full = Math.min(Math.round(load * 100), 100);
  const meter = {
    role: "meter",
    "aria-label": name,
    "aria-valuenow": full,
    "aria-valuetext": `${format.load(load)}, ${level}`,
  };
  return h(
    "div.gauge",
    h("div.reading", h("b", format.load(load)), h("span", level)),
    h(
      "div.meter",
      meter,
      h("div", { class: load > 1 ? "over" : level, style: `width: ${full}%` }),
      [light, medium, heavy].map((threshold) => h("i", { style: `left: ${Math.min(threshold, 100)}%` })),
    ),
  );
}

/** In units of one slot across and one percent down. */
function chart(name, trace, slots, thresholds, marks) {
  const shapes = Object.fromEntries([...LEVELS, "unknown"].map((level) => [level, ""]));
  const first = trace.findIndex((load) => load !== null);
  trace.forEach((load, slot) => {
    if (first < 0 || slot < first) return;
    // An idle site gets a sliver, which tells it from one of which nothing is known.
    const height = load === null ? 100 : Math.max(Math.min(load * 100, 100), 4);
    shapes[levelOf(load, thresholds)] += `M${slot} 100v${-height}h1v${height}z`;
  });
  const lines = Object.values(thresholds).map((threshold) => `M0 ${100 - threshold}H${slots}`);
  const label = `Load of ${name} over time, at most ${format.load(Math.max(0, ...trace))}`;
  return svg(
    "svg",
    { viewBox: `0 0 ${slots} 100`, preserveAspectRatio: "none", role: "img", "aria-label": label },
    Object.entries(shapes).map(([level, d]) => svg(`path.${level}.area`, { d })),
    svg("path.thresholds", { d: lines.join("") }),
    svg("path.elections", { d: marks }),
  );
}

function levelOf(load, { light, medium, heavy }) {
  if (load === null) return "unknown";
  const percent = Math.round(load * 1000) / 10;
  if (percent < light) return "light";
  if (percent <= medium) return "medium";
  if (percent <= heavy) return "busy";
  return percent <= 100 ? "heavy" : "over";
}

function timeAxis(activity) {
  const [skipped, slot] = [blankSlots(activity), activity.slot_seconds * 1000];
  const [from, slots] = [Date.parse(activity.start) + skipped * slot, SLOTS - skipped];
  return {
    from,
    slots,
    length: slot * slots,
    share: (time) => (new Date(time) - from) / (slot * slots),
    clamp: (cursor) => Math.min(Math.max(cursor, 0), slots - 1),
    label: (cursor) => format.clock(from + cursor * slot, slot < MINUTE ? "second" : "minute"),
    cursor(cursor, text) {
      const style = `left: ${(100 * (cursor + 0.5)) / slots}%`;
      return h("div.cursor", { style, class: cursor > slots / 2 && "late" }, h("span", text));
    },
  };
}

/** The time axis, which is also how the keyboard reads the charts. */
function ruler(axis, cursor, point) {
  const step = TICK_STEPS.find((step) => axis.length / step <= 5);
  const zone = new Date().getTimezoneOffset() * MINUTE;
  const ticks = [];
  for (let at = Math.ceil((axis.from - zone) / step) * step + zone; axis.share(at) < 0.82; at += step) {
    const text = format.clock(at, step < MINUTE ? "second" : "minute");
    if (axis.share(at) > 0.06) ticks.push(h("span.tick", { style: `left: ${100 * axis.share(at)}%` }, text));
  }
  const at = cursor ?? axis.slots - 1;
  const moves = {
    ArrowLeft: at - 1,
    ArrowRight: at + 1,
    PageUp: at - 10,
    PageDown: at + 10,
    Home: 0,
    End: axis.slots,
  };
  const slider = {
    role: "slider",
    tabindex: 0,
    "aria-label": "Moment at which to read the charts",
    "aria-valuemax": axis.slots - 1,
    "aria-valuenow": at,
    "aria-valuetext": axis.label(at),
    onblur: () => point(null),
    onkeydown(event) {
      if (!(event.key in moves) || event.altKey) return;
      event.preventDefault();
      point(axis.clamp(moves[event.key]));
    },
  };
  return h(
    "div.ruler",
    slider,
    cursor === null ? [ticks, h("span.now", "now")] : axis.cursor(cursor, axis.label(cursor)),
  );
}

function legend({ light, medium, heavy }) {
  const keys = [
    ["light", `light, under ${light}%`],
    ["medium", `medium, to ${medium}%`],
    ["busy", `busy, to ${heavy}%`],
    ["heavy", "heavy"],
    ["over", "over 100%: jobs wait"],
    ["unknown", "out of reach"],
    ["election", "election"],
  ];
  return h(
    "p.legend",
    keys.map(([key, text]) => h("span", h("i", { class: key }), text)),
  );
}
