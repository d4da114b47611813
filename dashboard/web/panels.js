// Which metrics the overview draws, and how they become charts.

import { environmentsOf } from "./api.js";
import { COLORS, environmentColors } from "./colors.js";

/**
 * @import {Run} from "./api.js"
 * @import {Line, Plan} from "./chart.js"
 *
 * @typedef {object} Panel
 * @property {string} title
 * @property {string} [about]
 * @property {Record<string, string>} metrics Each one's label.
 * @property {boolean} [percent]
 * @property {boolean} [stacked]
 * @property {boolean} [byEnvironment] Also draw the metrics of these names that each environment has.
 */

/**
 * @param {string} title
 * @param {string} about
 * @param {string | Record<string, string>} metrics
 * @param {Partial<Panel>} more
 * @returns {Panel}
 */
function panel(title, about, metrics, more = {}) {
  const labelled = typeof metrics === "string" ? { [metrics]: "" } : metrics;
  return { title, about, metrics: labelled, byEnvironment: true, ...more };
}

const percent = { percent: true };

/** @type {Record<string, Panel[]>} */
export const SECTIONS = {
  Learning: [
    panel("Reward", "Mean of each step's replies", "train/reward"),
    panel("Held-out reward", "On items that are never trained on, ± one standard error", "eval/reward"),
    panel("Held-out accuracy", "Share of those items that it gets right", "eval/percent_correct", percent),
    ...[4, 16, 64].map((k) => panel(`Held-out pass@${k}`, `The chance that one of ${k} replies is right`, `eval/pass@${k}`, percent)),
    panel("Held-out loss", "On examples that are never trained on", "eval/loss"),
    panel("Preference margin", "Of chosen replies over rejected ones, in training", "train/dpo_margin"),
    panel("Held-out margin", "The same for held-out pairs, without beta", "eval/margin"),
    panel("KL from the teacher", "For each token", { "train/teacher_kl": "training", "eval/teacher_kl": "held out" }),
  ],
  Policy: [
    panel("Loss", "What the optimizer lowers; with rewards it need not fall", "train/loss"),
    panel("Entropy", "Near zero, the policy has stopped exploring", "train/entropy"),
    panel("Gradient norm", "Before clipping", "train/grad_norm"),
    panel("KL from the reference", "How far the policy has drifted", "train/kl"),
    panel("KL of a step", "How far each update moved the policy", "train/kl_pre_post_v2"),
    panel("Sampler–trainer gap", "Largest difference in a token's log-probability", "train/sampler_gap_max"),
    panel("Staleness", "Age in steps of a batch's oldest group", "train/staleness_max"),
  ],
  Replies: [
    panel("Length", "Mean tokens in a reply", {
      "train/completion_lengths": "training",
      "eval/completion_lengths": "held out",
    }),
    panel(
      "Wasted sampling",
      "Groups with equal rewards, and replies at the token limit",
      { "train/flat_share": "flat groups", "train/truncated_share": "cut off" },
      percent,
    ),
  ],
  Time: [
    panel(
      "Where the time goes",
      "Seconds of each step",
      { "time/wait_seconds": "waiting for groups", "time/update_seconds": "training", "time/publish_seconds": "publishing" },
      { stacked: true },
    ),
    panel("Throughput", "Prompt and reply tokens a second", "time/tokens_per_second"),
  ],
};

/** @param {Run[]} runs */
export function metricNames(runs) {
  return [...new Set(runs.flatMap((run) => Object.keys(run.metrics)))].sort();
}

/**
 * Within a chart, colours tell one thing apart: runs, or else environments, or else metrics.
 * @param {Panel} panel
 * @param {Run[]} runs
 * @param {string[]} names All that the runs have.
 * @returns {Omit<Plan, "isUrgent">[]}
 */
export function plans({ title, about = "", metrics, percent = false, stacked = false, byEnvironment }, runs, names) {
  const environments = [...new Set(runs.flatMap(environmentsOf))];
  environmentColors.show(environments);
  const found = Object.entries(metrics).map(([wanted, label]) => {
    // A lone environment's metrics are there under two names.
    const isLone = names.includes(wanted) && runs.every((run) => environmentsOf(run).length < 2);
    const own = byEnvironment && !isLone ? environments.filter((name) => names.includes(`${name}/${wanted}`)) : [];
    const parts = own.map((name) => ({ metric: `${name}/${wanted}`, label: name, color: environmentColors.of(name) }));
    const whole = { metric: wanted, label: parts.length ? "all" : "", color: COLORS[0] };
    return { label, isSplit: parts.length > 0, lines: names.includes(wanted) ? [whole, ...parts] : parts };
  });
  const plan = (/** @type {string} */ label, /** @type {Line[]} */ lines) =>
    lines.length ? [{ title: label ? `${title}: ${label}` : title, about, percent, stacked: stacked && runs.length === 1, lines }] : [];

  if (runs.length > 1) {
    const ofRuns = (/** @type {string} */ metric) =>
      runs.filter((run) => run.metrics[metric]).map((run) => ({ run, metric, label: run.name, color: run.color }));
    return found.flatMap(({ label, lines }) => lines.flatMap((line) => plan(`${line.label} ${label}`.trim(), ofRuns(line.metric))));
  }
  const [run] = runs;
  if (found.some(({ isSplit }) => isSplit)) {
    return found.flatMap(({ label, lines }) => plan(label, lines.map((line) => ({ ...line, run }))));
  }
  return plan("", found.flatMap(({ label, lines }, at) => lines.map(({ metric }) => ({ run, metric, label, color: COLORS[at] }))));
}
