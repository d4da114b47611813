//! Runs that earlier releases left half done, which this one has to open and finish.
//!
//! Each archive in `cli/tests/fixtures` is a killed run with its queue, in a file or in Redis. A new
//! format adds its own with `RECORD_FIXTURES=1 scripts/test first_hour::stored`, and never changes an older one.

use std::fs;
use std::path::PathBuf;

use rollcage_kernels::cpu::Cpu;
use rollcage_model::manifest::FORMAT;
use rollcage_model::{ModelFiles, Transformer};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Map, Value, json};

use super::in_repository;
use crate::harness::*;
use crate::services::Redis;

const CHECKPOINT: usize = 20;
const RECIPE: &str = r#"
model.name = "./model"
lora.rank = 1
train = { steps = 1000, batch_size = 8, max_staleness = 2, checkpoint_every = 20 }
optimizer.learning_rate = 0.01

[envs.pairwise_judgement]
train_dataset = "items.jsonl"
custom_system_prompt = ""
num_choices = 2
verdict_only = true
group_size = 4
ensure_scores_are_not_same = false
num_rollouts_to_keep = 1

[envs.synthetic]
group_size = 4
prompt_words = 2
train_max_tokens = 4
"#;

/// The same bytes on every machine, since the fixtures hold their digest. It must never change.
fn write_model(workspace: &Workspace) {
    const WIDTH: usize = 16;
    fs::create_dir(workspace.path("model")).unwrap();
    let write =
        |name: &str, json: Value| workspace.write(&format!("model/{name}"), &json.to_string());
    let vocabulary = Map::from_iter((0..128u8).map(|id| (char::from(id).into(), id.into())));
    write("tokenizer.json", json!({"model": {"type": "BPE", "vocab": vocabulary, "merges": []}}));
    write("tokenizer_config.json", json!({"chat_template": "{{ messages[-1].content }}"}));
    write(
        "config.json",
        json!({
            "model_type": "llama", "num_hidden_layers": 1, "hidden_size": WIDTH, "intermediate_size": WIDTH,
            "num_attention_heads": 1, "vocab_size": 128, "max_position_embeddings": 512, "tie_word_embeddings": true,
        }),
    );
    let linears =
        ["q", "k", "v", "o"].map(|name| format!("layers.0.self_attn.{name}_proj")).into_iter();
    let linears =
        linears.chain(["gate", "up", "down"].map(|name| format!("layers.0.mlp.{name}_proj")));
    let norms = ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"];
    let shapes = (linears.map(|name| (name, vec![WIDTH, WIDTH])))
        .chain(norms.map(|name| (name.into(), vec![WIDTH])))
        .chain([("embed_tokens".into(), vec![128, WIDTH])]);
    let mut state = 1u32;
    let mut next = || {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        (f32::from((state >> 24) as i8) / 256.0).to_le_bytes()
    };
    let tensors = Vec::from_iter(shapes.map(|(name, shape)| {
        let bytes = Vec::from_iter((0..shape.iter().product()).flat_map(|_| next()));
        (format!("model.{name}.weight"), shape, bytes)
    }));
    let views = tensors.iter().map(|(name, shape, bytes)| {
        (name, TensorView::new(Dtype::F32, shape.clone(), bytes).unwrap())
    });
    safetensors::serialize_to_file(views, None, &workspace.path("model/model.safetensors"))
        .unwrap();
}

/// A rollout server on the run's queue, and its address.
fn serve(workspace: &Workspace, redis: Option<&Redis>) -> (Process, String) {
    let store = redis.map_or("--data run/queue".into(), |redis| {
        format!("--data weights --redis {}", redis.url())
    });
    let mut server =
        workspace.rollcage(&format!("rollout-server --grpc {ANY_PORT} --http {ANY_PORT} {store}"));
    let address = server.grpc_address();
    (server, address)
}

/// The process that trains, and those that it needs.
fn train(workspace: &Workspace, redis: Option<&Redis>, recipe: &str) -> (Process, Vec<Process>) {
    if redis.is_none() {
        return (workspace.rollcage(&format!("run {recipe} --out run")), Vec::new());
    }
    let (server, address) = serve(workspace, redis);
    let worker = workspace.worker("./model", &["--server", &address]);
    let host = workspace.rollcage(&format!("env-host --server {address}"));
    (
        workspace.rollcage(&format!("trainer {recipe} --out run --server {address}")),
        vec![server, worker, host],
    )
}

