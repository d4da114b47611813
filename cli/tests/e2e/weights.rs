//! Weights on their way from a trainer to the workers. The test plays the trainer.

use std::fs;

use rollcage_kernels::cpu::Cpu;
use rollcage_model::manifest::Files;
use rollcage_model::{Adapter, Fingerprint, ModelFiles, Transformer};
use rollcage_proto::client::Server;
use rollcage_proto::rpc;
use rollcage_proto::v1::*;
use tonic::{Code, Status};

use crate::harness::*;

const PROMPT: [u32; 3] = [1, 50, 60];

fn fingerprint(files: &ModelFiles) -> Fingerprint {
    Transformer::<Cpu>::load(files, &Default::default()).unwrap().fingerprint().clone()
}

/// Serves one run, whose weights are the tiny model's adapter at several strengths.
struct Publisher {
    server: Server,
    address: String,
    token: String,
    adapter: Adapter,
    base: Fingerprint,
    _process: Process,
}

impl Publisher {
    async fn start(workspace: &Workspace) -> Self {
        let mut process = workspace.rollout_server(ANY_PORT);
        let (address, folder) =
            (process.grpc_address(), std::path::PathBuf::from(tiny_model("qwen3")));
        let files = ModelFiles::open(&folder).unwrap();
        let base = fingerprint(&files);
        let server = Server::new(&address).unwrap();
        let plan = Plan { model: base.to_string(), batch_size: 2, ..Default::default() };
        let token = rpc!(server, attach, plan).await.unwrap().token;
        let adapter = Adapter::load(&folder.join("adapter"), &files.architecture).unwrap();
        Self { server, address, token, adapter, base, _process: process }
    }

    fn scaled(&self, strength: f32) -> Adapter {
        Adapter {
            values: self.adapter.values.iter().map(|value| value * strength).collect(),
            ..self.adapter.clone()
        }
    }

    async fn store(&self, files: Files) -> Version {
        self.server.put_weights(&self.token, 7, files.manifest, files.parts).await.unwrap()
    }

    /// A commit of the same step makes its weights the head.
    async fn make_head(&self, weights: &Version) -> Result<Done, Status> {
        let previous =
            rpc!(self.server, status, StatusRequest {}).await?.committed.unwrap_or_default().name;
        let checkpoint = Checkpoint {
            name: weights.digest.clone(),
            weights: Some(weights.clone()),
            ..Default::default()
        };
        let request = CommitRequest {
            token: self.token.clone(),
            previous,
            checkpoint: Some(checkpoint),
            stage_end: 7,
            stage: None,
        };
        rpc!(self.server, commit, request).await
    }

    async fn publish(&self, strength: f32) -> Version {
        let version = self.store(self.scaled(strength).publish(&self.base)).await;
        self.make_head(&version).await.unwrap();
        version
    }

    /// Returns once the worker has offered itself for rollouts.
    async fn follower(&self, workspace: &Workspace) -> Sampler {
        let worker =
            Sampler::new(workspace.worker(&tiny_model("qwen3"), &["--server", &self.address]));
        for _ in 0..10_000 {
            if !rpc!(self.server, status, StatusRequest {}).await.unwrap().workers.is_empty() {
                return worker;
            }
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
        }
        panic!("the worker never joined: {}", worker.process.stderr());
    }

    /// What a new worker says with these weights as a PEFT folder.
    async fn fresh_answer(
        &self,
        workspace: &Workspace,
        strength: f32,
        request: GenerateRequest,
    ) -> GenerateResponse {
        self.scaled(strength).save(&workspace.path("peft"), &Default::default()).unwrap();
        Sampler::new(workspace.worker(&tiny_model("qwen3"), &["--adapter", "peft"]))
            .generate(request)
            .await
            .unwrap()
    }
}

fn question(weights: Option<&Version>, tokens: u32) -> GenerateRequest {
    GenerateRequest { weights: weights.cloned(), ..request(ids(&PROMPT), sampling(1.0, tokens), 8) }
}

#[tokio::test]
async fn the_base_model_can_be_asked_for_whatever_the_head_is() {
    let workspace = Workspace::new();
    let publisher = Publisher::start(&workspace).await;
    publisher.publish(1.0).await;
    let (follower, plain) = (
        publisher.follower(&workspace).await,
        Sampler::new(workspace.worker(&tiny_model("qwen3"), &[])),
    );
    let base = Version { digest: rollcage_proto::BASE_WEIGHTS.into(), ..Default::default() };
    let expected = plain.generate(question(None, 5)).await.unwrap();
    assert_eq!(follower.generate(question(Some(&base), 5)).await.unwrap(), expected);
    assert_ne!(
        follower.generate(question(None, 5)).await.unwrap().completions,
        expected.completions
    );
}

