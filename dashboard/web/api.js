// What the server answers. See routes.rs.

/**
 * @typedef {{name: string, silence: number | null}} Listed
 * @typedef {{first: number, last: number, last_step: number, early: number, recent: number}} Outline
 * @typedef {{title: string, finding: string, advice: string}} Warning
 *
 * @typedef {object} Decision
 * @property {number} step
 * @property {number} round
 * @property {"base" | "keep" | "revert"} decision
 * @property {number} score
 * @property {number | null} score_error
 * @property {number} change
 * @property {number | null} change_error
 * @property {number} best_score
 *
 * @typedef {{step: number, key: string, from: unknown, to: unknown}} Change
 *
 * @typedef {object} Summary
 * @property {number} step
 * @property {"running" | "finished" | "stopped" | "failed" | "unknown"} state
 * @property {string} why
 * @property {number} silence Seconds since its metrics last changed.
 * @property {Record<string, Outline | undefined>} metrics
 * @property {Warning[]} warnings
 * @property {Decision[]} decisions
 * @property {number | null} best_step
 * @property {Change[]} changes
 * @property {{model?: {name?: string}, envs?: Record<string, {type?: string, supervised?: boolean}>}} recipe
 *
 * @typedef {Summary & {name: string, color: string}} Run
 * @typedef {[first: number, last: number, mean: number, error: number | null]} Point
 * @typedef {{svg: string, edges: [number, number], points: Point[][]}} Drawing
 *
 * @typedef {{role: string, text: string, calls?: string[]}} Turn
 * @typedef {{reward: number | null, turns: Turn[], details: Record<string, unknown>}} Reply
 *
 * @typedef {object} Group
 * @property {number} step
 * @property {string} environment
 * @property {number | null} number
 * @property {string} title
 * @property {number[]} rewards
 * @property {number} truncated
 * @property {string | null} error
 * @property {Turn[]} prompt
 * @property {Reply[]} replies
 *
 * @typedef {object} Status
 * @property {Record<"accepted" | "queued" | "leased" | "trained" | "dropped" | "failed_tickets", number>
 *   & {dropped_by_reason: Record<string, number>}} counts
 * @property {{number: number, step: number} | null} head
 * @property {{weights: {step: number} | null} | null} committed
 * @property {string[]} hosts
 * @property {string[]} workers
 * @property {{pool: string, url: string}[]} frozen_workers
 * @property {string[]} atropos_environments
 * @property {string} waiting_for
 *
 * @typedef {{name: string, state: string, problem: string}} Environment
 * @typedef {{status: Status, environments: Environment[]} | {problem: string}} Queue
 *
 * @typedef {object} Answers
 * @property {Listed[]} runs
 * @property {Summary} run
 * @property {Drawing} chart
 * @property {{groups: Group[], next: number | null}} groups
 * @property {Queue | null} queue
 *
 * @typedef {{runs: Run[], queue: Queue | null}} View
 * @typedef {{node: HTMLElement, show(view: View): void}} Page
 */

/** The server has answered, and said no. */
export class Refusal extends Error {}

/**
 * Leaves out parameters that are empty.
 * @template {keyof Answers} Route
 * @param {Route} route
 * @param {Record<string, string | number | boolean | null | undefined>} parameters
 * @returns {Promise<Answers[Route]>}
 */
export async function ask(route, parameters = {}) {
  const given = Object.entries(parameters).filter(([, value]) => (value ?? "") !== "");
  const query = new URLSearchParams(given.map(([name, value]) => [name, String(value)]));
  // Unlike the page's base address, this one holds no password, which fetch would refuse.
  const response = await fetch(new URL(`api/${route}?${query}`, location.origin + location.pathname));
  if (!response.ok) throw new Refusal((await response.text()) || response.statusText);
  return response.json();
}

/** @param {unknown} error */
export function explain(error) {
  return error instanceof Refusal
    ? error.message
    : "The server does not answer, so this page no longer changes. `rollcage dashboard DIR` opens a run's folder at any time.";
}

/**
 * Those that joined later are not in the recipe, but their metrics name them.
 * @param {Run} run
 */
export function environmentsOf({ metrics, recipe }) {
  const named = Object.keys(metrics).flatMap((name) => name.match(/^([^/]+)\/(groups\/trained|eval\/unscored_items)$/)?.[1] ?? []);
  return [...new Set([...Object.keys(recipe.envs ?? {}), ...named])];
}

/**
 * The standard error of a held-out metric's latest value.
 * @param {Run} run
 * @param {string} metric
 */
export function latestError({ metrics }, metric) {
  const error = metric.includes("eval/") ? metrics[metric.replace("eval/", "eval/se/")] : undefined;
  return error && error.last_step === metrics[metric]?.last_step ? error.last : null;
}
