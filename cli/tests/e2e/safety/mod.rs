//! With default settings: no work is lost, no stranger gets in, and no score is untrue.

mod adapters;
mod atropos;
mod held_out;
mod registrations;
mod scores;
#[cfg(target_os = "linux")]
mod strangers;
mod trainers;
mod weights;

use std::fs;

use serde_json::{Value, json};

use crate::harness::*;

impl Workspace {
    fn adapter_bytes(&self, folder: &str) -> Vec<u8> {
        fs::read(self.path(folder).join("adapter_model.safetensors")).unwrap()
    }

    fn write_prompts(&self, name: &str, numbers: impl IntoIterator<Item = u32>) {
        self.write_rows(
            name,
            numbers.into_iter().map(|n| json!({"prompt": format!("q{n}"), "n": n})),
        );
    }

    /// Makes `tiny.toml` one `command` environment, whose reward is a Python expression in `n`, the
    /// item's number, and `reply`.
    fn with_reward(expression: &str) -> Self {
        let workspace = Self::new();
        workspace.write_prompts("train.jsonl", 100..120);
        workspace.write_prompts("held.jsonl", 0..20);
        let script = format!(
            "import json, sys\n\
             for line in sys.stdin:\n    \
                 asked = json.loads(line)\n    \
                 n, reply = asked['item']['n'], asked['completion']\n    \
                 print(json.dumps({{'reward': {expression}}}), flush=True)"
        );
        workspace.write("reward.py", &script);
        let recipe = format!(
            "model.name = {:?}\ntrain = {{ steps = 2, batch_size = 8, max_staleness = 0 }}\n\
             [envs.command]\ncommand = 'python3 -S reward.py'\ntrain_dataset = 'train.jsonl'\n\
             eval_dataset = 'held.jsonl'\ngroup_size = 4\ntrain_max_tokens = 8\neval_max_tokens = 1",
            tiny_model("qwen3")
        );
        workspace.write("tiny.toml", &recipe);
        workspace
    }

    fn envctl_at(&self, server: &str, line: &str) -> Process {
        self.envctl(
            &[&Vec::from_iter(line.split_whitespace())[..], &["--server", server, "--json"]]
                .concat(),
        )
    }

    /// The whole rows of a log that is being written.
    fn rows_so_far(&self, name: &str) -> Vec<Value> {
        let text = fs::read_to_string(self.path(name)).unwrap_or_default();
        text.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
    }
}
