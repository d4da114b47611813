//! `RUN@STEP`, `RUN@best` and forks.

use std::fs;

use serde_json::{Value, json};

use crate::harness::*;

/// The held-out reward is highest at step 3, and differs with every reply.
fn peaking() -> Workspace {
    let workspace = Workspace::new();
    let reward = r#"
import json, sys, zlib
from pathlib import Path
for line in sys.stdin:
    log = Path(sys.argv[1], "batches.jsonl")
    peak = log.exists() and log.read_text().count("\n") == 3
    noise = zlib.crc32(json.loads(line)["completion"].encode()) % 100 / 100
    print(json.dumps({"reward": noise + 10 * peak}), flush=True)
"#;
    workspace.write("reward.py", reward);
    let recipe = format!(
        r#"
        model.name = {:?}
        train = {{ steps = 8, batch_size = 8, max_staleness = 0, checkpoint_every = 2 }}
        optimizer.learning_rate = 1e-2
        [envs.command]
        command = "python3 reward.py out"
        train_dataset = "items.jsonl"
        eval_dataset = "held.jsonl"
        group_size = 4
        train_max_tokens = 4
        eval_max_tokens = 4
        steps_per_eval = 3
        "#,
        tiny_model("qwen3")
    );
    workspace.write("tiny.toml", &recipe);
    workspace
}

fn replies(workspace: &Workspace, out: &str, step: u64) -> Vec<Value> {
    let rows = workspace.rows(&format!("{out}/samples/eval.jsonl")).into_iter();
    rows.filter(|row| row["step"] == step).map(|row| row["messages"].clone()).collect()
}

fn names_in(workspace: &Workspace, folder: &str) -> Vec<String> {
    let files = fs::read_dir(workspace.path(folder)).unwrap().flatten();
    let mut names = Vec::from_iter(files.map(|file| file.file_name().into_string().unwrap()));
    names.sort();
    names
}

#[test]
fn the_best_step_and_the_kept_ones_can_be_evaluated_exported_and_forked() {
    for tuning in ["train.tuning=lora", "train.tuning=full"] {
        let workspace = peaking();
        let run = workspace.run("out", &[tuning, "train.keep_checkpoints=2"]).succeeds();
        assert!(run.stdout().contains("step 3, as out@best"), "{}", run.stdout());
        assert_eq!(names_in(&workspace, "out/steps"), ["3", "6", "8", "index.json"]);
        assert_ne!(replies(&workspace, "out", 3), replies(&workspace, "out", 6));
        for (name, step) in [("best", 3), ("6", 6)] {
            workspace
                .rollcage(&format!("eval tiny.toml --adapter out@{name} --out {name}"))
                .succeeds();
            assert_eq!(replies(&workspace, name, 0), replies(&workspace, "out", step), "{tuning}");
        }
        workspace.rollcage("chat out@best --prompt hi --max-tokens 2").succeeds();
        workspace.rollcage("export out@best --out out@6").succeeds();
        let card = workspace.text("out@6/README.md");
        assert!(
            card.contains("those of step 3.") && card.contains("| step 0 | step 3 |"),
            "{card}"
        );
        workspace
            .rollcage("chat out@4 --prompt hi")
            .fails_with(&["not kept step 4, but only 3, 6, 8"]);
        if tuning.ends_with("lora") {
            workspace.rollcage("eval tiny.toml --adapter out@6 --out path").succeeds();
            assert_eq!(replies(&workspace, "path", 0), replies(&workspace, "out", 3));
        }

        let fork = |from: &str, steps| {
            workspace.rollcage(&format!(
                "run tiny.toml --out fork --from {from} --set {tuning} --set train.steps={steps}"
            ))
        };
        fork("out@best", 1).succeeds();
        assert_eq!(replies(&workspace, "fork", 0), replies(&workspace, "out", 3), "{tuning}");
        workspace
            .rollcage(&format!("run tiny.toml --out fork --set {tuning} --set train.steps=2"))
            .fails_with(&["give the --from that it began with"]);
        fork("out@8", 1).fails_with(&["fork is a fork of out@best"]);
        workspace
            .rollcage("run tiny.toml --out out --from fork")
            .fails_with(&["holds a run already"]);
        fs::remove_dir_all(workspace.path("out")).unwrap();
        fs::rename(workspace.path("fork"), workspace.path("moved")).unwrap();
        workspace.rollcage("export moved --out again").succeeds();
        let card = workspace.text("again/README.md");
        assert!(card.contains("# qwen3, post-trained") && card.contains("began from step 3"));
        workspace
            .rollcage(&format!(
                "run tiny.toml --out moved --from out@best --set {tuning} --set train.steps=2"
            ))
            .succeeds();
        assert_eq!(read_json(workspace.path("moved/origin/source.json"))["step"], 3);
    }
}

