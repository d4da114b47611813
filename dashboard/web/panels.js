// Which metrics the overview draws, and how they become charts.

/**
 * @import {Run} from "./api.js"
 * @import {Plan} from "./chart.js"
 *
 * @typedef {object} Panel
 * @property {string} title
 * @property {string} [about]
 * @property {Record<string, string>} metrics Each one's label.
 * @property {boolean} [percent]
 * @property {boolean} [stacked]
 * @property {boolean} [byEnvironment] Also draw the metrics of these names that each environment has.
 */

/** Each reads well on both light and dark. */
export const COLORS = ["#4f74f9", "#f08a24", "#17a884", "#d9529b", "#9168f0", "#21a9d6", "#bfa018", "#e5534b"];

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

/** @param {Run} run */
function hasOneEnvironment(run) {
  return Object.keys(run.metrics).filter((name) => name.endsWith("/groups/trained")).length < 2;
}

const percent = { percent: true };

/** @type {Record<string, Panel[]>} */
export const SECTIONS = {
  Learning: [
    panel("Reward", "Mean of each step's replies", "train/reward"),
    panel("Held-out reward", "On items that are never trained on", "eval/reward"),
    panel("Held-out accuracy", "Share of those items answered correctly", "eval/percent_correct", percent),
    panel("Held-out loss", "On examples that are never trained on", "eval/loss"),
    panel("KL from the teacher", "For each token", { "train/teacher_kl": "training", "eval/teacher_kl": "held out" }),
  ],
  Policy: [
    panel("Loss", "Under RL it need not fall", "train/loss"),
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
 * One run has a panel's metrics in one chart. Several runs have a chart for each metric.
 * @param {Panel} panel
 * @param {Run[]} runs
 * @param {string[]} names All that the runs have.
 * @returns {Plan[]}
 */
export function plans({ title, about = "", metrics, percent = false, stacked = false, byEnvironment }, runs, names) {
  const found = Object.entries(metrics).flatMap(([wanted, label]) => {
    const named = byEnvironment ? names.filter((name) => name.endsWith(`/${wanted}`)) : [];
    // A lone environment's metrics are there under two names.
    const own = names.includes(wanted) && runs.every(hasOneEnvironment) ? [] : named;
    const whole = { metric: wanted, label: label || (own.length ? "all" : "") };
    const parts = own.map((metric) => ({ metric, label: `${metric.slice(0, -wanted.length - 1)} ${label}`.trim() }));
    return names.includes(wanted) ? [whole, ...parts] : parts;
  });
  if (runs.length === 1) {
    const lines = found.map((line, at) => ({ ...line, run: runs[0], color: COLORS[at % COLORS.length] }));
    return lines.length ? [{ title, about, percent, stacked, lines }] : [];
  }
  return found.map(({ metric, label }) => ({
    title: label ? `${title}: ${label}` : title,
    about,
    percent,
    stacked: false,
    lines: runs.filter((run) => run.metrics[metric]).map((run) => ({ run, metric, label: run.name, color: run.color })),
  }));
}
