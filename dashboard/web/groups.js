// The browser of groups: its filters, and the list that they give.

import { addressWith, recall, remember } from "./address.js";
import { ask, environmentsOf, explain } from "./api.js";
import { fill, h } from "./dom.js";
import { counted } from "./format.js";
import { groupLine, mean } from "./group.js";

/** @import {Group, Page} from "./api.js" */

const TYPING_PAUSE_MS = 200;
/** A search goes on by itself until it has found this many. */
const ENOUGH = 10;
/** As many as the server sorts in a page. */
const SORTED = 25;

/** @param {Record<string, string>} choices */
function options(choices) {
  return Object.entries(choices).map(([value, label]) => h("option", { value }, label));
}

/**
 * @param {string} ariaLabel
 * @param {Record<string, string>} choices
 */
function select(ariaLabel, choices = {}) {
  return h("select", { ariaLabel }, ...options(choices));
}

/**
 * @param {string} placeholder
 * @param {Partial<HTMLInputElement>} more
 */
function input(placeholder, more) {
  return h("input", { placeholder, ariaLabel: placeholder, ...more });
}

/**
 * In the address, `run` names all the runs that are shown.
 * @param {string} filter
 */
function keyOf(filter) {
  return filter === "run" ? "of" : filter;
}

/** @returns {Page} */
export function groups() {
  const filters = {
    text: input("Search prompts and replies", { type: "search" }),
    run: select("Run"),
    split: select("Split", { train: "Training", eval: "Held out" }),
    environment: select("Environment"),
    kind: select("Kind", { "": "Any group", mixed: "Mixed rewards", flat: "Flat", truncated: "Cut off", failed: "With an error" }),
    order: select("Order", { "": "Newest first", highest: "Highest reward", lowest: "Lowest reward" }),
    step: input("Step", { type: "number", min: "0" }),
    least: input("Reward ≥", { type: "number", step: "any" }),
    most: input("Reward ≤", { type: "number", step: "any" }),
  };
  const [list, note] = [h("div", "card groups"), h("p", { className: "hint", role: "status" })];
  const older = h("button", { hidden: true, onclick: () => search(next) }, "Show older");
  const newer = h("button", { hidden: true, onclick: () => search() }, "The run has moved on · refresh");
  /** @type {number | null} */
  let next = null;
  let [searches, timer, shownQuery, shownStep, runStep] = [0, 0, "", 0, 0];

  function query() {
    const valid = Object.entries(filters).filter(([, field]) => field.validity.valid);
    return Object.fromEntries(valid.map(([name, field]) => [name, field.value]));
  }

  /**
   * @param {Group} group
   * @param {Record<string, string>} asked
   */
  function line(group, { text, split }) {
    const item = { page: "item", environment: group.environment, item: String(group.number) };
    return groupLine(group, text, split === "eval" && group.number !== null ? addressWith(item) : "");
  }

  /** @param {number | null} before */
  async function search(before = null) {
    const [own, asked] = [++searches, query()];
    if (before === null) [shownQuery, shownStep, newer.hidden] = [JSON.stringify(asked), runStep, true];
    [older.hidden, note.textContent] = [true, "Searching…"];
    try {
      let cursor = before;
      /** @type {Group[]} */
      let found = [];
      do {
        const page = await ask("groups", { ...asked, before: cursor });
        if (own !== searches) return;
        found.push(...page.groups);
        if (asked.order) {
          const sign = asked.order === "lowest" ? 1 : -1;
          found = found.sort((a, b) => sign * (mean(a.rewards) - mean(b.rewards))).slice(0, SORTED);
        }
        if (cursor === null || asked.order) list.replaceChildren();
        list.append(...(asked.order ? found : page.groups).map((group) => line(group, asked)));
        next = cursor = page.next;
      } while (cursor !== null && (asked.order || found.length < ENOUGH));
      older.hidden = next === null;
      const order = asked.order ? `those with the ${asked.order} reward` : "newest first";
      const isFiltered = Object.entries(asked).some(([name, value]) => value && name !== "run" && name !== "split");
      const none = isFiltered ? "No logged group matches." : "No group has been logged. Steps on examples or pairs sample nothing.";
      note.textContent = list.hasChildNodes() ? `${counted(list.children.length, "group")}, ${order}` : none;
    } catch (error) {
      if (own === searches) note.textContent = explain(error);
    }
  }

  const form = h("div", "toolbar filters", ...Object.values(filters));
  form.oninput = () => {
    remember(Object.fromEntries(Object.entries(filters).map(([name, field]) => [keyOf(name), field.value])));
    clearTimeout(timer);
    timer = setTimeout(() => dispatchEvent(new Event("hashchange")), TYPING_PAUSE_MS);
  };

  return {
    node: h("div", "", form, h("div", "toolbar", note, newer), list, h("div", "toolbar more", older)),
    show({ runs }) {
      fill(filters.run, ...runs.map(({ name }) => h("option", { value: name }, name)));
      recall(filters.run, keyOf("run"));
      const run = runs.find(({ name }) => name === filters.run.value);
      if (!run) return;
      const names = environmentsOf(run);
      // A choice that is not offered does not filter.
      const offered = names.length < 2 ? [] : names.map((value) => h("option", { value }, value));
      fill(filters.environment, ...options({ "": "Any environment" }), ...offered);
      for (const [name, field] of Object.entries(filters)) recall(field, keyOf(name));
      [filters.run.hidden, filters.environment.hidden, runStep] = [runs.length < 2, names.length < 2, run.step];
      // A list that someone may be reading does not move by itself.
      if (JSON.stringify(query()) !== shownQuery || (runStep !== shownStep && shownStep === 0)) search();
      else newer.hidden = runStep === shownStep;
    },
  };
}
