//! The pages in real Chromium. What is expected of them is in `tests/dashboard/browser.py`.

use std::fs::{self, File};
use std::io::{BufWriter, Write};

use rollcage_run_folder::{Standing, State};
use serde_json::json;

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

/// Has `end` end a run that a page is showing, which should then show it as `expected` says.
fn with_a_page_open(expected: &str, end: impl FnOnce(&Workspace, &Process)) -> Workspace {
    let workspace = held_run(2);
    let mut run = workspace.run("out", &[]);
    run.says("step 2/");
    let mut page = script(&workspace, "browser.py", &["ending", &run.says("dashboard at ")]);
    wait_until("the page", || {
        (workspace.path("watching").exists() || page.has_ended()).then_some(())
    });
    end(&workspace, &run);
    run.exit();
    workspace.write("outcome", expected);
    fs::rename(workspace.path("outcome"), workspace.path("ended")).unwrap();
    page.succeeds();
    workspace
}

#[test]
fn an_open_page_shows_the_last_evaluation_of_a_run_that_finishes() {
    with_a_page_open("finished ", |workspace, _| workspace.write("allowed", "9"));
}

#[test]
fn an_open_page_shows_that_a_run_was_stopped_or_killed() {
    with_a_page_open("stopped it was interrupted", |_, run| run.signal("INT"));
    let killed = with_a_page_open("unknown it may have been killed", |_, run| run.signal("KILL"));
    let has_failed = || Standing::of(&killed.path("out")).filter(|it| it.state == State::Failed);
    assert!(wait_until("its pulse to be missed", has_failed).why.contains("killed"));
}

#[test]
fn an_open_page_shows_why_a_run_has_failed_and_its_groups_have_the_error() {
    let workspace = with_a_page_open("failed the reward is broken", |workspace, _| {
        workspace.write("broken", "");
        workspace.write("allowed", "9");
    });
    let mut dashboard = workspace.start(&["dashboard", "out", "--http", ANY_PORT]);
    script(&workspace, "browser.py", &["failures", &dashboard.says("dashboard at ")]).succeeds();
}

#[test]
fn an_empty_folder_shows_its_runs_as_they_come_and_an_absent_one_is_refused() {
    let workspace = Workspace::new();
    workspace.start(&["dashboard", "absent"]).fails_with(&["cannot read absent"]);
    fs::create_dir(workspace.path("runs")).unwrap();
    let mut dashboard = workspace.start(&["dashboard", "--http", ANY_PORT]);
    let mut page = script(&workspace, "browser.py", &["arrival", &dashboard.says("dashboard at ")]);
    wait_until("the page", || {
        (workspace.path("watching").exists() || page.has_ended()).then_some(())
    });
    workspace.run("runs/out", &[]).succeeds();
    page.succeeds();
}

#[test]
fn an_extended_run_of_sft_shows_its_changes_and_its_best_step_and_no_rewards() {
    let workspace = Workspace::new();
    let recipe = format!(
        r#"
        model.name = {:?}
        train = {{ steps = 2, batch_size = 2 }}
        optimizer.learning_rate = 1e-3
        envs.sft = {{ train_dataset = "builtin:easy", eval_dataset = "builtin:easy", max_eval_items = 4 }}
        "#,
        tiny_model("qwen3")
    );
    workspace.write("tiny.toml", &recipe);
    workspace.run("out", &[]).succeeds();
    workspace.run("out", &["train.steps=4", "optimizer.learning_rate=2e-3"]).succeeds();
    let mut dashboard = workspace.start(&["dashboard", "out", "--http", ANY_PORT]);
    script(&workspace, "browser.py", &["imitation", &dashboard.says("dashboard at ")]).succeeds();
}

#[test]
fn a_held_out_item_that_is_replaced_shows_each_prompt_above_its_own_replies() {
    let workspace = held_run(9);
    workspace.write("tiny.toml", &workspace.text("tiny.toml").replace("gate.every = 4", ""));
    workspace.run("out", &["train.steps=1"]).succeeds();
    workspace.write_rows("held.jsonl", [json!({"prompt": "another"})]);
    let run = workspace.run("out", &["train.steps=2"]).succeeds();
    assert!(run.stderr().contains("has taken this host's data"), "{}", run.stderr());
    let mut dashboard = workspace.start(&["dashboard", "out", "--http", ANY_PORT]);
    script(&workspace, "browser.py", &["replaced", &dashboard.says("dashboard at ")]).succeeds();
}
