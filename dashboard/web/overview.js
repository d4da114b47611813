// How the runs stand: figures, warnings, curves, the gate and the queue.

import { Curves } from "./curves.js";
import { arrange, fill, h, runLabel, styled, table } from "./dom.js";
import { duration, number, percent } from "./format.js";
import { SECTIONS } from "./panels.js";
import { queueCards } from "./queue.js";

/**
 * @import {Decision, Page, Run, View} from "./api.js"
 * @typedef {{metric: string, label: string, format: (value: number) => string, isNoisy?: boolean}} Figure
 */

/** @type {Figure[]} In order of merit; the first that the runs have are shown. */
const FIGURES = [
  { metric: "train/reward", label: "Reward", format: number, isNoisy: true },
  { metric: "eval/percent_correct", label: "Held-out accuracy", format: percent },
  { metric: "eval/reward", label: "Held-out reward", format: number },
  { metric: "eval/loss", label: "Held-out loss", format: number },
  { metric: "train/entropy", label: "Entropy", format: number, isNoisy: true },
  { metric: "train/loss", label: "Loss", format: number, isNoisy: true },
];

/** @param {Run[]} runs */
function figuresOf(runs) {
  return FIGURES.filter(({ metric }) => runs.some((run) => run.metrics[metric])).slice(0, 3);
}

/**
 * Now, and at the start.
 * @param {Run} run
 * @param {Figure} figure
 */
function values({ metrics }, { metric, format, isNoisy }) {
  const outline = metrics[metric];
  return outline ? (isNoisy ? [outline.recent, outline.early] : [outline.last, outline.first]).map(format) : [];
}

/** @param {Run} run */
function state({ state, silence }) {
  return h("span", `pill ${state}`, state === "quiet" ? `no step for ${duration(silence)}` : state);
}

/** @param {Run} run */
function progress({ step, metrics, state }) {
  const [share, pace] = [metrics["time/done_share"]?.last ?? 0, metrics["time/step_seconds"]?.recent ?? 0];
  const last = share ? Math.round(step / share) : 0;
  const left = pace && state === "running" ? `, about ${duration((last - step) * pace)} left` : "";
  return { share, of: last ? ` of ${number(last)}` : "", pace: pace ? duration(pace) : "", left };
}

/** @param {Run} run */
function standing(run) {
  const { share, of, pace, left } = progress(run);
  const bar = h("div", "meter", styled(h("i"), { width: percent(share) }));
  const steps = h("strong", "", number(run.step), h("small", "", of));
  const first = h("div", "card tile", h("span", "", "Step"), steps, bar, h("span", "", pace ? `${pace} a step${left}` : "Starting"));
  const tiles = figuresOf([run]).map((figure) => {
    const [now, start] = values(run, figure);
    const note = figure.isNoisy ? "Mean of the latest steps" : "Latest evaluation";
    const before = start !== now && h("small", "", ` from ${start}`);
    return h("div", "card tile", h("span", "", figure.label), h("strong", "", now, before), h("span", "", note));
  });
  const about = [run.recipe.model?.name, ...Object.keys(run.recipe.envs ?? {})].filter(Boolean).join(" · ");
  return [h("div", "title", h("h1", "", run.name), state(run), h("p", "", about)), h("div", "tiles", first, ...tiles)];
}

/** @param {Run[]} runs */
function comparison(runs) {
  const figures = figuresOf(runs);
  const row = (/** @type {Run} */ run) => {
    const { of, pace } = progress(run);
    return [runLabel(run), state(run), number(run.step) + of, ...figures.map((figure) => values(run, figure)[0]), pace];
  };
  return [table(["Run", "State", "Step", ...figures.map(({ label }) => label), "A step takes"], runs.map(row))];
}

/** @param {Run[]} runs */
function warnings(runs) {
  return runs.flatMap((run) =>
    run.warnings.map(({ title, finding, advice }) =>
      h("p", "notice warning", runs.length > 1 && runLabel(run), h("b", "", `${title}. `), `${finding} ${advice}`),
    ),
  );
}

/** @param {Run[]} runs */
function gate(runs) {
  const give = (/** @type {number} */ value, /** @type {number | null} */ error) =>
    value.toFixed(3) + (error === null ? "" : ` ± ${error.toFixed(3)}`);
  const row = (/** @type {Run} */ run, /** @type {Decision} */ one) => [
    ...(runs.length > 1 ? [runLabel(run)] : []),
    number(one.round),
    number(one.step),
    h("span", `pill ${one.decision}`, { base: "starting policy", keep: "kept", revert: "rolled back" }[one.decision]),
    give(one.score, one.score_error),
    one.decision !== "base" && (one.change > 0 ? "+" : "") + give(one.change, one.change_error),
    one.best_score.toFixed(3),
  ];
  const rows = runs.flatMap((run) => run.decisions.toReversed().map((one) => row(run, one)));
  const head = [...(runs.length > 1 ? ["Run"] : []), "Round", "Step", "Decision", "Score", "Against the best", "Best"];
  return rows.length ? [table(head, rows)] : [];
}

/**
 * @param {string} title
 * @param {Node} [controls]
 */
function section(title, controls) {
  const body = h("div", "row");
  return { body, node: h("section", "", h("div", "toolbar", h("h2", "", title), controls), body) };
}

/** @returns {Page} */
export function overview() {
  /** @type {View} */
  let view = { runs: [], queue: null };
  const [curves, top] = [new Curves(draw), h("div", "standing")];
  const charted = Object.entries(SECTIONS).map(([title, panels], at) => ({
    panels,
    ...section(title, at === 0 ? curves.controls : undefined),
  }));
  const [decisions, queue] = [section("Gate decisions"), section("Roles and queue")];
  const sections = [charted[0], decisions, ...charted.slice(1), queue];

  function draw() {
    const { runs } = view;
    const summary = runs.length > 1 ? comparison(runs) : runs.flatMap(standing);
    fill(top, ...summary, ...warnings(runs));
    for (const { body, panels } of charted) arrange(body, ...curves.nodes(panels, runs));
    fill(decisions.body, ...gate(runs));
    fill(queue.body, ...(view.queue ? queueCards(view.queue) : []));
    for (const { node, body } of sections) node.hidden = !body.hasChildNodes();
  }

  return {
    node: h("div", "", top, ...sections.map(({ node }) => node)),
    show(latest) {
      view = latest;
      draw();
    },
  };
}
