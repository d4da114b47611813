// A page's charts, which share their steps and their smoothing; and the page of all metrics.

import { address, recall, remember } from "./address.js";
import { Chart } from "./chart.js";
import { arrange, h } from "./dom.js";
import { counted, number } from "./format.js";
import { metricNames, plans } from "./panels.js";

/**
 * @import {Page, Run} from "./api.js"
 * @import {Panel} from "./panels.js"
 */

export class Curves {
  /** @type {Map<string, Chart>} */
  #charts = new Map();
  #redraw;
  #smoothing = h("input", { type: "range", min: "0", max: "1", step: "0.1", value: "0.5" });
  #hint = h("span", "hint", "Drag across a chart to zoom");
  #reset = h("button", { hidden: true, onclick: () => this.#zoom() });
  controls = h("div", "controls", this.#hint, this.#reset, h("label", "", "Smoothing", this.#smoothing));

  /** @param {() => void} redraw */
  constructor(redraw) {
    this.#redraw = redraw;
    this.#smoothing.oninput = () => {
      remember({ smoothing: this.#smoothing.value });
      redraw();
    };
  }

  /** @param {[number, number]} [steps] */
  #zoom(steps) {
    remember({ zoom: steps?.join("-") ?? "" });
    this.#redraw();
  }

  /** Sets the controls from the address, and gives the steps that it zooms to. */
  #recall() {
    const steps = address().get("zoom")?.match(/^(\d{1,9})-(\d{1,9})$/)?.slice(1).map(Number);
    recall(this.#smoothing, "smoothing", "0.5");
    this.#reset.hidden = !steps;
    this.#hint.hidden = !!steps;
    this.#reset.textContent = `Steps ${steps?.map(number).join(" to ")} · show all`;
    return steps;
  }

  /**
   * @param {Panel[]} panels
   * @param {Run[]} runs
   * @param {boolean} isUrgent Draw them even if they are out of sight.
   */
  nodes(panels, runs, isUrgent = false) {
    const [from, to] = this.#recall() ?? [0, Math.max(1, ...runs.map((run) => run.step))];
    const names = metricNames(runs);
    return panels
      .flatMap((panel) => plans(panel, runs, names))
      .map((plan) => {
        const chart = this.#charts.get(plan.title) ?? new Chart((steps) => this.#zoom(steps));
        this.#charts.set(plan.title, chart);
        chart.show({ ...plan, isUrgent }, { from, to, smoothing: this.#smoothing.valueAsNumber });
        return chart.node;
      });
  }
}

/** @returns {Page} */
export function allMetrics() {
  /** @type {Run[]} */
  let runs = [];
  const filter = h("input", { type: "search", placeholder: "Filter by name", ariaLabel: "Filter by name" });
  filter.oninput = () => {
    remember({ metric: filter.value });
    draw();
  };
  const [curves, grid, count] = [new Curves(draw), h("div", "grid"), h("span", "hint")];

  function draw() {
    recall(filter, "metric");
    const words = filter.value.toLowerCase().split(/\s+/);
    const names = metricNames(runs).filter((name) => words.every((word) => name.toLowerCase().includes(word)));
    count.textContent = counted(names.length, "metric");
    arrange(grid, ...curves.nodes(names.map((name) => ({ title: name, metrics: { [name]: "" } })), runs));
  }

  return {
    node: h("div", "", h("div", "toolbar", filter, count, curves.controls), grid),
    show(view) {
      runs = view.runs;
      draw();
    },
  };
}
