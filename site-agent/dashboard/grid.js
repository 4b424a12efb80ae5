// The grid at a glance: roles, load, flows and the timeline.

import { get, search } from "./api.js";
import { h, patch } from "./dom.js";
import { flowsCard } from "./flows.js";
import * as format from "./format.js";
import { keepFresh, live } from "./live.js";
import { choice, heading, prose, refusal } from "./parts.js";
import { creditsCard, queuesCard, reservationsCard } from "./sharing.js";
import { moveCursor, sitesCard } from "./sites.js";
import { timelineCard } from "./timeline.js";

const SPANS = [
  ["5m", "5 min"],
  ["1h", "1 hour"],
  ["24h", "24 hours"],
];
const EVERY_MS = 2000;
/** With more sites than this, rows are tighter and there is a box to find one. */
const MANY = 10;

export function gridPage({ page, signal, query }) {
  document.title = "Grid · gridlb";
  const span = SPANS.find(([value]) => value === query.get("span"))?.[0] ?? "5m";
  const view = { span, filter: "", cursor: null, activity: null, flows: null, problem: null };
  const change = (changes) => {
    if (signal.aborted) return;
    Object.assign(view, changes);
    patch(page, content(view, actions));
  };
  const watch = (name, events, asked) =>
    keepFresh(signal, {
      events,
      every: EVERY_MS,
      load: async () => change({ [name]: await get(name, asked(), signal), problem: null }),
      refused: (problem) => change({ problem }),
    });
  const activity = watch("activity", ["status"], () => ({ span: view.span, site: view.filter }));
  const flows = watch("flows", [], () => ({ span: view.span }));
  for (const name of ["reservations", "credits"]) watch(name, [], () => ({}));
  const actions = {
    point(cursor) {
      if (cursor !== view.cursor && !signal.aborted)
        moveCursor(page, Object.assign(view, { cursor }), actions);
    },
    filter(text) {
      change({ filter: text.trim().toLowerCase() });
      activity.now();
    },
    span(span) {
      history.replaceState(null, "", `#/${search({ span })}`);
      change({ span });
      activity.now();
      flows.now();
    },
  };
  live.addEventListener("status", () => change({}), { signal });
  change({});
}

function content(view, actions) {
  const { status } = live;
  const title = h("div.title", heading("Grid"), choice("Look back over", SPANS, view.span, actions.span));
  if (!status || !view.activity) return [title, refusal(view.problem)];
  const isMany = status.sites.length > MANY;
  return [
    title,
    refusal(view.problem),
    status.notices.map((notice) => h("p.warning", prose(notice[0].toUpperCase() + notice.slice(1)))),
    tiles(status, view.activity.timeline),
    h(
      "div.panels",
      { class: isMany && "many" },
      sitesCard(status, view, actions, isMany),
      flowsCard(view.flows, SPANS.find(([value]) => value === view.span)[1]),
      timelineCard(view.activity.timeline),
    ),
    queuesCard(status),
    reservationsCard(view.reservations),
    creditsCard(view.credits),
  ];
}

function tiles({ master, backup, epoch, sites }, timeline) {
  const since = (kind, site) => {
    const latest = timeline.find((happening) => happening.kind === kind);
    return latest?.site === site ? `seen since ${format.moment(latest.at)}` : null;
  };
  const named = (state) => sites.filter((site) => site.state === state).map((site) => site.name);
  const [down, draining] = [named("unreachable"), named("draining")];
  const up = sites.filter((site) => site.state !== "unreachable");
  // A cluster's load is its whole partition's, and says nothing of the cores in its share.
  const own = up.filter((site) => !site.cluster);
  const cores = (share) => Math.round(own.reduce((sum, site) => sum + site.cores * share(site.load), 0));
  const [all, used, wanted] = [cores(() => 1), cores((load) => Math.min(load, 1)), cores((load) => load)];
  const outOf = (part, whole) => [format.number(part), h("small", ` of ${format.number(whole)}`)];
  const trouble = (list, what) => list.length > 0 && `${format.names(list, 1)} ${what}`;
  const noBackup = sites.length > 1 ? "no other site can serve now" : "it takes a second site";
  return h(
    "dl.tiles",
    tile(
      "master",
      "Master",
      master ?? "None",
      master ? `epoch ${epoch}` : "an election is under way",
      !master,
    ),
    tile("backup", "Backup", backup ?? "None", backup ? since("backup", backup) : master && noBackup),
    tile(
      "up",
      "Sites up",
      outOf(up.length, sites.length),
      trouble(down, "out of reach") || trouble(draining, "draining") || "all within reach",
      down.length > 0,
    ),
    tile(
      "cores",
      own.length < up.length ? "Cores busy, outside Slurm" : "Cores busy",
      outOf(used, all),
      wanted > used ? `${format.compact(wanted - used)} more wanted` : "no site is overfull",
    ),
  );
}

function tile(name, label, value, note, isTrouble) {
  return h(
    `div.${name}.card`,
    h("dt", label),
    h("dd.value", value),
    h("dd.note", { class: isTrouble && "bad" }, note),
  );
}