#[tokio::test]
async fn a_late_worker_joins_with_the_head_and_old_requests_keep_their_version() {
    let workspace = Workspace::new();
    let publisher = Publisher::start(&workspace).await;
    let old = publisher.publish(1.0).await;
    let worker = publisher.follower(&workspace).await;
    assert_eq!(worker.generate(question(None, 1)).await.unwrap().weights_digest, old.digest);

    let swap = async {
        let new = publisher.publish(-0.5).await;
        worker.generate(question(Some(&new), 5)).await.unwrap()
    };
    let (during, after) = tokio::join!(worker.generate(question(Some(&old), 500)), swap);
    assert_eq!(during.unwrap(), publisher.fresh_answer(&workspace, 1.0, question(None, 500)).await);
    assert_eq!(after, publisher.fresh_answer(&workspace, -0.5, question(None, 5)).await);
    assert_ne!(
        trajectories(after),
        trajectories(worker.generate(question(Some(&old), 5)).await.unwrap())
    );
}

#[tokio::test]
async fn weights_that_do_not_load_are_refused_and_the_old_ones_keep_serving() {
    let workspace = Workspace::new();
    let publisher = Publisher::start(&workspace).await;
    let good = publisher.publish(1.0).await;
    let mut worker = publisher.follower(&workspace).await;

    let unknown = Version { digest: "0".repeat(64), ..good.clone() };
    assert_eq!(publisher.make_head(&unknown).await.unwrap_err().code(), Code::NotFound);

    let files = publisher.scaled(2.0).publish(&publisher.base);
    let torn = publisher.store(files.clone()).await;
    let part = format!("{:010}-{}.part-{}.safetensors", torn.step, torn.digest, files.parts[0].0);
    let stored = workspace.path("queue/weights").join(part);
    let whole = fs::read(&stored).unwrap();
    fs::write(&stored, &whole[..whole.len() / 2]).unwrap();
    let other = fingerprint(&ModelFiles::open(tiny_model("qwen2").as_ref()).unwrap());
    let foreign = publisher.store(publisher.scaled(3.0).publish(&other)).await;
    let poisoned = publisher.store(publisher.scaled(f32::NAN).publish(&publisher.base)).await;
    for (version, expected) in
        [(&foreign, "other base weights"), (&poisoned, "not finite"), (&torn, "digest")]
    {
        publisher.make_head(version).await.unwrap();
        worker.process.says(expected);
        assert!(
            worker
                .generate(question(Some(version), 1))
                .await
                .unwrap_err()
                .message()
                .contains(expected)
        );
        assert_eq!(worker.generate(question(None, 1)).await.unwrap().weights_digest, good.digest);
    }
    fs::write(&stored, whole).unwrap();
    assert_eq!(
        worker.generate(question(Some(&torn), 1)).await.unwrap().weights_digest,
        torn.digest
    );
}

#[test]
fn a_faulty_peft_folder_is_refused_by_file_or_tensor() {
    let workspace = Workspace::new();
    let model = workspace.copy_model("qwen3");
    let load = || workspace.worker(&model, &["--adapter", "model/adapter"]);
    let (tensors, config) = (
        workspace.path("model/adapter/adapter_model.safetensors"),
        "model/adapter/adapter_config.json",
    );
    let whole = fs::read(&tensors).unwrap();

    fs::write(&tensors, &whole[..whole.len() - 9]).unwrap();
    load().fails_with(&["adapter_model.safetensors", "damaged"]);
    let mut renamed = whole.clone();
    for at in (0..whole.len()).filter(|&at| whole[at..].starts_with(b"layers.1.")) {
        renamed[at + 7] = b'9';
    }
    fs::write(&tensors, renamed).unwrap();
    load().fails_with(&["layers.9.mlp.down_proj.lora_A.weight", "matches no linear layer"]);
    fs::write(&tensors, whole).unwrap();
    workspace.edit_json(config, |config| config["r"] = 8.into());
    load().fails_with(&["layers.0.self_attn.q_proj.lora_A.weight", "shape [4, 64], not [8, 64]"]);
    workspace.edit_json(config, |config| config["use_dora"] = true.into());
    load().fails_with(&["adapter_config.json", "use_dora"]);
}
