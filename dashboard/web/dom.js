// Strings only ever become text nodes, so nothing from a run can be taken for markup.

/** @typedef {Node | string | null | undefined | false} Child */

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {string | Partial<HTMLElementTagNameMap[Tag]>} properties Or just the class.
 * @param {Child[]} children
 */
export function h(tag, properties = "", ...children) {
  const node = document.createElement(tag);
  if (typeof properties !== "string") Object.assign(node, properties);
  else if (properties) node.className = properties;
  node.append(...present(children));
  return node;
}

/** @param {Child[]} children */
function present(children) {
  return children.flatMap((child) => (child ? [child] : []));
}

/**
 * For nodes that are kept between updates, and must not lose their focus or their place.
 * @param {Element} parent
 * @param {Child[]} children
 */
export function arrange(parent, ...children) {
  const nodes = present(children);
  const isSame = nodes.length === parent.childNodes.length && nodes.every((node, at) => node === parent.childNodes[at]);
  if (!isSame) parent.replaceChildren(...nodes);
}

/**
 * For nodes that are built afresh. Those that have not changed stay, and so does a selection in them.
 * @param {Element} parent
 * @param {Child[]} children
 */
export function fill(parent, ...children) {
  const nodes = present(children).map((child) => (typeof child === "string" ? new Text(child) : child));
  nodes.forEach((node, at) => {
    const old = parent.childNodes[at];
    if (!old) parent.append(node);
    else if (!old.isEqualNode(node)) old.replaceWith(node);
  });
  while (parent.childNodes.length > nodes.length) parent.lastChild?.remove();
}

/**
 * @template {HTMLElement} T
 * @param {T} node
 * @param {Record<string, string | number>} properties
 */
export function styled(node, properties) {
  for (const [name, value] of Object.entries(properties)) node.style.setProperty(name, String(value));
  return node;
}

/** @param {string} color */
export function swatch(color) {
  return styled(h("i", "swatch"), { background: color });
}

/**
 * @param {Child[]} head
 * @param {Child[][]} rows
 */
export function table(head, rows) {
  const body = rows.map((cells) => h("tr", "", ...cells.map((cell) => h("td", "", cell))));
  const top = h("thead", "", h("tr", "", ...head.map((cell) => h("th", "", cell))));
  return h("div", "card scrolls", h("table", "", top, h("tbody", "", ...body)));
}

/** @param {{name: string, color: string}} run */
export function runLabel({ name, color }) {
  return h("span", "run-label", swatch(color), name);
}
