/**
 * About three significant digits.
 * @param {number} value
 */
export function number(value) {
  const size = Math.abs(value);
  if (size >= 1e9 || (size > 0 && size < 1e-3)) return value.toExponential(1);
  return size >= 100 ? Math.round(value).toLocaleString("en") : String(Number(value.toPrecision(3)));
}

/** @param {number} share */
export function percent(share) {
  return `${Number((100 * share).toFixed(1))}%`;
}

/** @param {number} seconds */
export function duration(seconds) {
  if (seconds < 90) return `${seconds < 10 ? number(seconds) : Math.round(seconds)} s`;
  const minutes = Math.round(seconds / 60);
  if (minutes < 90) return `${minutes} min`;
  return minutes < 48 * 60 ? `${Math.floor(minutes / 60)} h ${minutes % 60} min` : `${Math.round(minutes / 1440)} days`;
}

/**
 * @param {number} amount
 * @param {string} one
 */
export function counted(amount, one, many = `${one}s`) {
  return `${number(amount)} ${amount === 1 ? one : many}`;
}

/** @param {unknown} value */
export function plain(value) {
  return typeof value === "string" ? value : JSON.stringify(value);
}

/**
 * @param {(value: number) => string} format
 * @param {number} value
 * @param {number | null} error
 */
export function withError(format, value, error) {
  return format(value) + (error === null ? "" : ` ± ${format(Number(error.toPrecision(2)))}`);
}
