// The browser of groups: its filters, and the list that they give.

import { ask, explain } from "./api.js";
import { fill, h } from "./dom.js";
import { counted } from "./format.js";
import { groupLine } from "./group.js";

/** @import {Page} from "./api.js" */

const TYPING_PAUSE_MS = 200;
/** A search goes on by itself until it has found this many. */
const ENOUGH = 10;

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

/** @returns {Page} */
export function groups() {
  const filters = {
    text: input("Search prompts and replies", { type: "search" }),
    run: select("Run"),
    split: select("Split", { train: "Training", eval: "Held out" }),
    environment: select("Environment"),
    kind: select("Kind", { "": "Any group", mixed: "Mixed rewards", flat: "Flat", truncated: "Cut off", failed: "With an error" }),
    step: input("Step", { type: "number", min: "0" }),
    least: input("Reward ≥", { type: "number", step: "any" }),
    most: input("Reward ≤", { type: "number", step: "any" }),
  };
  const [list, note] = [h("div", "card groups"), h("p", { className: "hint", role: "status" })];
  const older = h("button", { hidden: true, onclick: () => search(next) }, "Show older");
  const newer = h("button", { hidden: true, onclick: () => search() }, "The run has moved on · refresh");
  /** @type {number | null} */
  let next = null;
  let [searches, timer, shownRun, shownStep, runStep] = [0, 0, "", 0, 0];

  /** @param {number | null} before */
  async function search(before = null) {
    const own = ++searches;
    const valid = Object.entries(filters).filter(([, field]) => field.validity.valid);
    const query = Object.fromEntries(valid.map(([name, field]) => [name, field.value]));
    if (before === null) [shownRun, shownStep, newer.hidden] = [filters.run.value, runStep, true];
    [older.hidden, note.textContent] = [true, "Searching…"];
    try {
      let [cursor, found] = [before, 0];
      do {
        const page = await ask("groups", { ...query, before: cursor });
        if (own !== searches) return;
        if (cursor === null) list.replaceChildren();
        list.append(...page.groups.map((group) => groupLine(group, query.text)));
        found += page.groups.length;
        next = cursor = page.next;
      } while (cursor !== null && found < ENOUGH);
      older.hidden = next === null;
      note.textContent = list.hasChildNodes() ? `${counted(list.children.length, "group")}, newest first` : "No logged group matches.";
    } catch (error) {
      if (own === searches) note.textContent = explain(error);
    }
  }

  const form = h("div", "toolbar filters", ...Object.values(filters));
  form.oninput = () => {
    clearTimeout(timer);
    timer = setTimeout(search, TYPING_PAUSE_MS);
  };

  return {
    node: h("div", "", form, h("div", "toolbar", note, newer), list, h("div", "toolbar more", older)),
    show({ runs }) {
      fill(filters.run, ...runs.map(({ name }) => h("option", { value: name }, name)));
      const run = runs.find(({ name }) => name === filters.run.value);
      if (!run) return;
      // Environments that joined later are not in the recipe, but their metrics name them.
      const joined = Object.keys(run.metrics).flatMap((name) => name.match(/^(.+)\/groups\/trained$/)?.[1] ?? []);
      const names = [...new Set([...Object.keys(run.recipe.envs ?? {}), ...joined])];
      fill(filters.environment, ...options({ "": "Any environment" }), ...names.map((value) => h("option", { value }, value)));
      [filters.run.hidden, filters.environment.hidden, runStep] = [runs.length < 2, names.length < 2, run.step];
      // A list that someone may be reading does not move by itself.
      if (run.name !== shownRun || (runStep !== shownStep && shownStep === 0)) search();
      else newer.hidden = runStep === shownStep;
    },
  };
}
