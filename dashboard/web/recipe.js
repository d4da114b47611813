// The runs' settings, with those that differ first.

import { fill, h, runLabel, table } from "./dom.js";
import { plain } from "./format.js";

/** @import {Page} from "./api.js" */

/**
 * @param {object} settings
 * @returns {[string, string][]}
 */
function flatten(settings, prefix = "") {
  return Object.entries(settings).flatMap(([key, value]) =>
    value?.constructor === Object ? flatten(value, `${prefix}${key}.`) : [[prefix + key, plain(value)]],
  );
}

/** @returns {Page} */
export function recipe() {
  const node = h("div", "recipe");
  return {
    node,
    show({ runs }) {
      const recipes = runs.map((run) => new Map(flatten(run.recipe)));
      const keys = [...new Set(recipes.flatMap((settings) => [...settings.keys()]))];
      const rows = keys.map((key) => [key, ...recipes.map((settings) => settings.get(key) ?? "–")]);
      const differs = (/** @type {string[]} */ row) => new Set(row.slice(1)).size > 1;
      const [different, same] = [rows.filter(differs), rows.filter((row) => !differs(row)).map((row) => row.slice(0, 2))];
      const heading = (/** @type {string} */ title) => h("div", "toolbar", h("h2", "", title));
      fill(
        node,
        ...(different.length ? [heading("What differs"), table(["Key", ...runs.map(runLabel)], different)] : []),
        ...(same.length ? [heading(runs.length > 1 ? "In common" : "Settings"), table(["Key", "Value"], same)] : []),
        runs.length > 0 && !rows.length && h("p", "empty", "There is no recipe.toml in the folder."),
      );
    },
  };
}
