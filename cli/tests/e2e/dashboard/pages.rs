//! The pages in real Chromium. What is expected of them is in `tests/dashboard/browser.py`.

use std::fs::{self, File};
use std::io::{BufWriter, Write};

use super::{held_run, script};
use crate::harness::*;

#[test]
fn a_live_run_draws_its_curves_and_shows_markup_as_text() {
    let workspace = held_run(2);
    let mut run = workspace.run("out", &[]);
    script(&workspace, "browser.py", &["live", &run.says("dashboard at ")]).succeeds();
    workspace.write("allowed", "9");
    run.succeeds();
}

#[test]
fn finished_runs_stand_side_by_side_and_a_long_one_costs_the_page_no_more() {
    let workspace = Workspace::new();
    workspace.run("runs/out", &[]).succeeds();
    let rows = workspace.rows("runs/out/metrics.jsonl");
    let evaluated = &rows[0];
    assert!(
        evaluated["judge/eval/reward"].is_f64()
            && evaluated["judge/eval/reward"] == evaluated["eval/reward"]
    );

    // The run's own rows, over and over.
    let trained = rows.iter().filter(|row| row["train/updates"].is_f64());
    let texts =
        Vec::from_iter(trained.map(|row| row.to_string().split_once(',').unwrap().1.to_owned()));
    fs::create_dir(workspace.path("runs/long")).unwrap();
    let mut log = BufWriter::new(File::create(workspace.path("runs/long/metrics.jsonl")).unwrap());
    for (step, rest) in (1..=100_000).zip(texts.iter().cycle()) {
        writeln!(log, "{{\"step\":{step},{rest}").unwrap();
    }
    log.flush().unwrap();
    let recipe = fs::read_to_string(workspace.path("runs/out/recipe.toml")).unwrap();
    workspace.write(
        "runs/long/recipe.toml",
        &recipe.replace("learning_rate = 0.001", "learning_rate = 0.5"),
    );

    let mut dashboard = workspace.start(&["dashboard", "--http", ANY_PORT]);
    script(&workspace, "browser.py", &["finished", &dashboard.says("dashboard at ")]).succeeds();
    dashboard.signal("INT");
    dashboard.succeeds();
}

#[test]
fn a_folder_without_runs_is_refused() {
    let workspace = Workspace::new();
    workspace.start(&["dashboard", "absent"]).fails_with(&["cannot read absent"]);
    workspace.start(&["dashboard", "."]).fails_with(&["there is no run in ."]);
}
