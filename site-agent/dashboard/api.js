// Calls the agent. The token goes in a header and never in a cookie, so no other origin's request can carry it.

const STORED = "gridlb-token";

/** The agent gave no answer, or only a part of one. */
export class Outage extends Error {}

/** The agent's refusal, in its own words. */
export class Problem extends Error {
  constructor({ kind, message }) {
    super(message);
    this.kind = kind;
  }
}

/** Sends `refused` when the agent no longer takes the token. */
export const session = new EventTarget();

let token = null;

/** Tries the token of a link, and then the stored one. Returns what it allows, or null if neither is good. */
export async function signIn(offered, signal) {
  for (const candidate of [offered, storage((store) => store.getItem(STORED))]) {
    if (!/^[!-~]+$/.test(candidate ?? "")) continue;
    const response = await send("me", { signal }, candidate);
    if (response.status === 401) continue;
    const access = await json(await checked(response));
    token = candidate;
    storage((store) => store.setItem(STORED, token));
    return access;
  }
  return null;
}

export function signOut() {
  // Another tab may have stored a newer one.
  storage((store) => store.getItem(STORED) === token && store.removeItem(STORED));
  token = null;
}

/** The response, with its body unread. */
export async function open(path, query, options) {
  const used = token;
  const response = await send(path + search(query), options, used);
  if (response.status === 401 && used === token) session.dispatchEvent(new Event("refused"));
  return checked(response);
}

export async function get(path, query, signal) {
  return json(await open(path, query, { signal }));
}

export async function post(path, query = {}) {
  return json(await open(path, query, { method: "POST" }));
}

/** Each piece of a body, as it arrives. */
export async function* pieces(response) {
  const reader = response.body.getReader();
  try {
    for (let piece = await reader.read(); !piece.done; piece = await reader.read()) yield piece.value;
  } finally {
    reader.cancel().catch(() => {});
  }
}

/** A query string, without the values that are empty. */
export function search(query) {
  const text = new URLSearchParams(
    Object.entries(query).filter(([, value]) => (value ?? "") !== ""),
  ).toString();
  return text && `?${text}`;
}

function send(path, options, bearer) {
  const headers = { Authorization: `Bearer ${bearer}` };
  return fetch(`api/v1/${path}`, { ...options, headers, cache: "no-store", redirect: "error" }).catch(outage);
}

function json(response) {
  return response.json().catch(outage);
}

function outage(cause) {
  throw new Outage("the agent did not answer", { cause });
}

async function checked(response) {
  if (response.ok) return response;
  // An answer that is not JSON comes from a proxy, which could not reach the agent either.
  throw new Problem(await json(response));
}

/** A browser may refuse to store anything. The token then lasts as long as the page. */
function storage(use) {
  try {
    return use(localStorage);
  } catch {
    return null;
  }
}
