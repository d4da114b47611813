// How the runs stand: figures, warnings, curves, the gate and the queue.

import { latestError } from "./api.js";
import { Curves } from "./curves.js";
import { arrange, fill, h, runLabel, styled, table } from "./dom.js";
import { duration, number, percent, plain, withError } from "./format.js";
import { SECTIONS } from "./panels.js";
import { queueCards } from "./queue.js";

/**
 * @import {Change, Decision, Page, Run, View} from "./api.js"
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

const OF_SAMPLING = /(^|\/)train\/(reward|flat_share|truncated_share|staleness_max|sampler_gap_max)$/;

/**
 * Where every reply is given, as in SFT and DPO, the metrics of sampling say nothing.
 * @param {Run} run
 * @returns {Run}
 */
function withoutIdleMetrics(run) {
  const environments = Object.entries(run.recipe.envs ?? {});
  const isGiven = environments.map(([name, { type = name, supervised }]) => supervised || ["sft", "dpo"].includes(type));
  if (!isGiven.length || isGiven.includes(false)) return run;
  return { ...run, metrics: Object.fromEntries(Object.entries(run.metrics).filter(([name]) => !OF_SAMPLING.test(name))) };
}

/** @param {Run[]} runs */
function figuresOf(runs) {
  return FIGURES.filter(({ metric }) => runs.some((run) => run.metrics[metric])).slice(0, 3);
}

/**
 * Now, and at the start.
 * @param {Run} run
 * @param {Figure} figure
 */
function value(run, { metric, format, isNoisy }) {
  const outline = run.metrics[metric];
  if (!outline) return [];
  const [now, start] = isNoisy ? [outline.recent, outline.early] : [outline.last, outline.first];
  const before = format(start) !== format(now) && h("small", "", ` from ${format(start)}`);
  return [withError(format, now, latestError(run, metric)), before];
}

/**
 * What a held-out figure lacks, in words. Empty if it is whole, and of the latest evaluation.
 * @param {Run} run
 * @param {Figure} figure
 */
function shortfall({ metrics }, { metric, isNoisy }) {
  const [own, unscored] = [metrics[metric], metrics["eval/unscored_items"]];
  if (isNoisy || !own || !unscored?.last) return "";
  if (own.last_step < unscored.last_step) return `Of step ${number(own.last_step)}; the latest is incomplete`;
  return `Incomplete: ${number(unscored.last)} without a score`;
}

/**
 * Whether the gate turned down the weights that a held-out figure is of.
 * @param {Run} run
 * @param {Figure} figure
 */
function isRolledBack({ metrics, decisions }, { metric, isNoisy }) {
  return !isNoisy && decisions.some(({ step, decision }) => decision === "revert" && step === metrics[metric]?.last_step);
}

/**
 * Where a figure comes from, in words.
 * @param {Run} run
 * @param {Figure} figure
 */
function source(run, figure) {
  if (figure.isNoisy) return "Mean of the latest steps";
  const fate = isRolledBack(run, figure) ? ", since rolled back" : "";
  const best = run.best_step === null ? "" : `; the best was step ${number(run.best_step)}`;
  return `Latest evaluation${fate}${best}`;
}

/** @param {Run} run */
function state({ state, why }) {
  return h("span", { className: `pill ${state}`, title: why }, state);
}

/** @param {Run} run */
function progress({ step, metrics, state, silence }) {
  const [share, pace] = [metrics["time/done_share"]?.last ?? 0, metrics["time/step_seconds"]?.recent ?? 0];
  const last = share ? Math.round(step / share) : 0;
  const isSlow = silence > Math.max(60, 5 * pace);
  const outlook = isSlow ? `, but none for ${duration(silence)}` : `, about ${duration((last - step) * pace)} left`;
  const left = pace && state === "running" ? outlook : "";
  return { share, of: last ? ` of ${number(last)}` : "", pace: pace ? duration(pace) : "", left };
}

/** @param {Run} run */
function standing(run) {
  const { share, of, pace, left } = progress(run);
  const bar = h("div", "meter", styled(h("i"), { width: percent(share) }));
  const steps = h("strong", "", number(run.step), h("small", "", of));
  const first = h("div", "card tile", h("span", "", "Step"), steps, bar, h("span", "", pace ? `${pace} a step${left}` : "Starting"));
  const tiles = figuresOf([run]).map((figure) => {
    const lack = shortfall(run, figure);
    const note = h("span", lack && "lacking", lack || source(run, figure));
    return h("div", "card tile", h("span", "", figure.label), h("strong", "", ...value(run, figure)), note);
  });
  const about = [run.recipe.model?.name, ...Object.keys(run.recipe.envs ?? {})].filter(Boolean).join(" · ");
  return [h("div", "title", h("h1", "", run.name), state(run), h("p", "", about)), h("div", "tiles", first, ...tiles)];
}

/** @param {Run[]} runs */
function comparison(runs) {
  const figures = figuresOf(runs);
  const row = (/** @type {Run} */ run) => {
    const { of, pace } = progress(run);
    const cell = (/** @type {Figure} */ figure) => {
      const title = shortfall(run, figure);
      const lack = title && h("span", { className: "lacking", title }, " incomplete");
      const fate = isRolledBack(run, figure) && h("span", "lacking", " rolled back");
      return h("span", "", ...value(run, figure), lack, fate);
    };
    return [runLabel(run), state(run), number(run.step) + of, ...figures.map(cell), pace];
  };
  return [table(["Run", "State", "Step", ...figures.map(({ label }) => label), "A step takes"], runs.map(row))];
}

/** @param {Run[]} runs */
function endings(runs) {
  const ending = (/** @type {Run} */ run) =>
    h("p", `notice ending ${run.state === "failed" ? "" : "warning"}`, runs.length > 1 && runLabel(run), h("b", "", `${run.state}: `), run.why);
  return runs.filter(({ state, why }) => why && state !== "finished").map(ending);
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

/** @param {Run[]} runs */
function changes(runs) {
  const shown = (/** @type {unknown} */ value) => (value === null ? "not set" : plain(value));
  const row = (/** @type {Run} */ run, /** @type {Change} */ { step, key, from, to }) => [
    ...(runs.length > 1 ? [runLabel(run)] : []),
    number(step),
    key,
    shown(from),
    shown(to),
  ];
  const rows = runs.flatMap((run) => run.changes.toReversed().map((change) => row(run, change)));
  return rows.length ? [table([...(runs.length > 1 ? ["Run"] : []), "After step", "Key", "From", "To"], rows)] : [];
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
  const [decisions, changed, queue] = ["Gate decisions", "Changed settings", "Roles and queue"].map((title) => section(title));
  const sections = [charted[0], decisions, changed, ...charted.slice(1), queue];

  function draw() {
    const { runs } = view;
    const summary = runs.length > 1 ? comparison(runs) : runs.flatMap(standing);
    fill(top, ...summary, ...endings(runs), ...warnings(runs));
    // A server with a queue ends with its run, and can draw nothing after that.
    const isLastChance = view.queue !== null && runs.some(({ state }) => state !== "running");
    for (const { body, panels } of charted) arrange(body, ...curves.nodes(panels, runs, isLastChance));
    fill(decisions.body, ...gate(runs));
    fill(changed.body, ...changes(runs));
    fill(queue.body, ...(view.queue ? queueCards(view.queue) : []));
    for (const { node, body } of sections) node.hidden = !body.hasChildNodes();
  }

  return {
    node: h("div", "", top, ...sections.map(({ node }) => node)),
    show(latest) {
      view = { ...latest, runs: latest.runs.map(withoutIdleMetrics) };
      draw();
    },
  };
}
