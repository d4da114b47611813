//! `type = "python"`, beside TRL's own trainer.

use std::process::Command;

use serde_json::{Value, json};

use super::{FIXTURES, write_recipe};
use crate::harness::*;

/// Each function as it is written, its name in the metrics, and its weight.
type Term = (&'static str, &'static str, f64);

const OWN: [Term; 4] = [
    ("by_group", "by_group", 1.0),
    ("partly", "partly", 0.5),
    ("by_ids", "by_ids", -0.25),
    ("slowly", "slowly", 0.01),
];
const BUILT_IN: [Term; 3] = [
    ("think_format_reward", "think_format_reward", 1.0),
    ("get_soft_overlong_punishment(10, 4)", "soft_overlong_punishment_reward", 2.0),
    ("get_repetition_penalty_reward(ngram_size=1)", "repetition_penalty_reward", 1.0),
];

fn rewards_equal_trls(prompt: fn(u32) -> Value, built_in: &[Term]) {
    let workspace = Workspace::new();
    let row = |n: u32| json!({"id": format!("r{n}"), "prompt": prompt(n), "Level": n});
    workspace.write_rows("items.jsonl", (0..8).map(row));
    let own = OWN.iter().map(|(name, ..)| format!("{FIXTURES}/rewards.py:{name}"));
    let functions =
        Vec::from_iter(own.chain(built_in.iter().map(|(name, ..)| format!("trl.rewards:{name}"))));
    let terms = [&OWN, built_in].concat();
    let python = from_test_script("TEST_PYTHON");
    let options = format!(
        "python = {python:?}\nreward_funcs = {functions:?}\nreward_weights = {:?}",
        Vec::from_iter(terms.iter().map(|term| term.2))
    );
    let model = tiny_model("qwen3");
    write_recipe(&workspace, &model, "train_dataset = 'items.jsonl'", &[("python", &options)]);
    workspace.run("run", &[]).succeeds();

    let mut command = Command::new(python);
    command.args([
        &format!("{FIXTURES}/../trl_rewards.py"),
        &model,
        "items.jsonl",
        "run/samples/train.jsonl",
    ]);
    command.args(terms.iter().flat_map(|(name, _, weight)| [name.to_string(), weight.to_string()]));
    let printed = workspace.launch(&mut command).succeeds().stdout();
    let theirs: Vec<Vec<Option<f64>>> =
        serde_json::from_str(printed.lines().last().unwrap()).unwrap();
    let samples = workspace.rows("run/samples/train.jsonl");
    assert!(samples.len() == 16 && theirs.len() == 16);
    assert!(theirs.iter().any(|row| row[1].is_none()) && theirs.iter().any(|row| row[1].is_some()));
    for (sample, theirs) in samples.iter().zip(theirs) {
        let metrics = sample["metrics"].as_object().unwrap();
        let term =
            |(_, name, _): &Term| metrics.iter().find(|(key, _)| key.ends_with(name))?.1.as_f64();
        for (ours, theirs) in terms.iter().map(term).chain([sample["score"].as_f64()]).zip(&theirs)
        {
            let is_close = ours.zip(*theirs).is_some_and(|(a, b)| (a - b).abs() < 1e-5);
            assert!(is_close || ours.or(*theirs).is_none(), "{ours:?} for {theirs:?}: {sample}");
        }
    }
}

#[test]
fn rewards_equal_trls_for_prompts_that_are_text() {
    rewards_equal_trls(|n| json!(format!("q{n}")), &[]);
}

#[test]
fn rewards_and_trls_built_in_ones_equal_trls_for_conversations() {
    rewards_equal_trls(|n| json!([{"role": "user", "content": format!("q{n}")}]), &BUILT_IN);
}

#[test]
fn a_faulty_function_is_an_error_that_names_its_place_and_never_a_reward() {
    let workspace = Workspace::new();
    workspace.write(
        "bad.py",
        "def raises(completions): return [1 / 0]\n\
         def few(completions): return [1] * 99\n\
         def words(completions): return ['1' for _ in completions]\n\
         def needs(completions, answer): pass\n\
         def hangs(completions):\n    while True: pass\n",
    );
    for (name, expected) in [
        ("raises", "ZeroDivisionError: division by zero (bad.py, line 1"),
        ("few", "returned 99 rewards"),
        ("words", "a finite number or None"),
        ("needs", "`needs` needs `answer`"),
        ("hangs", "raise timeout_seconds"),
        ("absent", "has no `absent`; it has raises"),
    ] {
        let own = format!("reward_funcs = ['bad.py:{name}']\ntimeout_seconds = 2");
        write_recipe(
            &workspace,
            &tiny_model("qwen3"),
            "train_dataset = 'items.jsonl'",
            &[("python", &own)],
        );
        let expected = Vec::from_iter(expected.split_inclusive('('));
        workspace.rollcage("run tiny.toml --dry-run").fails_with(&expected);
    }
}

#[test]
fn a_model_with_no_template_gets_plain_prompts_and_its_replies_end_at_a_stop_string() {
    let workspace = Workspace::new();
    let model = workspace.copy_model("qwen3");
    workspace.edit_json("model/tokenizer_config.json", |config| {
        config.as_object_mut().unwrap().remove("chat_template");
    });
    workspace
        .write("size.py", "def size(completion_ids): return [len(ids) for ids in completion_ids]");
    let own = "reward_funcs = ['size.py:size']\nstop = ['e', 't']";
    write_recipe(&workspace, &model, "train_dataset = 'items.jsonl'", &[("python", own)]);
    let checks =
        json_lines(&workspace.rollcage("run tiny.toml --dry-run --json").succeeds().stdout());
    let template = checks.iter().find(|check| check["check"] == "template").unwrap();
    assert!(!template.to_string().contains("im_start"), "{template}");

    workspace.run("run", &["envs.python.train_max_tokens=200"]).succeeds();
    let samples = workspace.rows("run/samples/train.jsonl");
    let replies = samples.iter().map(|sample| sample["messages"][1]["content"].as_str().unwrap());
    let stopped = Vec::from_iter(replies.filter(|reply| reply.contains(['e', 't'])));
    assert!(stopped.len() > 8, "{samples:?}");
    assert!(
        stopped.iter().all(|reply| reply.find(['e', 't']) == Some(reply.len() - 1)),
        "{stopped:?}"
    );
    assert!(workspace.series("run", "train/sampler_gap_max").iter().all(|&gap| gap < 1e-4));
}
