//! The four roles as separate processes.

use crate::harness::*;
use crate::services::Http;

const STEPS: &str = "train.steps=30";

struct Cluster<'a> {
    workspace: &'a Workspace,
    address: String,
    server: Process,
    worker: Process,
    host: Process,
}

impl<'a> Cluster<'a> {
    fn start(workspace: &'a Workspace) -> Self {
        let mut server = workspace.rollout_server(ANY_PORT);
        let address = server.grpc_address();
        let worker = workspace.worker(&tiny_model("qwen3"), &["--server", &address]);
        Self {
            host: workspace.start(&["env-host", "--server", &address]),
            workspace,
            address,
            server,
            worker,
        }
    }

    fn trainer(&self, out: &str, set: &str) -> Process {
        self.workspace.start(&[
            "trainer",
            "tiny.toml",
            "--server",
            &self.address,
            "--out",
            out,
            "--set",
            set,
        ])
    }
}

#[test]
fn four_processes_train_exactly_like_one_even_when_each_is_killed() {
    let workspace = Workspace::new();
    workspace.run("single", &[STEPS]).succeeds();

    let mut cluster = Cluster::start(&workspace);
    let mut trainer = cluster.trainer("cluster", STEPS);
    trainer.says("step  3/");
    for role in [&mut cluster.server, &mut cluster.worker] {
        Http::of(role).get("/health");
    }
    drop(cluster.server);
    cluster.server = workspace.rollout_server(&cluster.address);
    trainer.says("step  9/");
    cluster.worker = workspace.worker(&tiny_model("qwen3"), &["--server", &cluster.address]);
    trainer.says("step 14/");
    cluster.host = workspace.start(&["env-host", "--server", &cluster.address]);
    trainer.says("step 19/");
    drop(trainer);
    cluster.trainer("cluster", STEPS).succeeds();
    assert_eq!(workspace.outcome("cluster"), workspace.outcome("single"));

    let status = workspace.status(&cluster.address);
    let [trained, flat] = ["groups/trained", "groups/dropped_flat"]
        .map(|name| workspace.series("cluster", name).iter().sum::<f64>());
    let counts = ["accepted", "queued", "leased", "trained", "dropped"]
        .map(|name| status[name].as_f64().unwrap());
    assert_eq!(counts, [trained + flat, 0.0, 0.0, trained, flat]);
    assert_eq!(status["waiting_for"], "nothing: the run is complete");
    for role in [cluster.host, cluster.worker, cluster.server] {
        role.signal("TERM");
        role.succeeds();
    }
}

#[test]
fn roles_that_do_not_belong_are_told_why() {
    let workspace = Workspace::new();
    let cluster = Cluster::start(&workspace);
    let mut first = cluster.trainer("first", "train.steps=100000");
    first.says("step      2/");
    workspace
        .worker(&tiny_model("qwen2"), &["--server", &cluster.address])
        .fails_with(&["same model"]);
    cluster.trainer("reseeded", "seed=1").fails_with(&["holds a run with another", "--data"]);
    workspace.rollout_server(ANY_PORT).fails_with(&["in use by another rollout server", "--data"]);
    drop(first);
    cluster
        .trainer("second", "train.steps=100000")
        .fails_with(&["committed checkpoint is not here", "--out"]);
}

#[test]
fn a_hosts_failure_to_load_reaches_the_trainer_and_can_be_mended() {
    let workspace = Workspace::new();
    let cluster = Cluster::start(&workspace);
    let set = "envs.judge.train_dataset=later.jsonl";
    cluster.trainer("run", set).fails_with(&["`judge` cannot start", "later.jsonl: no such file"]);
    cluster.trainer("run", "envs.judge.train_dataset=items.jsonl").succeeds();
}
