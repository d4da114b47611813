//! Runs that train every weight: what they leave, and how their weights reach the workers.

use std::fs;

use rollcage_proto::client::Server;
use rollcage_proto::v1::*;
use rollcage_proto::{BASE_WEIGHTS, rpc};
use serde_json::{Value, json};

use crate::gate::{self, column, table};
use crate::harness::*;

const FULL: &str = "train.tuning=full";
const BF16: &str = "--precision=bf16";

fn digests(workspace: &Workspace, out: &str) -> Vec<String> {
    workspace
        .rows(&format!("{out}/batches.jsonl"))
        .iter()
        .map(|row| parse(&row["weights"]))
        .collect()
}

fn files_in(workspace: &Workspace, folder: &str) -> Vec<String> {
    let files = fs::read_dir(workspace.path(folder)).unwrap().flatten();
    files.map(|file| file.file_name().into_string().unwrap()).collect()
}

fn question(weights: Option<Version>, tokens: u32) -> GenerateRequest {
    GenerateRequest { weights, ..request(ids(&[1, 50, 60]), sampling(1.0, tokens), 4) }
}

#[test]
fn a_run_is_the_same_in_one_process_in_several_and_when_it_is_killed() {
    let workspace = Workspace::new();
    let steps = "train.steps=12";
    workspace.run("calm", &[FULL, steps]).succeeds();
    workspace.run("killed", &[FULL, steps]).kill_at("step  6/");
    workspace.run("killed", &[FULL, steps]).succeeds();
    workspace
        .rollcage(&format!(
            "run tiny.toml --out apart --worker-devices cpu,cpu --set {FULL} --set {steps}"
        ))
        .succeeds();
    for out in ["killed", "apart"] {
        assert_eq!(digests(&workspace, out), digests(&workspace, "calm"), "{out}");
        assert_eq!(
            workspace.text(&format!("{out}/samples/eval.jsonl")),
            workspace.text("calm/samples/eval.jsonl")
        );
    }
    assert!(workspace.series("calm", "train/sampler_gap_max").iter().all(|&gap| gap < 1e-4));
    assert_eq!(workspace.series("calm", "weights/sent_bytes"), [0.0; 12]);
    // Each has an index, a manifest and one part.
    assert!(files_in(&workspace, "apart/queue/weights").len() <= 2 * 3);

    workspace.run("calm", &[steps]).fails_with(&["another `train.tuning`"]);
    for (set, expected) in [
        ("model.quantize=nf4", "model.quantize is for frozen weights"),
        ("model.adapter=calm", "rollcage export --merge"),
    ] {
        workspace.run("refused", &[FULL, set]).fails_with(&[expected]);
    }
    workspace.run("refused", &["model.adapter=calm/weights"]).fails_with(&["rollcage export"]);
    workspace
        .run("refused", &["train.sharding=full", "train.recompute=never"])
        .fails_with(&["train.recompute"]);
}

#[tokio::test]
async fn an_export_loads_in_transformers_and_scores_as_the_run_does() {
    let workspace = Workspace::new();
    let messages = json!([{"role": "user", "content": "What is 2 + 2?"}]);
    let reply = vec![40, 41, 200, 7];
    let families = ["llama-bf16", "qwen2", "qwen3_moe", "gpt_oss", "qwen3_5", "gemma4"];
    let exports = families.map(|family| format!("{family}-export"));
    let mut ours = Vec::new();
    for (family, export) in families.into_iter().zip(&exports) {
        let model = format!("model.name={}", tiny_model(family));
        workspace
            .run(family, &[FULL, &model, "train.steps=1", "envs.synthetic.train_max_tokens=3"])
            .succeeds();
        workspace.start(&["export", family, "--out", export]).succeeds();
        let mut scores = Vec::new();
        for model in [family, export, &tiny_model(family)] {
            let worker = Sampler::new(workspace.worker(model, &[]));
            scores.push(
                worker.score(chat(&messages, "", json!({})), std::slice::from_ref(&reply)).await.1,
            );
        }
        assert!(
            scores[0] == scores[1] && max_difference(&scores[0], &scores[2]) > 0.01,
            "{family}: {scores:?}"
        );
        ours.push(scores.remove(0));
    }
    let case = json!({"messages": messages, "reply_prefix": "", "continuation": reply});
    let theirs = workspace
        .ask_peft_about_each(&exports.each_ref().map(|export| [export.as_str(), "-"]), &[case]);
    for ((family, ours), theirs) in families.iter().zip(ours).zip(theirs) {
        let error = max_difference(&ours, &parse::<Vec<f32>>(&theirs[0]["base"]));
        assert!(error < 2e-4, "{family}: {error}");
    }
    assert!(workspace.text("qwen2-export/README.md").contains("Every weight was trained"));
}

