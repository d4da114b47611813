// Chooses the runs and the page, both kept in the address, and keeps them up to date.

import { ask, explain } from "./api.js";
import { allMetrics } from "./curves.js";
import { arrange, fill, h, swatch } from "./dom.js";
import { groups } from "./groups.js";
import { overview } from "./overview.js";
import { COLORS } from "./panels.js";
import { recipe } from "./recipe.js";

/** @import {Listed, View} from "./api.js" */

const PAUSE_MS = 1000;
/** Unless the address names some, this many of the latest runs are shown. */
const SHOWN_AT_FIRST = 4;
const PAGES = new Map([
  ["overview", { title: "Overview", page: overview() }],
  ["groups", { title: "Groups", page: groups() }],
  ["metrics", { title: "All metrics", page: allMetrics() }],
  ["recipe", { title: "Recipe", page: recipe() }],
]);
const NO_RUN = h("p", "empty", "There is no run folder to show yet. A rollout server finds them through --runs DIR.");
const LOADING = h("p", "empty", "Reading the run…");

const [tabs, picker, problem, main] = ["tabs", "runs", "problem", "page"].map(
  (id) => /** @type {HTMLElement} */ (document.getElementById(id)),
);

/** @type {Listed[]} */
let listed = [];
/** @type {View | undefined} */
let view;
let [updates, timer] = [0, 0];

function address() {
  return new URLSearchParams(location.hash.slice(1));
}

/**
 * @param {string} key
 * @param {string[]} values
 */
function addressWith(key, values) {
  const changed = address();
  changed.delete(key);
  values.forEach((value) => changed.append(key, value));
  return `#${changed}`;
}

function chosenRuns() {
  const named = listed.filter(({ name }) => address().getAll("run").includes(name));
  const latest = listed.toSorted((a, b) => (a.silence ?? 0) - (b.silence ?? 0)).slice(0, SHOWN_AT_FIRST);
  const chosen = named.length ? named : listed.filter((run) => latest.includes(run));
  return chosen.slice(0, COLORS.length).map(({ name }) => name);
}

/** @param {string} name */
function chip(name) {
  const chosen = chosenRuns();
  const at = chosen.indexOf(name);
  const toggled = at < 0 ? [...chosen.slice(1 - COLORS.length), name] : chosen.filter((other) => other !== name);
  const href = addressWith("run", toggled.length ? toggled : [name]);
  return h("a", { className: "chip", href, ariaCurrent: String(at >= 0) }, swatch(COLORS[at] ?? "transparent"), name);
}

function draw() {
  const current = PAGES.get(address().get("page") ?? "") ?? [...PAGES.values()][0];
  const tab = (/** @type {[string, typeof current]} */ [id, entry]) =>
    h("a", { href: addressWith("page", [id]), ariaCurrent: entry === current ? "page" : null }, entry.title);
  fill(tabs, ...[...PAGES].map(tab));
  fill(picker, ...(listed.length > 1 ? listed.map(({ name }) => chip(name)) : []));
  if (!view) return arrange(main, problem.hidden && LOADING);
  document.title = [...view.runs.map(({ name }) => name), "Rollcage"].join(" · ");
  arrange(main, listed.length === 0 && NO_RUN, current.page.node);
  current.page.show(view);
}

async function update() {
  const own = ++updates;
  clearTimeout(timer);
  /** @type {string[]} */
  const problems = [];
  /** @type {(name: string, at: number) => Promise<View["runs"]>} */
  const read = (name, at) =>
    ask("run", { run: name }).then(
      (summary) => [{ ...summary, name, color: COLORS[at] }],
      (error) => {
        problems.push(explain(error));
        return view?.runs.filter((run) => run.name === name) ?? [];
      },
    );
  try {
    listed = await ask("runs");
    const [queue, ...runs] = await Promise.all([ask("queue"), ...chosenRuns().map(read)]);
    if (own === updates) view = { runs: runs.flat(), queue };
  } catch (error) {
    problems.push(explain(error));
  }
  if (own !== updates) return;
  timer = setTimeout(() => document.hidden || update(), PAUSE_MS);
  problem.hidden = !problems.length;
  fill(problem, problems[0]);
  draw();
}

addEventListener("hashchange", () => {
  draw();
  update();
});
document.addEventListener("visibilitychange", update);
draw();
update();
