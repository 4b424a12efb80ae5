// Elections, failures and changes of membership, newest first.

import { h } from "./dom.js";
import * as format from "./format.js";
import { card, time } from "./parts.js";

/** Sites to which the same happened within this time share a line. */
const TOGETHER_MS = 5000;
const SHARED = ["joined", "removed", "unreachable", "returned", "draining", "resumed"];

const SENTENCES = {
  started: "started its agent",
  master: "is master",
  master_lost: "stopped answering as master",
  backup: "is backup",
  joined: "joined the grid",
  removed: "left the grid for good",
  unreachable: "went out of reach",
  returned: "came back",
  draining: "began to drain",
  resumed: "resumed",
};

export function timelineCard(timeline) {
  const list = h("ol", { tabindex: 0, "aria-label": "Newest first" }, lines(timeline).map(item));
  return card("timeline", "Timeline", null, list);
}

/** Newest first, as `timeline` is. */
function lines(timeline) {
  const lines = [];
  let master = null;
  for (const { at, kind, site, epoch } of timeline.toReversed()) {
    const last = lines.at(-1);
    const isSoon = last && new Date(at) - new Date(last.at) < TOGETHER_MS;
    if (isSoon && last.kind === kind && SHARED.includes(kind)) {
      last.sites.push(site);
    } else if (isSoon && last.kind === "master_lost" && kind === "unreachable" && last.sites[0] === site) {
      last.kind = kind;
    } else {
      lines.push({
        at,
        kind,
        epoch,
        sites: [site],
        from: kind === "master" && master !== site ? master : null,
      });
    }
    if (kind === "master") master = site;
  }
  return lines.reverse();
}

function item({ at, kind, epoch, sites, from }) {
  return h(
    "li",
    { "data-key": `${at} ${kind} ${sites[0]}`, class: kind },
    time(at, format.moment(at)),
    h(
      "p",
      h("b", { title: sites.join(", ") }, format.names(sites.toSorted())),
      ` ${from ? `took over from ${from}` : SENTENCES[kind]}`,
      kind === "master" && [" ", h("span.aside", `(epoch ${epoch})`)],
    ),
  );
}
