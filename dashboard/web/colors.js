// A colour stands for one run, or one environment, on every chart.

/** Each reads well on both light and dark. */
export const COLORS = ["#4f74f9", "#f08a24", "#17a884", "#d9529b", "#9168f0", "#21a9d6", "#bfa018", "#e5534b"];
/** None is among the first three of those, which tell a chart's metrics apart. */
const ENVIRONMENT_COLORS = [...COLORS.slice(3), "#7a9e2e", "#a0714f", "#7d8699"];

class Palette {
  /** @type {Map<string, string>} */
  #given = new Map();
  #colors;

  /** @param {string[]} colors */
  constructor(colors) {
    this.#colors = colors;
  }

  /**
   * A name keeps its colour for as long as it is among those shown.
   * @param {string[]} names
   */
  show(names) {
    for (const name of this.#given.keys()) if (!names.includes(name)) this.#given.delete(name);
    for (const name of names.filter((name) => !this.#given.has(name))) {
      const taken = [...this.#given.values()];
      const free = this.#colors.find((color) => !taken.includes(color));
      this.#given.set(name, free ?? this.#colors[taken.length % this.#colors.length]);
    }
  }

  /** @param {string} name */
  of(name) {
    return this.#given.get(name) ?? "transparent";
  }
}

export const runColors = new Palette(COLORS);
export const environmentColors = new Palette(ENVIRONMENT_COLORS);
