// Builds and updates elements. A string only ever becomes a text node, so nothing that users wrote can be markup.

const HANDLERS = ["onclick", "oninput", "onkeydown", "onblur", "onsubmit", "onpointermove", "onpointerleave"];

/** `h("a.big", {href}, "text")`. Attributes are optional, children may nest, and null or false are left out. */
export function h(selector, ...rest) {
  return build((tag) => document.createElement(tag), selector, rest);
}

export function svg(selector, ...rest) {
  return build((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag), selector, rest);
}

/**
 * Makes `parent` hold `children` by changing as little as it can, so that focus, selection and scrolling survive
 * an update. A child with a `data-key` keeps its element when others come and go around it.
 */
export function patch(parent, ...children) {
  const old = new Map(identify([...parent.childNodes]));
  const wanted = identify(nodes(children)).map(([identity, node]) => {
    const kept = old.get(identity);
    old.delete(identity);
    return kept ? update(kept, node) : node;
  });
  old.forEach((node) => node.remove());
  let next = parent.firstChild;
  for (const node of wanted) {
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function build(create, selector, rest) {
  const [tag, ...classes] = selector.split(".");
  const element = create(tag);
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (HANDLERS.includes(name)) element[name] = value;
    else if (isPresent(value)) setAttribute(element, name, value === true ? "" : value);
  }
  if (classes.length > 0) element.setAttribute("class", [...classes, ...element.classList].join(" "));
  element.append(...nodes(rest));
  return element;
}

function isPresent(value) {
  return value !== null && value !== undefined && value !== false;
}

function nodes(children) {
  const present = children.flat(Infinity).filter(isPresent);
  return present.map((child) => (child instanceof Node ? child : document.createTextNode(child)));
}

function setAttribute(element, name, value) {
  // The page's policy forbids the style attribute, but not the style object.
  if (name === "style") element.style.cssText = value;
  else element.setAttribute(name, value);
}

/** Pairs each node with its key, or else with its kind and its place among those of that kind. */
function identify(siblings) {
  const counts = new Map();
  return siblings.map((node) => {
    const kind = `${node.nodeName} ${node.dataset?.key ?? node.classList?.[0] ?? ""}`;
    counts.set(kind, (counts.get(kind) ?? 0) + 1);
    return [`${kind} ${counts.get(kind)}`, node];
  });
}

function update(kept, fresh) {
  if (kept === fresh) return kept;
  if (kept instanceof Text) {
    if (kept.data !== fresh.data) kept.data = fresh.data;
    return kept;
  }
  for (const name of kept.getAttributeNames()) {
    // Whether a <details> is open is the reader's choice.
    if (!fresh.hasAttribute(name) && name !== "open") kept.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (kept.getAttribute(name) !== value) setAttribute(kept, name, value);
  }
  for (const name of HANDLERS) kept[name] = fresh[name];
  patch(kept, [...fresh.childNodes]);
  return kept;
}
