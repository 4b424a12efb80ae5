// Shortcuts. Everything that they do can also be done with Tab and Enter.

const SHORTCUTS = {
  g: () => (location.hash = "#/"),
  j: () => (location.hash = "#/jobs"),
  "/": find,
  ArrowDown: () => step(1),
  ArrowUp: () => step(-1),
};

export function onKey(event) {
  if (event.defaultPrevented || event.ctrlKey || event.metaKey || event.altKey) return;
  const leavesSearch = event.key === "ArrowDown" && event.target.id === "name";
  if (event.target.closest("input, select, dialog") && !leavesSearch) return;
  if (SHORTCUTS[event.key]?.()) event.preventDefault();
}

function find() {
  const focus = () => document.getElementById("name")?.focus();
  if (document.getElementById("name")) {
    focus();
  } else {
    addEventListener("hashchange", focus, { once: true });
    location.hash = "#/jobs";
  }
  return true;
}

/** Returns whether the focus moved. If not, the key scrolls as usual. */
function step(by) {
  const links = [...document.querySelectorAll("a.row-link")];
  const at = links.indexOf(document.activeElement);
  const next = at >= 0 || document.activeElement.matches("h1, #name") ? links[at + by] : undefined;
  next?.focus();
  return next !== undefined;
}
