//! Each family of models, from a run to its exports. `sampling` and the trainer's own tests hold
//! the same models against transformers and PEFT.

mod published;

use serde_json::json;

use crate::harness::*;

const TOLERANCE: f32 = 2e-4;
const NF4: &str = "model.quantize=nf4";
const EXPERTS: &str = "lora.experts=true";

/// Two steps on long prompts, whose replies leave every window and every chunk behind.
pub(crate) fn sampled_recipe(model: &str) -> String {
    format!(
        "model.name = {:?}\noptimizer.learning_rate = 3e-3\nlora.rank = 4\n\
         train = {{ steps = 2, batch_size = 8, max_staleness = 0 }}\n\
         envs.synthetic = {{ group_size = 4, prompt_words = 20, train_max_tokens = 40 }}",
        tiny_model(model)
    )
}

/// Each is a tiny model with the settings of its run.
async fn train_as_they_sample_and_load_back(runs: &[(&str, &[&str])]) {
    let workspace = Workspace::new();
    let messages = json!([{"role": "user", "content": "What is honey? ".repeat(4)}]);
    let continuation = Vec::from_iter(40..90);
    // Each export, with what our worker says under the run's adapter.
    let mut exports = Vec::new();
    for (index, &(family, settings)) in runs.iter().enumerate() {
        let out = format!("run-{index}");
        workspace.write("tiny.toml", &sampled_recipe(family));
        workspace.run(&out, settings).succeeds();
        let gaps = workspace.series(&out, "train/sampler_gap_max");
        assert!(
            gaps.len() == 2 && gaps.iter().all(|&gap| gap < TOLERANCE.into()),
            "{family}: {gaps:?}"
        );

        let worker = Sampler::new(workspace.worker(&out, &[]));
        let prompt = chat(&messages, "", json!({}));
        let (_, ours) = worker.score(prompt, std::slice::from_ref(&continuation)).await;
        workspace.rollcage(&format!("export {out} --out {out}-merged --merge")).succeeds();
        workspace.rollcage(&format!("export {out} --out {out}-adapter")).succeeds();
        exports.push((format!("{out}-merged"), "-".to_owned(), family, settings, ours.clone()));
        exports.push((tiny_model(family), format!("{out}-adapter"), family, settings, ours));
    }

    let case = json!({"messages": messages, "reply_prefix": "", "continuation": continuation});
    let models = Vec::from_iter(exports.iter().map(|(model, adapter, ..)| [&model[..], adapter]));
    let answers = workspace.ask_peft_about_each(&models, &[case]);
    assert_eq!(answers.len(), exports.len());
    for ((_, adapter, family, settings, ours), theirs) in exports.iter().zip(answers) {
        let error = |key: &str| max_difference(ours, &parse::<Vec<f32>>(&theirs[0][key]));
        let what = format!("{family} with {settings:?}");
        if adapter == "-" {
            assert!(error("base") < TOLERANCE, "{what}, merged: {}", error("base"));
            continue;
        }
        assert!(error("base") > 0.02, "{what}: the run changed nothing");
        // There the base is not rounded, as it was in training.
        let is_as_trained = !settings.contains(&NF4);
        assert_eq!(error("adapter") < TOLERANCE, is_as_trained, "{what}: {}", error("adapter"));
    }
}

#[tokio::test]
async fn dense_families() {
    let all = [
        "mistral",
        "ministral3",
        "olmo3",
        "phi3",
        "granite",
        "gemma4",
        "gemma4-k-is-v",
        "gemma3-wrapped",
    ];
    train_as_they_sample_and_load_back(&all.map(|family| (family, &[][..]))).await;
}

#[tokio::test]
async fn mixtures_of_experts_and_hybrids() {
    train_as_they_sample_and_load_back(&[
        ("qwen3_moe", &[]),
        ("qwen3_moe", &[EXPERTS]),
        ("granitemoe", &[EXPERTS]),
        ("gpt_oss", &[EXPERTS]),
        ("qwen3_5", &[]),
        ("qwen3_5_moe", &[EXPERTS]),
        ("qwen3_next", &[EXPERTS]),
    ])
    .await;
}

#[tokio::test]
async fn smaller_weights() {
    train_as_they_sample_and_load_back(&[
        ("qwen3-fp8", &[]),
        ("gpt_oss-mxfp4", &[]),
        ("olmo2", &[NF4]),
        ("qwen3_5_moe", &[NF4, EXPERTS]),
        ("gpt_oss", &[NF4]),
    ])
    .await;
}

#[test]
fn a_run_keeps_its_rounding_and_hands_it_to_workers_in_other_processes() {
    let workspace = Workspace::new();
    workspace.write("tiny.toml", &sampled_recipe("qwen3_moe"));
    let apart = "run tiny.toml --out out --worker-devices cpu --trainer-devices cpu";
    workspace.rollcage(&format!("{apart} --set {NF4}")).succeeds();
    let gaps = workspace.series("out", "train/sampler_gap_max");
    assert!(gaps.len() == 2 && gaps.iter().all(|&gap| gap < TOLERANCE.into()), "{gaps:?}");
    workspace.run("out", &["train.steps=3"]).fails_with(&["model.quantize"]);
}

#[test]
fn what_a_model_has_no_place_for_is_refused() {
    let workspace = Workspace::new();
    workspace.write("tiny.toml", &sampled_recipe("phi3"));
    workspace.run("out", &[EXPERTS]).fails_with(&["this model has no experts"]);
    workspace
        .run("out", &["lora.target_modules=['q_proj']"])
        .fails_with(&["names q_proj, which this model lacks", "qkv_proj"]);
    workspace.rollcage("run tiny.toml --dry-run --set lora.target_modules=all-linear").succeeds();

    std::fs::create_dir(workspace.path("hybrid")).unwrap();
    rollcage_model::ModelFiles::random("Qwen3.5-0.8B", &workspace.path("hybrid")).unwrap();
    workspace
        .rollcage("inference-worker --model hybrid --kv-cache-mib 30 --grpc 127.0.0.1:0 --http 127.0.0.1:0")
        .fails_with(&["recurrent states need at least 41"]);
}

#[test]
fn an_exported_adapter_finds_its_base_from_any_folder() {
    let workspace = Workspace::new();
    workspace.copy_model("granite");
    workspace.rollcage("export model/adapter --model model --out exported").succeeds();
    let config = read_json(workspace.path("exported/adapter_config.json"));
    let base = std::path::Path::new(config["base_model_name_or_path"].as_str().unwrap());
    assert!(base.is_absolute() && base.join("config.json").exists(), "{base:?}");
}
