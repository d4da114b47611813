//! `rollcage generate`.

use std::process::Command;

use serde_json::json;

use crate::harness::*;
use crate::services::Http;

/// Its reward stops at its 46th group for as long as there is a file `hold`.
fn workspace() -> Workspace {
    let workspace = Workspace::new();
    workspace.write_rows("items.jsonl", (0..60).map(|n| json!({"prompt": format!("q{n}")})));
    workspace.write(
        "size.py",
        "import os, time\n\
         calls = 0\n\
         def size(completion_ids):\n    \
             global calls\n    \
             calls += 1\n    \
             while calls > 45 and os.path.exists('hold'): time.sleep(0.1)\n    \
             return [1 + sum(ids) for ids in completion_ids]\n",
    );
    let recipe = format!(
        "model.name = {:?}
        train = {{ steps = 1, batch_size = 8 }}
        [envs.python]
        reward_funcs = ['size.py:size']
        train_dataset = 'items.jsonl'
        group_size = 4
        stop = ['e', 't', 'a', 'o']
        train_max_tokens = 200",
        tiny_model("qwen3")
    );
    workspace.write("tiny.toml", &recipe);
    workspace
}

#[test]
fn killed_and_started_again_it_writes_the_same_rows_and_trl_and_sft_read_them() {
    let workspace = workspace();
    let generate = |format: &str, out: &str| {
        workspace.rollcage(&format!("generate tiny.toml --format {format} --out {out}"))
    };
    generate("sft", "whole.jsonl").succeeds();
    generate("preference", "pairs.jsonl").succeeds();
    workspace.write("hold", "");
    let killed = generate("sft", "sft.jsonl");
    wait_until("some rows", || {
        std::fs::read(workspace.path("sft.jsonl")).ok().filter(|bytes| !bytes.is_empty())
    });
    drop(killed);
    assert!(workspace.text("sft.jsonl").len() < workspace.text("whole.jsonl").len());
    std::fs::remove_file(workspace.path("hold")).unwrap();
    generate("preference", "sft.jsonl").fails_with(&["another `--format`"]);
    let reward = workspace.text("size.py");
    workspace.write("size.py", &reward.replace("1 + sum", "100 + sum"));
    generate("sft", "sft.jsonl").fails_with(&["another `size.py`"]);
    workspace.write("size.py", &reward);
    generate("sft", "sft.jsonl").succeeds();
    assert_eq!(workspace.text("sft.jsonl"), workspace.text("whole.jsonl"));

    let counts = ["sft.jsonl", "pairs.jsonl"].map(|file| workspace.rows(file).len());
    assert!(counts.iter().all(|&count| count >= 60), "{counts:?}");
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/trl_generated.py");
    let mut python = Command::new(from_test_script("TEST_PYTHON"));
    python.args([script, &tiny_model("qwen3"), "sft.jsonl", "pairs.jsonl"]);
    let printed = workspace.launch(&mut python).succeeds().stdout();
    assert_eq!(printed.lines().last().unwrap(), format!("{counts:?}"));

    let recipe = format!(
        "model.name = {:?}\ntrain = {{ steps = 1, batch_size = 8 }}\nenvs.sft.train_dataset = 'sft.jsonl'",
        tiny_model("qwen3")
    );
    workspace.write("sft.toml", &recipe);
    workspace.rollcage("run sft.toml").succeeds();
}

#[test]
fn an_item_that_gives_no_row_for_want_of_scores_is_tried_again() {
    let workspace = workspace();
    let program = "import json, os, sys\n\
        for line in sys.stdin:\n    \
            index = json.loads(line)['index']\n    \
            is_down = index > 0 and os.path.exists('down')\n    \
            print(json.dumps({'error': 'it is down'} if is_down else {'reward': index}), flush=True)\n";
    workspace.write("reward.py", program);
    let recipe = workspace.text("tiny.toml").replace("envs.python", "envs.command");
    workspace.write(
        "tiny.toml",
        &recipe.replace("reward_funcs = ['size.py:size']", "command = 'python3 reward.py'"),
    );
    let line = "generate tiny.toml --format preference --out pairs.jsonl --count 3";
    workspace.write("down", "");
    workspace.rollcage(line).fails_with(&["3 items failed"]);
    std::fs::remove_file(workspace.path("down")).unwrap();
    workspace.rollcage(line).succeeds();
    assert_eq!(workspace.rows("pairs.jsonl").len(), 3);
    workspace.write("reward.py", &program.replace("index}", "-index}"));
    workspace.rollcage(line).fails_with(&["another `reward.py`"]);
}

#[test]
fn a_hosted_model_can_write_the_replies() {
    let workspace = workspace();
    workspace.write("size.py", "def size(completions): return [1 + len(it) for it in completions]");
    let mut worker = workspace.worker(&tiny_model("qwen3"), &[]);
    let url = Http::of(&mut worker).0;
    let line = format!(
        "generate tiny.toml --format sft --out rows.jsonl --count 3 --url {url}/v1 --model any"
    );
    workspace.rollcage(&line).succeeds();
    let rows = workspace.rows("rows.jsonl");
    assert!(rows.len() >= 3 && rows.iter().all(|row| row["completion"][0]["role"] == "assistant"));
}
