// One chart. The server draws it; this adds the legend, the values under the pointer, and zooming.

import { ask, latestError } from "./api.js";
import { fill, h, styled, swatch } from "./dom.js";
import { number, percent, withError } from "./format.js";

/**
 * @import {Drawing, Point, Run} from "./api.js"
 * @typedef {{run: Run, metric: string, label: string, color: string}} Line
 * @typedef {{title: string, about: string, percent: boolean, stacked: boolean, isUrgent: boolean, lines: Line[]}} Plan
 * @typedef {{from: number, to: number, smoothing: number}} Frame
 */

/** A drag of fewer pixels is a click. */
const LEAST_DRAG = 8;

/** @param {string} color */
function channels(color) {
  return [1, 3, 5].map((at) => parseInt(color.slice(at, at + 2), 16));
}

/** @param {Point} point */
function stepsOf([first, last]) {
  return first === last ? `Step ${number(first)}` : `Mean of steps ${number(first)} to ${number(last)}`;
}

export class Chart {
  #caption = h("figcaption");
  #legend = h("div", "legend");
  #picture = h("div", { className: "picture", role: "img" });
  #overlay = h("div", "overlay");
  #plot = h("div", "plot", this.#picture, this.#overlay);
  node = h("figure", "card chart", this.#caption, this.#plot, this.#legend);

  /** @type {{plan: Plan, frame: Frame} | undefined} */
  #wanted;
  /** @type {{plan: Plan, frame: Frame, drawing: Drawing, key: string} | undefined} */
  #drawn;
  /** @type {number | undefined} */
  #dragStart;
  #isNear = false;
  #isAsking = false;

  /** @param {(steps?: [number, number]) => void} zoom */
  constructor(zoom) {
    const notice = (/** @type {IntersectionObserverEntry[]} */ entries) => {
      this.#isNear = entries[entries.length - 1].isIntersecting;
      this.#draw();
    };
    new IntersectionObserver(notice, { rootMargin: "400px" }).observe(this.node);
    new ResizeObserver(() => this.#draw()).observe(this.#plot);
    this.#plot.onpointermove = (event) => this.#point(event.offsetX);
    this.#plot.onpointerleave = this.#plot.onpointercancel = () => {
      this.#dragStart = undefined;
      fill(this.#overlay);
    };
    this.#plot.onpointerdown = (event) => {
      this.#dragStart = event.offsetX;
      this.#plot.setPointerCapture(event.pointerId);
      this.#point(event.offsetX);
    };
    this.#plot.onpointerup = ({ offsetX }) => {
      const ends = [this.#dragStart ?? offsetX, offsetX].sort((a, b) => a - b);
      const [from, to] = ends.map((x) => Math.round(this.#stepAt(x)));
      this.#dragStart = undefined;
      if (ends[1] - ends[0] < LEAST_DRAG || from === to) return;
      fill(this.#overlay);
      zoom([from, to]);
    };
    this.#plot.ondblclick = () => zoom();
  }

  /**
   * @param {Plan} plan
   * @param {Frame} frame
   */
  show(plan, frame) {
    this.#wanted = { plan, frame };
    const { title, about, lines } = plan;
    const last = (/** @type {Line} */ { run, metric }) =>
      withError(plan.percent ? percent : number, run.metrics[metric]?.last ?? NaN, latestError(run, metric));
    const isPlain = lines.length === 1 && !lines[0].label;
    const heading = h("h3", { title: [...new Set(lines.map((line) => line.metric))].join("\n") }, title);
    fill(this.#caption, heading, isPlain && h("b", { title: "The latest value" }, last(lines[0])), about && h("p", "", about));
    const entry = (/** @type {Line} */ line) => h("span", "", swatch(line.color), line.label, h("b", "", last(line)));
    fill(this.#legend, ...(isPlain ? [] : lines.map(entry)));
    this.#picture.ariaLabel = `${title} by step`;
    this.#draw();
  }

  async #draw() {
    const { clientWidth: width, clientHeight: height } = this.#plot;
    if (!this.#wanted || !(this.#isNear || this.#wanted.plan.isUrgent) || this.#isAsking || !width) return;
    const { plan, frame } = this.#wanted;
    const lines = JSON.stringify(plan.lines.map(({ run, metric, color }) => [run.name, metric, channels(color)]));
    const request = { lines, width, height, ...frame, percent: plan.percent, stacked: plan.stacked };
    const key = JSON.stringify([request, plan.lines.map(({ run, metric }) => [run.step, run.metrics[metric]])]);
    if (key === this.#drawn?.key) return;
    this.#isAsking = true;
    // The page as a whole says what is wrong, and its next update tries again.
    const drawing = await ask("chart", request).catch(() => undefined);
    this.#isAsking = false;
    if (!drawing) return;
    this.#drawn = { plan, frame, drawing, key };
    // The drawing holds numbers and no text from a run.
    this.#picture.replaceChildren(new DOMParser().parseFromString(drawing.svg, "image/svg+xml").documentElement);
    this.#draw();
  }

  /** The first and the last step, and their places in pixels. */
  #axis() {
    const { from, to } = this.#drawn?.frame ?? { from: 0, to: 1 };
    const [left, right] = (this.#drawn?.drawing.edges ?? [0, 1]).map((share) => share * this.#plot.clientWidth);
    return { from, to, left, right };
  }

  /** @param {number} x */
  #stepAt(x) {
    const { from, to, left, right } = this.#axis();
    return from + (to - from) * Math.min(1, Math.max(0, (x - left) / (right - left)));
  }

  /** @param {number} x */
  #point(x) {
    if (!this.#drawn) return;
    const [{ plan, drawing }, { from, to, left, right }, step] = [this.#drawn, this.#axis(), this.#stepAt(x)];
    const place = (/** @type {number} */ at) => left + ((at - from) / (to - from)) * (right - left);
    if (this.#dragStart !== undefined && Math.abs(x - this.#dragStart) >= LEAST_DRAG) {
      const [start, end] = [place(this.#stepAt(this.#dragStart)), place(step)].sort((a, b) => a - b);
      return fill(this.#overlay, styled(h("div", "selection"), { left: `${start}px`, width: `${end - start}px` }));
    }
    const middle = (/** @type {Point} */ [first, last]) => (first + last) / 2;
    const nearest = (/** @type {Point[]} */ points) =>
      points.reduce((best, point) => (Math.abs(middle(point) - step) <= Math.abs(middle(best) - step) ? point : best));
    const found = drawing.points.flatMap((points, at) => (points.length ? [{ ...plan.lines[at], point: nearest(points) }] : []));
    if (!found.length) return;
    const shown = nearest(found.map(({ point }) => point));
    const rows = found.map(({ color, label, point }) => {
      const elsewhere = stepsOf(point) !== stepsOf(shown) && h("small", "", stepsOf(point).toLowerCase());
      const value = withError(plan.percent ? percent : number, point[2], point[3]);
      return h("div", "", swatch(color), label, elsewhere, h("b", "", value));
    });
    const [at, width] = [place(middle(shown)), this.#plot.clientWidth];
    const side = at < width / 2 ? "left" : "right";
    const tip = styled(h("div", "tip", h("small", "", stepsOf(shown)), ...rows), {
      [side]: `${(side === "left" ? at : width - at) + 10}px`,
    });
    fill(this.#overlay, styled(h("div", "cursor"), { left: `${at}px` }), tip);
  }
}
