//! `type = "agent"`, with the official `openai` client and with Node.

use std::fs;
use std::path::Path;
use std::process::Command;

use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;

use super::{FIXTURES, write_recipe};
use crate::harness::*;

const SHARED: &str = "type = 'agent'
    python = 'agents-python'
    train_dataset = 'items.jsonl'";

fn function(name: &str) -> String {
    format!("function = '{FIXTURES}/agents.py:{name}'")
}

/// With one agent, `own`, and a `folder` for it to write in.
fn workspace_for(agent: &str, folder: &str) -> Workspace {
    let workspace = Workspace::new();
    write_recipe(&workspace, &tiny_model("qwen3"), SHARED, &[("own", &function(agent))]);
    fs::create_dir(workspace.path(folder)).unwrap();
    workspace
}

fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap();
    entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

#[test]
fn training_is_exact_however_an_agent_or_its_template_treats_the_history() {
    let workspace = Workspace::new();
    let model = workspace.copy_model("qwen3");
    workspace.edit_json("model/tokenizer_config.json", |config| {
        let dropping = "m['content'].split('</think>')[-1]";
        let template = config["chat_template"].as_str().unwrap().replace("m['content']", dropping);
        config["chat_template"] = format!(
            "{{% for tool in tools or [] %}}{{{{ tool.function.name }}}}{{% endfor %}}{template}"
        )
        .into();
    });
    let [appends, summarises, branches, streams] =
        ["appends", "summarises", "branches", "streams"].map(function);
    let environments = [
        ("appends", &format!("{appends}\neval_dataset = 'held.jsonl'")[..]),
        ("thinks", &format!("{appends}\nreply_prefix = '<think>so</think>'")),
        ("summarises", &summarises),
        ("branches", &branches),
        ("streams", &streams),
        ("node", &format!("command = ['node', '{FIXTURES}/agent.js']")),
    ];
    write_recipe(&workspace, &model, SHARED, &environments);
    let run = workspace.run("run", &[]).succeeds();
    assert!(!run.stderr().contains("failed"), "{}", run.stderr());

    let gaps = workspace.series("run", "train/sampler_gap_max");
    println!("largest gaps: {gaps:?}");
    assert!(gaps.len() == 2 && gaps.iter().all(|&gap| gap < 1e-4), "{gaps:?}");
    for (name, turns, branches) in [
        ("appends", 4.0, 1.0),
        ("thinks", 4.0, 4.0),
        ("summarises", 3.0, 3.0),
        ("branches", 5.0, 3.0),
        ("streams", 2.0, 1.0),
        ("node", 1.0, 1.0),
    ] {
        let found = ["turns", "branches"]
            .map(|metric| workspace.series("run", &format!("{name}/train/{metric}"))[0]);
        assert!(found[0] == turns && found[1] >= branches, "{name}: {found:?}");
        // A reply with a control token in it comes back without that, and so starts a branch.
        assert!(branches > 1.0 || found[1] < 1.5, "{name}: {found:?}");
    }
    assert_eq!(workspace.series("run", "appends/eval/messages"), [9.0, 9.0]);
    assert!(workspace.text("agent.log").lines().count() >= 2 * 2 * 8);
    // Text with half a character in it cannot be encoded as it was sampled.
    let samples = workspace.rows("run/samples/train.jsonl");
    let mut own = samples.iter().filter(|sample| sample["environment"] == "appends");
    assert!(own.any(|sample| sample["messages"][1].to_string().contains('\u{fffd}')));
}

#[test]
fn episodes_overlap_by_hundreds_and_a_hundred_killed_lose_no_group() {
    let workspace = workspace_for("waits", "waiting");
    workspace
        .write_rows("items.jsonl", (0..64).map(|n| serde_json::json!({"prompt": format!("q{n}")})));
    let run =
        workspace.run("run", &["train.steps=1", "train.batch_size=256", "envs.own.group_size=8"]);
    let mut waiting = wait_until("all the episodes to be in their tools", || {
        Some(names_in(&workspace.path("waiting"))).filter(|waiting| waiting.len() == 256)
    });
    waiting.sort();
    waiting.shuffle(&mut StdRng::seed_from_u64(0));
    let kill = format!("kill -KILL {}", waiting[..100].join(" "));
    workspace.launch(Command::new("sh").args(["-c", &kill])).succeeds();
    workspace.write("go", "");
    let run = run.succeeds();

    assert!(run.stderr().contains("the agent was ended by SIGKILL"), "{}", run.stderr());
    let batch = workspace.rows("run/batches.jsonl").remove(0);
    let mut trained: Vec<u64> = parse(&batch["groups"]["own"]);
    trained.sort_unstable();
    assert_eq!(trained, Vec::from_iter(0..32));
}

#[test]
fn an_agent_that_crashes_or_hangs_is_counted_and_leaves_no_process() {
    let workspace = workspace_for("misbehaves", "daemons");
    let sets = ["train.batch_size=16", "envs.own.timeout_seconds=10", "envs.own.failure_reward=-1"];
    let run = workspace.run("run", &sets).succeeds();
    let samples = workspace.rows("run/samples/train.jsonl");
    for cause in ["SIGABRT", "timeout_seconds", "KeyError: 'no such tool' ("] {
        let has_cause = |sample: &&serde_json::Value| {
            sample["error"].as_str().is_some_and(|why| why.contains(cause))
        };
        let failed =
            samples.iter().find(has_cause).unwrap_or_else(|| panic!("{cause}: {samples:?}"));
        assert_eq!(failed["score"], -1.0);
    }
    assert!(workspace.series("run", "train/failure_rate")[0] > 0.0);
    assert!(run.stderr().contains("Traceback"));
    let daemons = names_in(&workspace.path("daemons"));
    assert!(daemons.len() >= 32);
    assert!(
        daemons.iter().all(|id| !Path::new(&workspace.text(&format!("daemons/{id}"))).exists())
    );
    assert!(daemons.iter().all(|id| !Path::new("/proc").join(id).exists()));
}

#[test]
fn a_key_has_a_budget_and_ends_with_its_episode() {
    let workspace = workspace_for("overspends", "keys");
    workspace.run("run", &["envs.own.max_token_length=120"]).succeeds();
    assert!(workspace.path("refused").exists());
    let turns = workspace.series("run", "train/turns");
    assert!(turns.iter().all(|turns| (2.0..8.0).contains(turns)), "{turns:?}");
}

#[test]
fn the_example_plays_in_the_sandbox() {
    let workspace = Workspace::new();
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/agent");
    for file in ["recipe.toml", "agent.py"] {
        fs::copy(format!("{folder}/{file}"), workspace.path(file)).unwrap();
    }
    let line = "eval recipe.toml --out scored --set envs.shell.python=agents-python --set envs.shell.max_eval_items=16";
    workspace.rollcage(line).succeeds();
    let samples = workspace.rows("scored/samples/eval.jsonl");
    assert!(samples.len() == 16 && samples.iter().all(|sample| sample["score"].is_number()));
    assert!(workspace.text("scored/samples/eval.jsonl").contains("Files: ["));
}