#[test]
fn eval_and_chat_take_a_moved_run_and_refuse_a_damaged_one_or_another_base() {
    let workspace = Workspace::new();
    workspace.run("out", &[FULL, "optimizer.learning_rate=1e-2"]).succeeds();
    fs::rename(workspace.path("out"), workspace.path("moved")).unwrap();
    workspace.rollcage("eval tiny.toml --adapter moved --out again").succeeds();
    let replies = |file: &str, step: u64| {
        let rows = workspace.rows(file).into_iter().filter(|row| row["step"] == step);
        Vec::from_iter(rows.map(|row| row["messages"].clone()))
    };
    let last = replies("moved/samples/eval.jsonl", 6);
    assert!(!last.is_empty() && replies("again/samples/eval.jsonl", 0) == last);

    let said =
        workspace.rollcage("chat moved --prompt Hello --max-tokens 20 --json").succeeds().stdout();
    let answer: Value = json_lines(&said).remove(0);
    assert_ne!(answer["base"], answer["trained"]);

    let other = tiny_model("qwen3-sliding");
    workspace
        .start(&["export", "moved", "--out", "model", "--model", &other])
        .fails_with(&["trained from another model"]);
    let checkpoint: String =
        parse(&read_json(workspace.path("moved/weights/trained.json"))["checkpoint"]);
    let part = checkpoint.replace(".safetensors", ".part-1.safetensors");
    workspace.write(&format!("moved/checkpoints/{part}"), "cut short");
    workspace.rollcage("export moved --out model").fails_with(&[&part, "damaged"]);
}

#[tokio::test]
async fn the_gate_takes_back_every_weight_and_keeps_the_best_rounds() {
    let workspace = Workspace::new();
    gate::prepare(&workspace, "out", json!([0.5, 0.4, 0.6, 0.585, 0.57]));
    workspace.run("out", &[FULL]).succeeds();
    let rows = table(&workspace, "out");
    assert_eq!(column(&rows, "decision"), json!(["base", "revert", "keep", "keep", "revert"]));
    assert!(rows[1]["weights"] == rows[0]["weights"] && rows[4]["weights"] == rows[3]["weights"]);

    let mut answers = Vec::new();
    for model in ["out", "out/kept/round-3", "out/kept/round-2"] {
        answers.push(
            Sampler::new(workspace.worker(model, &[])).score(ids(&[1]), &[vec![50, 60]]).await.1,
        );
    }
    assert!(answers[0] == answers[1] && answers[1] != answers[2]);
    assert!(workspace.text("out/FINAL_POLICY.txt").trim_end().ends_with("kept/round-2"));
}

/// A rollout server and a host, to which a test adds workers and a trainer.
struct Cluster {
    workspace: Workspace,
    model: String,
    address: String,
    _roles: [Process; 2],
}

impl Cluster {
    fn start(model: String) -> Self {
        let workspace = Workspace::new();
        let mut server = workspace.rollout_server(ANY_PORT);
        let address = server.grpc_address();
        let host = workspace.start(&["env-host", "--server", &address]);
        Self { workspace, model, address, _roles: [server, host] }
    }

    fn worker(&self, more: &[&str]) -> Sampler {
        Sampler::new(
            self.workspace
                .worker(&self.model, &[&["--server", &self.address, BF16], more].concat()),
        )
    }

    /// Returns the head that it leaves.
    async fn train(&self, steps: u64, rate: f64) -> Version {
        let recipe = format!(
            "model.name = {:?}\noptimizer.learning_rate = {rate:e}\n\
             train = {{ tuning = 'full', steps = {steps}, batch_size = 8, max_staleness = 1, checkpoint_every = 99 }}\n\
             envs.synthetic = {{ group_size = 4, prompt_words = 12, train_max_tokens = 8 }}",
            self.model
        );
        self.workspace.write("full.toml", &recipe);
        self.workspace
            .start(&["trainer", "full.toml", "--server", &self.address, "--out", "out", BF16])
            .succeeds();
        let server = Server::new(&self.address).unwrap();
        rpc!(server, status, StatusRequest {}).await.unwrap().head.unwrap()
    }

