//! Finding run folders, and keeping what has been read of those that are looked at.

use std::collections::VecDeque;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use rollcage_run_folder::{
    Baseline, CHANGES, DECISIONS, FORMAT, KeptSteps, MARKER, METRICS, RECIPE, SCORES, STEP_INDEX,
    Standing, format_in, is_marked,
};
use serde_json::{Value, json};

use crate::Error;
use crate::groups::{Kind, Search, Split};
use crate::history::History;
use crate::tail::{Latest, Tail, parse};
use crate::warnings::warnings;

/// Runs in memory. The page compares up to 8.
const MAX_OPEN: usize = 12;

pub(crate) fn is_run(path: &Path) -> bool {
    is_marked(path) || path.join(METRICS).is_file()
}

/// The run at `path`, or else those in the folders inside it.
fn runs_at(path: &Path) -> Vec<PathBuf> {
    if is_run(path) {
        return vec![path.to_owned()];
    }
    let inside = fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut runs = Vec::from_iter(inside.filter(|path| is_run(path)));
    runs.sort();
    runs
}

/// Checks that `path` can be read. Its runs may appear later.
pub fn check_folder(path: &Path) -> Result<(), Error> {
    fs::read_dir(path).map(drop).map_err(Error::reading(path))
}

pub(crate) fn check_format(run: &Path) -> Result<(), Error> {
    let marker = rollcage_text::read(run.join(MARKER)).unwrap_or_default();
    if format_in(&marker) > Some(FORMAT) { Err(Error::Newer(run.into())) } else { Ok(()) }
}

pub(crate) fn name_of(run: &Path) -> String {
    let full = run.canonicalize().unwrap_or_else(|_| run.to_owned());
    run.file_name().or(full.file_name()).unwrap_or_default().to_string_lossy().into_owned()
}

/// An empty object if there is none.
pub(crate) fn recipe_of(run: &Path) -> Value {
    let text = rollcage_text::read(run.join(RECIPE)).unwrap_or_default();
    json!(text.parse::<toml::Table>().unwrap_or_default())
}

fn best_step(run: &Path) -> Option<u64> {
    let index = rollcage_text::read(run.join(STEP_INDEX)).ok()?;
    serde_json::from_str::<KeptSteps>(&index).ok()?.best
}

fn seconds_since_written(run: &Path) -> Option<f64> {
    let written = fs::metadata(run.join(METRICS)).or_else(|_| fs::metadata(run.join(MARKER)));
    Some(written.ok()?.modified().ok()?.elapsed().unwrap_or_default().as_secs_f64())
}

pub(crate) struct Run {
    folder: PathBuf,
    metrics: Tail,
    pub(crate) history: History,
    scores: Tail,
    baseline: Baseline,
    /// The gate's.
    decisions: Latest,
    /// Of settings.
    changes: Latest,
}

impl Run {
    fn new(folder: PathBuf) -> Self {
        Self {
            metrics: Tail::new(folder.join(METRICS)),
            history: History::default(),
            scores: Tail::new(folder.join(SCORES)),
            baseline: Baseline::default(),
            decisions: Latest::new(folder.join(DECISIONS)),
            changes: Latest::new(folder.join(CHANGES)),
            folder,
        }
    }

    fn catch_up(&mut self) -> Result<(), Error> {
        check_format(&self.folder)?;
        if self.metrics.rewind_if_cut()? {
            self.history = History::default();
        }
        self.metrics.read(|line| {
            self.history.add(line);
            Ok(())
        })?;
        if self.scores.rewind_if_cut()? {
            self.baseline = Baseline::default();
        }
        self.scores.read(|line| {
            if let Some(row) = parse(line) {
                self.baseline.add(row);
            }
            Ok(())
        })?;
        self.decisions.catch_up(Value::is_object)?;
        // Those at step 0 came before any training.
        self.changes.catch_up(|change| change["step"].as_u64() > Some(0))
    }

    /// With why. For a folder that does not say, it is a guess from the metrics.
    fn state(&self) -> (Value, String) {
        if let Some(Standing { state, why }) = Standing::of(&self.folder) {
            return (json!(state), why);
        }
        let is_done =
            self.history.series("time/done_share").last().is_some_and(|it| it.value >= 1.0);
        (json!(if is_done { "finished" } else { "unknown" }), String::new())
    }

    /// The latest error that an environment's samples have.
    fn last_error(&self, environment: &str, split: Split) -> Option<String> {
        let environment = Some(environment.into());
        let search = Search { split, environment, kind: Some(Kind::Failed), ..Default::default() };
        search.page(&self.folder).ok()?.groups.into_iter().next()?.error
    }

