// One held-out item's replies, side by side across steps and runs.

import { recall, remember } from "./address.js";
import { ask, environmentsOf, explain } from "./api.js";
import { fill, h, runLabel } from "./dom.js";
import { number } from "./format.js";
import { conversation, facts } from "./group.js";

/** @import {Group, Page, Run} from "./api.js" */

/** Of each run, the latest. */
const MOST_REPLIES = 200;

/**
 * Oldest first.
 * @param {Run} run
 * @param {string} environment
 * @param {string} item
 */
async function repliesOf(run, environment, item) {
  /** @type {Group[]} */
  const found = [];
  /** @type {number | null} */
  let before = null;
  do {
    /** @type {{groups: Group[], next: number | null}} */
    const page = await ask("groups", { run: run.name, split: "eval", environment, number: item, before });
    found.push(...page.groups);
    before = page.next;
  } while (before !== null && found.length < MOST_REPLIES);
  return found.reverse();
}

/** @param {Group[]} groups Those of one step. */
function column(groups) {
  const reply = (/** @type {Group["replies"][0]} */ { reward, turns, details }) =>
    h(
      "div",
      "reply",
      h("span", "reward", reward === null ? "none" : number(reward)),
      h("div", "", ...conversation(turns, ""), facts(details, "")),
    );
  return h("div", "card column", h("h4", "", `Step ${number(groups[0].step)}`), ...groups.flatMap(({ replies }) => replies.map(reply)));
}

/**
 * Divides the replies wherever the prompt changes. A rollout that failed has none, and stays with its neighbours.
 * @param {Group[]} groups
 */
function byPrompt(groups) {
  /** @type {{prompt: Group["prompt"], groups: Group[]}[]} */
  const parts = [];
  for (const group of groups) {
    const asked = group.title ? [{ role: "user", text: group.title }] : [];
    const [prompt, last] = [group.prompt.length ? group.prompt : asked, parts.at(-1)];
    const isOther = prompt.length && last?.prompt.length && JSON.stringify(prompt) !== JSON.stringify(last.prompt);
    if (!last || (isOther && last.groups.at(-1)?.step !== group.step)) {
      parts.push({ prompt, groups: [group] });
      continue;
    }
    if (!last.prompt.length) last.prompt = prompt;
    last.groups.push(group);
  }
  return parts;
}

/**
 * Each run shows its own prompts, since its item of that number may be another.
 * @param {Run} run
 * @param {Group[]} all
 */
function row(run, all) {
  const parts = byPrompt(all).flatMap(({ prompt, groups }) => {
    const steps = [...new Set(groups.map(({ step }) => step))];
    const columns = steps.map((step) => column(groups.filter((group) => group.step === step)));
    return [prompt.length > 0 && h("div", "prompt", ...conversation(prompt, "")), h("div", "columns", ...columns)];
  });
  const lack = !all.length && h("p", "hint", "It has no reply to this item.");
  return h("section", "", h("div", "toolbar", h("h2", "", runLabel(run))), ...parts, lack);
}

/** @returns {Page} */
export function item() {
  const environment = h("select", { ariaLabel: "Environment" });
  const chosen = h("input", { type: "number", min: "0", ariaLabel: "Item" });
  const [form, body] = [h("div", "toolbar filters", environment, h("label", "", "Item ", chosen)), h("div")];
  /** @type {Run[]} */
  let runs = [];
  let shown = "";

  async function draw() {
    const evaluated = runs.map(({ name, metrics }) => [name, metrics["eval/unscored_items"]?.last_step]);
    const wanted = JSON.stringify([environment.value, chosen.value, evaluated]);
    if (wanted === shown || !chosen.value || !chosen.validity.valid) return;
    shown = wanted;
    const rows = runs.map(async (run) => row(run, await repliesOf(run, environment.value, chosen.value)));
    const nodes = await Promise.all(rows).catch((error) => [h("p", "hint", explain(error))]);
    if (wanted === shown) fill(body, ...nodes);
  }

  form.oninput = () => {
    remember({ environment: environment.value, item: chosen.value });
    draw();
  };

  return {
    node: h("div", "", form, body),
    show(view) {
      runs = view.runs;
      const isEvaluated = (/** @type {string} */ name) => runs.some(({ metrics }) => metrics[`${name}/eval/unscored_items`]);
      const names = [...new Set(runs.flatMap(environmentsOf))].filter(isEvaluated);
      fill(environment, ...names.map((value) => h("option", { value }, value)));
      recall(environment, "environment");
      recall(chosen, "item", "0");
      draw();
    },
  };
}
