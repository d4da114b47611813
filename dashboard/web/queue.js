// The rollout server: who has joined it, and where its groups are.

import { COLORS } from "./colors.js";
import { h, styled, swatch } from "./dom.js";
import { counted, number } from "./format.js";

/**
 * @import {Environment, Queue, Status} from "./api.js"
 * @import {Child} from "./dom.js"
 */

/** @param {[string, ...Child[]][]} facts */
function list(facts) {
  return h("dl", "", ...facts.flatMap(([name, ...value]) => [h("dt", "", name), h("dd", "", ...value)]));
}

/** @param {Status} status */
function groups({ counts, waiting_for, head, committed }) {
  const parts = /** @type {const} */ (["trained", "leased", "queued", "dropped"]).map((name, at) => ({
    name,
    count: counts[name],
    color: COLORS[[2, 0, 5, 1][at]],
  }));
  const bar = parts.map(({ count, color }) => styled(h("i"), { "flex-grow": count, background: color }));
  const legend = parts.map(({ name, count, color }) => h("span", "", swatch(color), name, h("b", "", number(count))));
  const reasons = Object.entries(counts.dropped_by_reason).map(([why, count]) => `${why} ${number(count)}`);
  return h(
    "div",
    "card facts",
    h("h3", "", `${counted(counts.accepted, "group")} accepted`),
    h("div", "meter thick", ...bar),
    h("div", "legend", ...legend),
    list([
      ["Waiting for", waiting_for],
      ["Weights", head ? `version ${number(head.number)}, of step ${number(head.step)}` : "none yet"],
      ["Checkpoint", committed ? `step ${number(committed.weights?.step ?? 0)}` : "none yet"],
      ["Dropped as", reasons.join(", ") || "none"],
      ["Failed tickets", number(counts.failed_tickets)],
    ]),
  );
}

/**
 * @param {Status} status
 * @param {Environment[]} environments
 */
function roles({ workers, hosts, frozen_workers, atropos_environments }, environments) {
  const lines = (/** @type {string[]} */ names) => names.map((name) => h("div", "", name));
  const needed = (/** @type {string[]} */ names) => (names.length ? lines(names) : [h("span", "pill silent", "none")]);
  const environment = (/** @type {Environment} */ { name, state, problem }) =>
    h("div", "", `${name} `, h("span", `pill ${state}`, state), problem && h("p", "", problem));
  /** @type {[string, ...Child[]][]} */
  const facts = [
    ["Environments", ...environments.map(environment)],
    ["Environment hosts", ...needed(hosts)],
    ["Inference workers", ...needed(workers)],
    ["Frozen models", ...lines(frozen_workers.map(({ pool, url }) => `${pool} at ${url}`))],
    ["From Atropos", ...lines(atropos_environments)],
  ];
  return h("div", "card facts", h("h3", "", "Roles"), list(facts.filter((fact) => fact.length > 1)));
}

/** @param {Queue} queue */
export function queueCards(queue) {
  return "problem" in queue ? [h("p", "notice", queue.problem)] : [groups(queue.status), roles(queue.status, queue.environments)];
}