    pub(crate) fn summary(&self) -> Value {
        let silence = seconds_since_written(&self.folder).unwrap_or_default();
        let (state, why) = self.state();
        json!({
            "step": self.history.step,
            "state": state,
            "why": why,
            "silence": silence,
            "metrics": self.history.outlines(self.baseline.step),
            "warnings": warnings(&self.history, &|name, split| self.last_error(name, split)),
            "decisions": self.decisions.rows,
            "best_step": best_step(&self.folder),
            "changes": self.changes.rows,
            "recipe": recipe_of(&self.folder),
        })
    }
}

pub(crate) struct Runs {
    roots: Vec<PathBuf>,
    /// The one that was looked at last comes last.
    open: Mutex<VecDeque<(PathBuf, Arc<Mutex<Run>>)>>,
}

impl Runs {
    pub(crate) fn new(roots: Vec<PathBuf>) -> Self {
        Self { roots, open: Mutex::default() }
    }

    /// A run is named after its folder, or by its whole path if an earlier one has that name.
    fn find_all(&self) -> Vec<(String, PathBuf)> {
        let mut found = Vec::<(String, PathBuf)>::new();
        for path in self.roots.iter().flat_map(|root| runs_at(root)) {
            let name = name_of(&path);
            match found.iter().find(|(taken, _)| *taken == name) {
                None => found.push((name, path)),
                Some((_, first)) if *first == path => {}
                Some(_) => found.push((path.display().to_string(), path)),
            }
        }
        found
    }

    pub(crate) fn list(&self) -> Value {
        let entry = |(name, path): (String, PathBuf)| json!({"name": name, "silence": seconds_since_written(&path)});
        self.find_all().into_iter().map(entry).collect()
    }

    /// Only a name from [`Self::list`] leads to a folder.
    pub(crate) fn folder(&self, name: &str) -> Result<PathBuf, Error> {
        let found = self.find_all().into_iter().find(|(listed, _)| listed == name);
        found.map(|(_, path)| path).ok_or_else(|| Error::NoRun(name.into()))
    }

    /// Reads what is new in a run, and then looks at it.
    pub(crate) fn look<T>(&self, name: &str, look: impl FnOnce(&Run) -> T) -> Result<T, Error> {
        let folder = self.folder(name)?;
        let mut open = self.open.lock().unwrap_or_else(PoisonError::into_inner);
        let known =
            open.iter().position(|(path, _)| *path == folder).and_then(|at| open.remove(at));
        let run = known.map_or_else(|| Arc::new(Mutex::new(Run::new(folder.clone()))), |k| k.1);
        if open.len() == MAX_OPEN {
            open.pop_front();
        }
        open.push_back((folder, run.clone()));
        drop(open);
        let mut run = run.lock().unwrap_or_else(PoisonError::into_inner);
        run.catch_up().map(|()| look(&run))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_are_found_by_name_alone_and_follow_their_files() {
        let root = tempfile::tempdir().unwrap();
        let write = |file: &str, text: &str| {
            let path = root.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        };
        write("a/one/metrics.jsonl", "{\"step\":1,\"x\":1}\n{\"step\":2,\"x\":2}\n");
        write("a/one/rounds.jsonl", "{\"step\":0}\n{\"step\":2}\n");
        write("a/notes/readme", "");
        write("b/one/run.json", "{\"format\": 2}");
        let runs = Runs::new(["a", "a/one", "b/one", "later"].map(|p| root.path().join(p)).into());
        let names = Vec::from_iter(runs.find_all().into_iter().map(|(name, _)| name));
        assert_eq!(names, ["one".into(), root.path().join("b/one").display().to_string()]);
        assert!(matches!(runs.look(&names[1], Run::summary), Err(Error::Newer(_))));
        assert!(matches!(runs.folder("../b/one"), Err(Error::NoRun(_))));

        let seen = || runs.look("one", |run| (run.history.step, run.decisions.rows.len())).unwrap();
        assert_eq!(seen(), (2, 2));
        write("a/one/metrics.jsonl", "{\"step\":1,\"x\":1}\n");
        write("a/one/rounds.jsonl", "{\"step\":0}\n");
        assert_eq!(seen(), (1, 1));
    }

    #[test]
    fn a_held_out_score_begins_again_when_its_items_change() {
        let run = tempfile::tempdir().unwrap();
        let write = |file: &str, rows: [Value; 3]| {
            fs::write(run.path().join(file), rows.map(|row| format!("{row}\n")).concat()).unwrap();
        };
        write(METRICS, [1, 2, 3].map(|n| json!({"step": n, "eval/reward": n, "train/loss": n})));
        let row = |(step, items)| json!({"step": step, "environment": "a", "held_out": items});
        write(SCORES, [(1, "old"), (2, "new"), (3, "new")].map(row));
        let runs = Runs::new(vec![run.path().into()]);
        let metrics = &runs.look(&name_of(run.path()), Run::summary).unwrap()["metrics"];
        assert_eq!([&metrics["eval/reward"]["first"], &metrics["train/loss"]["first"]], [2.0, 1.0]);
    }
}