    /// At a small rate, a worker that follows each step and one that joins late both end as the trainer does.
    async fn follow_small_steps(&self, steps: u64, rate: f64) -> f64 {
        let early = self.worker(&[]);
        let head = self.train(steps, rate).await;
        assert_eq!(
            (head.whole_step, Some(&head.digest)),
            (Some(0), digests(&self.workspace, "out").last())
        );
        let from_files = Sampler::new(self.workspace.worker("out", &[BF16]));
        let expected = trajectories(from_files.generate(question(None, 5)).await.unwrap());
        for worker in [early, self.worker(&[])] {
            let response = worker.generate(question(Some(head.clone()), 5)).await.unwrap();
            assert_eq!(response.weights_digest, head.digest);
            assert_eq!(trajectories(response), expected);
        }
        let [sent, whole] = ["sent", "whole"]
            .map(|it| self.workspace.series("out", &format!("weights/{it}_bytes")));
        let shares = Vec::from_iter(sent.iter().zip(whole).map(|(sent, whole)| sent / whole));
        println!("each publish, as a share of the whole weights: {shares:.4?}");
        shares.into_iter().fold(0.0, f64::max)
    }
}

#[tokio::test]
async fn small_steps_travel_as_differences_and_lose_nothing() {
    let largest = Cluster::start(tiny_model("llama-bf16")).follow_small_steps(8, 1e-5).await;
    assert!(largest < 0.2, "{largest}");
}

#[tokio::test]
#[ignore = "takes minutes; bench/long-tests runs it"]
async fn a_real_models_publish_is_under_a_tenth_of_its_weights() {
    let largest = Cluster::start(MODEL.into()).follow_small_steps(10, 1e-6).await;
    assert!(largest <= 0.1, "{largest}");
}

#[tokio::test]
async fn a_request_may_move_on_to_newer_weights_and_the_untrained_ones_stay_only_if_asked() {
    let cluster = Cluster::start(tiny_model("llama-bf16"));
    let [plain, keeping] = [cluster.worker(&[]), cluster.worker(&["--keep-untrained"])];
    let old = cluster.train(2, 1e-3).await;
    let new = cluster.train(6, 1e-3).await;
    plain.generate(question(Some(new.clone()), 1)).await.unwrap();

    let moved_on =
        plain.generate(question(Some(Version { or_newer: true, ..old.clone() }), 1)).await.unwrap();
    assert_eq!((moved_on.weights_digest, moved_on.weights_step), (new.digest.clone(), Some(6)));
    // Its files have been deleted, and nothing else may stand in for it.
    assert!(plain.generate(question(Some(old), 1)).await.is_err());

    let base = || question(Some(Version { digest: BASE_WEIGHTS.into(), ..Default::default() }), 5);
    assert!(plain.generate(base()).await.unwrap_err().message().contains("--keep-untrained"));
    let untrained = Sampler::new(cluster.workspace.worker(&cluster.model, &[BF16]));
    let expected = trajectories(untrained.generate(question(None, 5)).await.unwrap());
    assert_ne!(trajectories(keeping.generate(question(Some(new), 5)).await.unwrap()), expected);
    assert_eq!(trajectories(keeping.generate(base()).await.unwrap()), expected);
}

#[test]
#[ignore = "takes minutes; bench/long-tests runs it"]
fn the_quick_start_learns_with_every_weight() {
    let workspace = Workspace::new();
    workspace.rollcage("run quickstart-full").succeeds();
    let accuracy = workspace.series("runs/quickstart-full", "eval/percent_correct");
    assert!(accuracy[0] < 0.4 && *accuracy.last().unwrap() >= 0.9, "{accuracy:?}");
}

#[test]
fn a_run_that_goes_on_from_anothers_checkpoints_leaves_that_one_its_weights() {
    let workspace = Workspace::new();
    let run = |more: &str| {
        workspace.rollcage(&format!("run tiny.toml --set {FULL} --checkpoints shared {more}"))
    };
    run("--out first").succeeds();
    run("--out second").fails_with(&["--restore", "its own --checkpoints"]);
    run("--out second --restore --set train.steps=16").succeeds();
    for name in ["first", "second"] {
        workspace.rollcage(&format!("chat {name} --prompt hi --max-tokens 2")).succeeds();
    }
}
