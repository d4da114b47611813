//! `rollcage run --dry-run`.

use serde_json::json;

use super::hub::Hub;
use super::shipped_recipes;
use crate::harness::*;

/// Those for the small models use the real hub. The others' data is large, so they get one that lacks them.
#[test]
fn every_shipped_recipe_is_ready_outside_the_checkout_or_names_its_missing_model() {
    let (workspace, hub) = (Workspace::new(), Hub::start());
    for path in shipped_recipes() {
        let recipe: toml::Table = std::fs::read_to_string(&path).unwrap().parse().unwrap();
        let model = recipe["model"]["name"].as_str().unwrap();
        let name = path.file_stem().unwrap().to_str().unwrap();
        let args = ["run", name, "--dry-run"];
        let is_ready = |sets: &[&str]| {
            assert!(
                workspace.start(&[&args, sets].concat()).succeeds().stdout().contains("Ready.")
            );
        };
        if name == "ranked" {
            workspace.start(&args).fails_with(&["runs/judge"]);
        } else if name == "verifiers" {
            // Its taskset is on no package index.
            let python = ["--set", "envs.verifiers.python=agents-python"];
            workspace.start(&[&args[..], &python].concat()).fails_with(&["kuhn"]);
        } else if ["aiw", "reasoning-gym", "textarena"].contains(&name) {
            let library = recipe["envs"].as_table().unwrap().keys().next().unwrap();
            is_ready(&["--set", &format!("envs.{library}.python=agents-python")]);
        } else if MODEL.starts_with(model) {
            is_ready(&[]);
        } else {
            workspace.start_with(&args, &hub.variables()).fails_with(&[&format!("`{model}`")]);
        }
    }
    assert!(!workspace.path("runs").exists());
}

#[test]
fn it_shows_the_prompt_and_leaves_the_weights_on_the_hub_until_the_run() {
    let (workspace, hub) = (Workspace::new(), Hub::start());
    let args = ["run", "tiny.toml", "--json", "--set", &format!("model.name={MODEL}"), "--dry-run"];
    let checks = json_lines(&workspace.start_with(&args, &hub.variables()).succeeds().stdout());
    let template = checks.iter().find(|check| check["check"] == "template").unwrap();
    let shown = template["detail"].as_str().unwrap();
    assert!(
        shown.contains("<|im_start|>system\nPick.") && shown.ends_with("assistant\n[["),
        "{shown}"
    );
    assert_eq!(checks.last().unwrap(), &json!({"ready": true}));
    assert!(hub.was_asked_for("tokenizer.json") && !hub.was_asked_for(".safetensors"));
    workspace.start_with(&args[..5], &hub.variables()).succeeds();
}

#[test]
fn it_finds_what_would_stop_a_run() {
    let workspace = Workspace::new();
    let dry_run = |set: &str| workspace.start(&["run", "tiny.toml", "--dry-run", "--set", set]);
    dry_run("train.batch_size=15").fails_with(&["batch_size"]);
    dry_run("envs.judge.train_dataset=absent.csv").fails_with(&["absent.csv", "no such file"]);
    dry_run("envs.judge.max_token_length=8").fails_with(&["envs.judge", "raise max_token_length"]);
    dry_run("envs.judge.teacher=no such model").fails_with(&["`no such model`"]);
    dry_run(
        "envs.own={type='command', command='false', train_dataset='items.jsonl', group_size=4}",
    )
    .fails_with(&["envs.own", "`false` ended without an answer"]);

    let model = format!("model.name={}", workspace.copy_model("qwen3"));
    workspace.edit_json("model/tokenizer_config.json", |config| {
        config["chat_template"] = "{{ raise_exception('no system role') }}".into();
    });
    dry_run(&model).fails_with(&["envs.judge", "no system role"]);
    workspace.write("model/model.safetensors", "version https://git-lfs");
    dry_run(&model).fails_with(&["model.safetensors", "complete safetensors weights"]);

    workspace.run("runs/tiny", &["train.steps=1"]).succeeds();
    let before = workspace.text("runs/tiny/recipe.toml");
    dry_run("lora.rank=2").fails_with(&["another `lora.rank`"]);
    dry_run("train.steps=9").succeeds();
    assert_eq!(workspace.text("runs/tiny/recipe.toml"), before);
}
