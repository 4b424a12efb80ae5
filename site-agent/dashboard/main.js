// Signs in, and shows the page that the address names.

import { session, signIn, signOut } from "./api.js";
import { gridPage } from "./grid.js";
import { jobPage } from "./job.js";
import { jobsPage } from "./jobs.js";
import { onKey } from "./keys.js";
import { follow, live, sleep } from "./live.js";
import { drawShell, noticePage } from "./shell.js";

const RETRY_MS = 1000;
const SIGN_IN_MS = 10_000;
const HOW = "Run `gridlb dashboard` on the machine of this site's agent, and open the link that it prints.";

const page = document.getElementById("page");
/** What the token allows, while signed in. */
let access = null;
let signedIn = new AbortController();
let visit = new AbortController();

async function enter() {
  const offered = new URLSearchParams(location.hash.slice(1)).get("token");
  // At once, so that the token is neither bookmarked nor copied with the address.
  if (offered !== null) history.replaceState(null, "", "#/");
  const signal = reset();
  while (!signal.aborted) {
    try {
      const granted = await signIn(offered, AbortSignal.any([signal, AbortSignal.timeout(SIGN_IN_MS)]));
      if (!granted) return leave(offered === null ? "Sign in" : "This link is no longer valid");
      access = granted;
      follow(signal);
      return show();
    } catch {
      if (!signal.aborted) noticePage(page, "The agent does not answer", "This page keeps trying.");
      await sleep(RETRY_MS, signal);
    }
  }
}

function leave(heading) {
  reset();
  signOut();
  noticePage(page, heading, HOW);
}

function reset() {
  visit.abort();
  signedIn.abort();
  signedIn = new AbortController();
  access = null;
  frame();
  return signedIn.signal;
}

function frame() {
  drawShell(access, () => leave("You have signed out"));
}

function show() {
  visit.abort();
  visit = new AbortController();
  const [path, query] = location.hash.slice(1).split("?");
  const context = {
    page,
    signal: visit.signal,
    query: new URLSearchParams(query),
    mayChange: access.scope === "full",
  };
  const id = /^\/jobs\/([\w-]+(?:\.\d+)?)$/.exec(path)?.[1];
  page.replaceChildren();
  if (id) jobPage(context, id);
  else if (path === "/jobs") jobsPage(context);
  else gridPage(context);
  frame();
}

addEventListener("hashchange", () => {
  if (location.hash.startsWith("#token=")) return enter();
  if (!access) return;
  show();
  scrollTo(0, 0);
  // A screen reader then says where the link led, and Tab goes on from there.
  page.querySelector("h1").focus({ preventScroll: true });
});
addEventListener("keydown", (event) => access && onKey(event));
session.addEventListener("refused", () => access && leave("Your sign-in has expired or was revoked"));
live.addEventListener("status", frame);
live.addEventListener("link", frame);
enter();
