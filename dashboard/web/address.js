// All that a reader has chosen is kept in the address, so that a reload or a link shows the same.

export function address() {
  return new URLSearchParams(location.hash.slice(1));
}

/** @param {Record<string, string | string[]>} changes An empty value removes its key. */
export function addressWith(changes) {
  const changed = address();
  for (const [key, values] of Object.entries(changes)) {
    changed.delete(key);
    for (const value of [values].flat().filter(Boolean)) changed.append(key, value);
  }
  return `#${changed}`;
}

/**
 * Adds no entry to the history.
 * @param {Record<string, string>} changes
 */
export function remember(changes) {
  history.replaceState(null, "", addressWith(changes));
  dispatchEvent(new Event("addresschange"));
}

/**
 * Has a field show what the address holds, unless someone is typing in it.
 * @param {HTMLInputElement | HTMLSelectElement} field
 * @param {string} key
 */
export function recall(field, key, usual = "") {
  const value = address().get(key) ?? usual;
  if (field instanceof HTMLSelectElement) {
    field.selectedIndex = Math.max(0, [...field.options].findIndex((option) => option.value === value));
  } else if (field.value !== value && field !== document.activeElement) {
    field.value = value;
  }
}
