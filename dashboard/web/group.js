// One group: a line that opens to its prompt and its replies.

import { h, styled } from "./dom.js";
import { counted, number, plain } from "./format.js";

/** @import {Group, Reply, Turn} from "./api.js" */

const MOST_MARKS = 64;
const TITLE_LENGTH = 300;

/** @param {number[]} values */
export function mean(values) {
  return values.reduce((sum, value) => sum + value, 0) / values.length;
}

/**
 * Whether training moves towards a reply or away from it.
 * @param {number | null} reward
 * @param {number[]} rewards
 */
function standing(reward, rewards) {
  if (reward === null || rewards.every((other) => other === rewards[0])) return "even";
  return reward > mean(rewards) ? "above" : "below";
}

/**
 * @param {string} text
 * @param {string} sought
 */
function marked(text, sought) {
  if (!sought) return [text];
  const parts = text.split(new RegExp(`(${sought.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i"));
  return parts.map((part, at) => (at % 2 ? h("mark", "", part) : part));
}

/**
 * @param {Turn[]} turns
 * @param {string} sought
 */
export function conversation(turns, sought) {
  const turn = (/** @type {Turn} */ { role, text, calls = [] }) =>
    h(
      "div",
      role.startsWith("tool") ? "turn tool" : "turn",
      turns.length > 1 && h("small", "", role),
      text ? h("pre", "", ...marked(text, sought)) : !calls.length && h("pre", "blank", "(empty)"),
      ...calls.map((call) => h("pre", "call", ...marked(call, sought))),
    );
  return turns.map(turn);
}

/**
 * @param {Record<string, unknown>} details
 * @param {string} sought
 */
export function facts(details, sought) {
  const shown = (/** @type {unknown} */ value) => (typeof value === "number" && value % 1 ? number(value) : plain(value));
  const fact = (/** @type {[string, unknown]} */ [name, value]) =>
    h("span", name === "error" ? "error" : "", `${name} `, h("b", "", ...marked(shown(value), sought)));
  return h("div", "details", ...Object.entries(details).map(fact));
}

/**
 * @param {Group} group
 * @param {string} sought
 * @param {string} link
 */
function contents({ prompt, replies, rewards, error }, sought, link) {
  const isShared = (/** @type {[string, unknown]} */ [name, value]) =>
    name !== "error" && replies.length > 1 && replies.every((reply) => plain(reply.details[name]) === plain(value));
  const shared = Object.fromEntries(Object.entries(replies[0].details).filter(isShared));
  const reply = (/** @type {Reply} */ { reward, turns, details }) => {
    const own = Object.fromEntries(Object.entries(details).filter(([name]) => !Object.hasOwn(shared, name)));
    const score = h("span", `reward ${standing(reward, rewards)}`, reward === null ? "none" : number(reward));
    return h("div", "reply", score, h("div", "", ...conversation(turns, sought), facts(own, sought)));
  };
  const best = replies.toSorted((a, b) => (b.reward ?? -Number.MAX_VALUE) - (a.reward ?? -Number.MAX_VALUE));
  const unlogged =
    rewards.length > replies.length &&
    `The log has ${replies.length} of its ${rewards.length} replies. To keep all, set num_rollouts_per_group_for_logging = -1.`;
  return h(
    "div",
    "contents",
    prompt.length > 0 && h("div", "", h("h4", "", "Prompt"), h("div", "prompt", ...conversation(prompt, sought))),
    h(
      "div",
      "replies",
      h("h4", "", replies.length > 1 ? "Replies, best first" : "Reply"),
      ...best.map(reply),
      facts(shared, sought),
      error !== null && !replies.some(({ details }) => details.error) && facts({ error }, sought),
      unlogged && h("p", "hint", unlogged),
      link && h("a", { className: "hint link", href: link }, "This item across steps and runs"),
    ),
  );
}

/**
 * Best first, each as tall as its place between the group's worst and best.
 * @param {number[]} rewards
 */
function marks(rewards) {
  const sorted = rewards.toSorted((a, b) => b - a);
  const [count, high, low] = [Math.min(MOST_MARKS, sorted.length), sorted[0], sorted[sorted.length - 1]];
  const mark = (/** @type {number} */ reward) =>
    styled(h("i", standing(reward, rewards)), { height: `${high > low ? 30 + (70 * (reward - low)) / (high - low) : 30}%` });
  const shown = Array.from({ length: count > 1 ? count : 0 }, (_, at) => sorted[Math.floor((at * sorted.length) / count)]);
  return h("span", { className: "marks", title: `${counted(rewards.length, "reward")}: ${shown.map(number).join(", ")}` }, ...shown.map(mark));
}

/**
 * @param {Group} group
 * @param {string} sought
 * @param {string} link To its held-out item, or empty.
 */
export function groupLine(group, sought, link) {
  const { step, environment, title, rewards, truncated, error } = group;
  const isFlat = rewards.length > 1 && standing(rewards[0], rewards) === "even";
  const summary = h(
    "summary",
    "",
    h("span", "step", `Step ${number(step)}`),
    h("span", { className: "environment", title: `Group ${group.number ?? ""} of ${environment}` }, environment),
    h("span", "asked", ...marked((title || (error ?? "")).slice(0, TITLE_LENGTH), sought)),
    h(
      "span",
      "flags",
      isFlat && h("span", "pill", "flat"),
      truncated > 0 && h("span", "pill quiet", `${truncated} cut off`),
      error !== null && h("span", "pill failed", "error"),
    ),
    marks(rewards),
    h("b", { className: "mean", title: "Mean reward" }, rewards.length ? number(mean(rewards)) : "none"),
  );
  const line = h("details", "group", summary);
  line.addEventListener("toggle", () => line.append(contents(group, sought, link)), { once: true });
  return line;
}
