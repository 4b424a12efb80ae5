// What surrounds every page: the bar, and the warning that the agent is lost.

import { h, patch } from "./dom.js";
import * as format from "./format.js";
import { live } from "./live.js";
import { heading, prose } from "./parts.js";

/** `access` is null unless signed in. */
export function drawShell(access, signOut) {
  const lostAt = access && live.lostAt;
  const site = access && live.status?.site;
  const inJobs = location.hash.startsWith("#/jobs");
  const tab = (href, label, isCurrent) => h("a", { href, "aria-current": isCurrent && "page" }, label);
  patch(
    document.getElementById("bar"),
    h(
      "span.brand",
      h("img", { src: "assets/icon.svg", alt: "" }),
      h("b", "gridlb"),
      site && h("span.here", site),
    ),
    access && [
      h("nav", { "aria-label": "Pages" }, tab("#/", "Grid", !inJobs), tab("#/jobs", "Jobs", inJobs)),
      access.scope !== "full" && h("span.tag.scope", "read-only"),
      h(
        "span.link",
        { class: lostAt ? "off" : site && "on" },
        lostAt ? "Offline" : site ? "Live" : "Connecting",
      ),
      h("button.plain", { onclick: signOut }, "Sign out"),
    ],
  );
  patch(document.getElementById("outage"), lostAt && outage(site, lostAt));
  document.body.classList.toggle("stale", Boolean(lostAt));
  document.getElementById("keys").hidden = !access;
}

export function noticePage(page, title, text) {
  document.title = "gridlb";
  patch(page, h("section.card.notice", heading(title), h("p", prose(text))));
}

function outage(site, since) {
  const agent = site ? `the agent of ${site}` : "the agent";
  const advice =
    "Running jobs carry on, and this page keeps trying. If the agent is up and this lasts, run `gridlb dashboard` again.";
  return h(
    "p",
    h("b", `Lost contact with ${agent} at ${format.moment(since)}. `),
    prose(live.refusal ?? advice),
  );
}
