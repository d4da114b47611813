// Chooses the runs and the page, both kept in the address, and keeps them up to date.

import { address, addressWith } from "./address.js";
import { Refusal, ask, explain } from "./api.js";
import { COLORS, runColors } from "./colors.js";
import { allMetrics } from "./curves.js";
import { arrange, fill, h, swatch } from "./dom.js";
import { groups } from "./groups.js";
import { item } from "./item.js";
import { overview } from "./overview.js";
import { recipe } from "./recipe.js";

/** @import {Listed, Run, View} from "./api.js" */

const PAUSE_MS = 1000;
/** Once no run is going. The silence tells a run that has ended that this page has seen all. */
const LONG_PAUSE_MS = 4000;
/** Unless the address names some, this many of the latest runs are shown. */
const SHOWN_AT_FIRST = 4;
const PAGES = new Map([
  ["overview", { title: "Overview", page: overview() }],
  ["groups", { title: "Groups", page: groups() }],
  ["item", { title: "Held-out item", page: item() }],
  ["metrics", { title: "All metrics", page: allMetrics() }],
  ["recipe", { title: "Recipe", page: recipe() }],
]);
const NO_RUN = h("p", "empty", "There is no run to show yet. Each appears here as it starts. A rollout server finds them through --runs DIR.");
const LOADING = h("p", "empty", "Reading the run…");

const [tabs, picker, problem, main] = ["tabs", "runs", "problem", "page"].map(
  (id) => /** @type {HTMLElement} */ (document.getElementById(id)),
);

/** @type {Listed[]} */
let listed = [];
/** @type {View | undefined} */
let view;
let [updates, timer] = [0, 0];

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
  const href = addressWith({ run: toggled.length ? toggled : [name] });
  return h("a", { className: "chip", href, ariaCurrent: String(at >= 0) }, swatch(runColors.of(name)), name);
}

function currentPage() {
  return PAGES.get(address().get("page") ?? "") ?? [...PAGES.values()][0];
}

/** Each link carries the rest of the address. */
function drawLinks() {
  const tab = (/** @type {[string, {title: string}]} */ [page, entry]) =>
    h("a", { href: addressWith({ page }), ariaCurrent: entry === currentPage() ? "page" : null }, entry.title);
  fill(tabs, ...[...PAGES].map(tab));
  runColors.show(chosenRuns());
  fill(picker, ...(listed.length > 1 ? listed.map(({ name }) => chip(name)) : []));
}

/**
 * With no answer from the server, a run that was going may be anything by now.
 * @param {Run} run
 * @returns {Run}
 */
function unheard(run) {
  const why = "nothing answers at its address; it may have been killed";
  return run.state === "running" ? { ...run, state: "unknown", why } : run;
}

function draw() {
  const current = currentPage();
  drawLinks();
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
  /** @type {(name: string) => Promise<View["runs"]>} */
  const read = (name) =>
    ask("run", { run: name }).then(
      (summary) => [{ ...summary, name, color: runColors.of(name) }],
      (error) => {
        problems.push(explain(error));
        return view?.runs.filter((run) => run.name === name) ?? [];
      },
    );
  try {
    listed = await ask("runs");
    runColors.show(chosenRuns());
    const [queue, ...runs] = await Promise.all([ask("queue"), ...chosenRuns().map(read)]);
    if (own === updates) view = { runs: runs.flat(), queue };
  } catch (error) {
    problems.push(explain(error));
    if (view && !(error instanceof Refusal)) view = { runs: view.runs.map(unheard), queue: null };
  }
  if (own !== updates) return;
  const isGoing = view?.runs.some(({ state }) => state === "running");
  const isOver = !isGoing && view?.runs.some(({ state }) => state !== "unknown");
  // A hidden page follows a run too, since its server ends with it.
  timer = setTimeout(() => (document.hidden && !isGoing) || update(), isOver ? LONG_PAUSE_MS : PAUSE_MS);
  problem.hidden = !problems.length;
  // A server that ends with its run is no fault.
  problem.classList.toggle("calm", Boolean(isOver));
  fill(problem, problems[0]);
  draw();
}

addEventListener("hashchange", () => {
  draw();
  update();
});
addEventListener("addresschange", drawLinks);
document.addEventListener("visibilitychange", update);
draw();
update();
