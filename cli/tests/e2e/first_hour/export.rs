//! `rollcage export`, against transformers and PEFT.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use serde_json::{Value, json};

use super::in_repository;
use crate::harness::*;

/// `TEST_EXPORT=MODEL,ADAPTER` adds weights of your own, such as those of the quick start.
#[tokio::test]
async fn transformers_and_peft_load_the_exports_and_give_our_log_probabilities() {
    let workspace = Workspace::new();
    workspace.run("run", &["train.steps=3", "optimizer.learning_rate=0.02"]).succeeds();
    let mut trained = vec![(tiny_model("qwen3"), "run/adapter".to_owned())];
    for model in ["llama-bf16", "llama-tied", "llama-biased", "qwen2-yarn-f16"].map(tiny_model) {
        trained.push((model.clone(), model + "/adapter"));
    }
    let own = std::env::var("TEST_EXPORT").unwrap_or_default();
    trained.extend(own.split_once(',').map(|(model, adapter)| (model.into(), adapter.into())));

    let messages = json!([{"role": "user", "content": "Translate «naïve 日本語» 1234.5"}]);
    let (prompt, mut cases, mut expected) =
        (chat(&messages, "", json!({})), Vec::new(), Vec::new());
    for (number, (model, adapter)) in trained.iter().enumerate() {
        let worker = Sampler::new(workspace.worker(model, &["--adapter", adapter]));
        let response =
            worker.generate(request(prompt.clone(), sampling(1.0, 32), 1)).await.unwrap();
        let (ids, sampled) = (response.prompt.clone(), trajectories(response).remove(0));
        let base = Sampler::new(workspace.worker(model, &[]));
        let (_, base) = base.score(prompt.clone(), std::slice::from_ref(&sampled.tokens)).await;
        assert!(max_difference(&base, &sampled.logprobs) > 0.05, "the adapter changes nothing");
        for (form, flags) in [("peft", &[][..]), ("merged", &["--merge"])] {
            let out = format!("{form}-{number}");
            let args = ["export", adapter, "--model", model, "--out", &out];
            workspace.start(&[&args[..], flags].concat()).succeeds();
            cases
                .push(json!({"folder": out, "messages": messages, "continuation": sampled.tokens}));
            expected.push((out, json!(ids), sampled.logprobs.clone()));
        }
    }
    workspace.write("cases.json", &Value::from(cases).to_string());
    let mut python = Command::new(from_test_script("TEST_PYTHON"));
    python.arg(in_repository("tests/first_hour/exported.py")).arg("cases.json");
    let answers = json_lines(&workspace.launch(&mut python).succeeds().stdout());
    assert_eq!(answers.len(), expected.len());
    for ((out, prompt, ours), theirs) in expected.into_iter().zip(answers) {
        let error = max_difference(&ours, &parse::<Vec<f32>>(&theirs["logprobs"]));
        println!("{out}: {error:e}");
        assert!(prompt == theirs["prompt"] && error < 1e-3, "{out}: {error}");
    }
}

#[tokio::test]
async fn a_runs_export_has_a_card_with_no_paths_and_can_be_served_in_half_the_size() {
    let workspace = Workspace::new();
    workspace.run("run", &["optimizer.learning_rate=0.02"]).succeeds();
    workspace.rollcage("export run --out whole --merge").succeeds();
    workspace.rollcage("export run --out half --merge --bf16").succeeds();
    let (card, rewards) =
        (workspace.text("whole/README.md"), workspace.series("run", "eval/reward"));
    let errors = workspace.series("run", "eval/se/reward");
    let [first, last] = [0, 2].map(|at| format!("{:.3} ± {:.3}", rewards[at], errors[at]));
    let row = format!("| `eval/reward` | {first} | {last} |");
    assert!(card.contains(&row) && card.contains("GRPO on judge (pairwise_judgement)"), "{card}");
    assert!(!card.contains(&tiny_model("")) && !card.contains("items.jsonl"), "{card}");

    assert!(card.contains("vllm serve . --dtype float32"), "{card}");

    let file = |name: &str| fs::metadata(workspace.path(name)).unwrap();
    let [whole, half] = ["whole/model.safetensors", "half/model.safetensors"].map(file);
    assert!(half.len() * 19 < whole.len() * 10);
    assert_eq!(whole.permissions().mode(), file("tiny.toml").permissions().mode());
    assert_eq!(read_json(workspace.path("half/config.json"))["dtype"], "bfloat16");
    let mut scores = Vec::new();
    for model in ["whole", "half"] {
        let worker = Sampler::new(workspace.worker(model, &[]));
        scores.push(worker.score(ids(&[1, 50, 60]), &[vec![70, 80, 90]]).await.1);
    }
    assert!(max_difference(&scores[0], &scores[1]) < 0.2, "{scores:?}");
}

#[test]
fn mistakes_are_named_and_nothing_is_overwritten_or_left_half_written() {
    let workspace = Workspace::new();
    workspace.copy_model("qwen3");
    workspace.run("run", &["train.steps=1", "model.name=./model"]).succeeds();
    workspace.rollcage("export absent --out new").fails_with(&["absent is not a folder"]);
    workspace.rollcage("export model --out new").fails_with(&["no adapter_config.json"]);
    workspace.rollcage("export run --out model --merge").fails_with(&["model is not empty"]);
    let other = format!("export run --out new --model {}", tiny_model("llama-tied"));
    workspace.rollcage(&other).fails_with(&["has shape"]);

    fs::rename(workspace.path("model"), workspace.path("moved")).unwrap();
    workspace.rollcage("export run --out new").fails_with(&["`./model`", "--model"]);
    workspace.write("moved/model.safetensors", "");
    workspace.rollcage("export run --out new --merge --model moved").fails_with(&["safetensors"]);
    assert!(!workspace.path("new").exists());

    fs::remove_dir_all(workspace.path("run/adapter")).unwrap();
    workspace.rollcage("export run --out new").fails_with(&["no weights yet"]);
}

#[test]
fn an_exports_auto_tokenizer_encodes_as_training_did() {
    let workspace = Workspace::new();
    let sets = "--set train.steps=1 --set train.batch_size=1 --set envs.sft.eval_dataset=";
    workspace.rollcage(&format!("run sft {sets}")).succeeds();
    workspace.rollcage("export runs/sft --out exported").succeeds();
    // SmolLM2's own class encodes several spaces before a digit otherwise.
    let compare = r#"
from tokenizers import Tokenizer
from transformers import AutoTokenizer
text = ">>> add(1, 2)\n    3\n"
trained = Tokenizer.from_file("exported/tokenizer.json").encode(text).ids
loaded = AutoTokenizer.from_pretrained("exported").encode(text)
assert loaded == trained, (loaded, trained)
"#;
    let mut python = Command::new(from_test_script("TEST_PYTHON"));
    workspace.launch(python.args(["-c", compare])).succeeds();
}