fn counts(workspace: &Workspace, redis: Option<&Redis>) -> Value {
    let (_server, address) = serve(workspace, redis);
    let status = workspace.status(&address);
    let names = ["accepted", "queued", "leased", "trained", "dropped", "committed_step"];
    Value::from_iter(names.map(|name| (name, status[name].clone())))
}

fn start_redis(workspace: &Workspace) -> Redis {
    Redis::start(workspace, &["--appenddirname", "redis"])
}

fn record(on_redis: bool) {
    let workspace = Workspace::new();
    write_model(&workspace);
    workspace.write("first.toml", RECIPE);
    let redis = on_redis.then(|| start_redis(&workspace));
    let (trainer, others) = train(&workspace, redis.as_ref(), "first.toml");
    trainer.kill_at(&format!(" {}/1000", CHECKPOINT + 3));
    drop(others);
    // Opening a queue can change it, so what is kept is packed first.
    let (kind, queue) = if on_redis { ("redis", "redis weights") } else { ("embedded", "") };
    workspace.shell(&format!("tar -cf kept.tar items.jsonl run {queue}"), &[]).succeeds();
    workspace.write("counts.json", &counts(&workspace, redis.as_ref()).to_string());
    let archive = fixtures().join(format!("format-{FORMAT}-{kind}.tar.gz"));
    let pack =
        format!("tar -rf kept.tar counts.json && gzip -9n <kept.tar >'{}'", archive.display());
    workspace.shell(&pack, &[]).succeeds();
}

fn fixtures() -> PathBuf {
    in_repository("cli/tests/fixtures")
}

fn finish(archive: PathBuf) {
    let workspace = Workspace::new();
    write_model(&workspace);
    workspace.shell(&format!("tar -xzf '{}'", archive.display()), &[]).succeeds();
    let redis = workspace.path("redis").exists().then(|| start_redis(&workspace));
    let stored = read_json(workspace.path("counts.json"));
    assert_eq!(counts(&workspace, redis.as_ref()), stored);
    assert!(stored["committed_step"] == CHECKPOINT && stored["leased"].as_u64() >= Some(6));
    workspace.rollcage("export run --out exported --merge").succeeds();

    let progress = || {
        let groups =
            workspace.rows("run/batches.jsonl").into_iter().map(|row| row["groups"].clone());
        (Vec::from_iter(groups), workspace.series("run", "train/entropy"))
    };
    let (groups_before, entropy_before) = progress();
    let steps = 2 * CHECKPOINT;
    // The first release's run held out its own training items, which no run may do now.
    let recipe = format!(
        "run/recipe.toml --set train.steps={steps} --set envs.pairwise_judgement.eval_dataset="
    );
    let (trainer, others) = train(&workspace, redis.as_ref(), &recipe);
    assert!(trainer.succeeds().stderr().contains(&format!("resuming after step {CHECKPOINT}")));
    drop(others);

    // The steps after the checkpoint are taken again, on the groups that the queue kept. They agree
    // with the first try only if the weights, the optimizer's state and the groups were all read rightly.
    let (groups, entropy) = progress();
    assert!(groups.len() == steps && groups.starts_with(&groups_before));
    assert!(entropy_before.len() >= CHECKPOINT + 3);
    for (before, after) in entropy_before.iter().zip(entropy) {
        assert!((before - after).abs() < 1e-5, "{before} became {after}");
    }
    assert_eq!(counts(&workspace, redis.as_ref())["trained"], 2 * steps);
}

#[test]
fn a_models_fingerprints_never_change() {
    let workspace = Workspace::new();
    write_model(&workspace);
    let files = ModelFiles::open(&workspace.path("model")).unwrap();
    let model = Transformer::<Cpu>::load(&files, &Default::default()).unwrap();
    let fingerprints = [1, 2].map(|format| model.fingerprint().in_format(format).unwrap());
    let pinned = ["bc084f4c6e14bc41058be99b47c4456a", "64e16038b33859abc253cbc795160b88"];
    assert_eq!(fingerprints, pinned);
}

#[test]
fn the_killed_runs_of_every_release_are_opened_and_finished() {
    if std::env::var_os("RECORD_FIXTURES").is_some() {
        [false, true].into_iter().for_each(record);
    }
    let archives =
        Vec::from_iter(fs::read_dir(fixtures()).unwrap().map(|entry| entry.unwrap().path()));
    assert!(archives.len() >= 4);
    archives.into_iter().for_each(finish);
}