#[test]
fn a_finished_run_keeps_only_its_last_step_and_its_best_and_can_be_extended() {
    let workspace = peaking();
    workspace.run("out", &[]).succeeds();
    let index = read_json(workspace.path("out/steps/index.json"));
    assert_eq!(index, json!({"latest": 8, "best": 3, "folders": {"3": "steps/3", "8": "steps/8"}}));
    assert!(
        names_in(&workspace, "out/checkpoints")
            .iter()
            .all(|name| name.starts_with("step-00000008"))
    );
    let weights = walkdir::WalkDir::new(workspace.path("out/queue/weights")).into_iter().flatten();
    assert_eq!(
        weights.filter(|entry| entry.file_type().is_file()).count(),
        2,
        "a manifest and a part"
    );

    workspace.run("out", &["train.steps=10"]).succeeds();
    assert_eq!(names_in(&workspace, "out/steps"), ["10", "3", "index.json"]);
    assert_eq!(workspace.rows("out/batches.jsonl").len(), 10);
}

#[test]
fn an_edited_reward_starts_the_scores_again_and_the_best_step_before_it_stays() {
    for tuning in ["train.tuning=lora", "train.tuning=full"] {
        let workspace = peaking();
        workspace.run("out", &[tuning]).succeeds();
        workspace.write("reward.py", &workspace.text("reward.py").replace("10 * peak", "peak"));
        let run = workspace.run("out", &[tuning, "train.steps=12"]).succeeds();
        assert!(run.stderr().contains("envs.command.code_digest has changed"), "{}", run.stderr());
        assert!(read_json(workspace.path("out/steps/index.json"))["best"].as_u64() > Some(8));

        workspace.rollcage("eval tiny.toml --adapter out@3 --out former").succeeds();
        assert_eq!(replies(&workspace, "former", 0), replies(&workspace, "out", 3), "{tuning}");
        let compared = workspace.rollcage("compare out@3 out").succeeds().stdout();
        assert!(compared.contains("with another code_digest"), "{compared}");
        workspace.rollcage("export out --out exported").succeeds();
        let card = workspace.text("exported/README.md");
        assert!(card.contains("| held out | step 9 | step 12 |"), "{card}");
    }
}

#[test]
fn a_killed_run_does_not_pass_off_earlier_weights_as_its_latest() {
    let workspace = peaking();
    let kill_after = |step: u64| {
        let run = workspace.run("out", &["train.steps=100000", "train.checkpoint_every=100000"]);
        run.kill_at(&format!(" {step}/100000"));
    };
    kill_after(4);
    for name in ["out", "out@best"] {
        workspace
            .rollcage(&format!("export {name} --out exported"))
            .fails_with(&["only the weights that it began with", "run it again"]);
    }
    workspace.rollcage("export out@3 --out exported").fails_with(&["no step after 0"]);

    workspace.run("out", &["train.steps=2"]).succeeds();
    kill_after(6);
    let export = workspace.rollcage("export out --out exported").succeeds();
    assert!(export.stderr().contains("kept none after step 2"), "{}", export.stderr());
}
