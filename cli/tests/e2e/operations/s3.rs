//! Checkpoints and weights in a real MinIO.

use rand::{Rng, SeedableRng};
use rollcage_proto::client::Server;
use rollcage_proto::rpc;
use rollcage_proto::v1::Plan;

use super::fixtures::*;
use crate::harness::*;
use crate::services::{Http, Redis, free_port};

#[test]
fn a_run_keeps_its_newest_checkpoints_in_s3_and_goes_on_from_them_elsewhere() {
    let workspace = Workspace::new();
    let minio = Minio::start(&workspace);
    let run = |more: &str| {
        let line = format!(
            "run tiny.toml --checkpoints s3://runs/mine --set train.checkpoint_every=1 {more}"
        );
        workspace.start_with(&words(&line), &minio.variables())
    };
    let steps = || {
        Vec::from_iter(
            objects(&workspace, "mine").iter().map(|name| name[5..13].parse::<u64>().unwrap()),
        )
    };
    run("--out first --set train.steps=5 --set train.keep_checkpoints=4").succeeds();
    assert_eq!(steps(), [2, 3, 4, 5]);
    assert!(!workspace.path("first/checkpoints").exists());
    run("--out first --set seed=1").fails_with(&["another `seed`"]);

    run("--out second").fails_with(&["s3://runs/mine holds step-00000005", "--restore"]);
    let mut second = run("--out second --restore --set train.steps=40");
    second.says("resuming after step 5");
    let endpoint = minio.variables()[0].1.to_owned();
    drop(minio);
    second.says("; still trying");
    let _minio = Minio::start_at(&workspace, std::process::Command::new("minio"), &endpoint);
    second.succeeds();
    assert_eq!(steps(), [40]);
    workspace.run("straight", &["train.steps=40"]).succeeds();
    assert_eq!(workspace.outcome("second")[0], workspace.outcome("straight")[0]);
}

#[tokio::test]
async fn replicas_share_large_weights_through_s3_alone() {
    let workspace = Workspace::new();
    let (minio, redis) = (Minio::start(&workspace), Redis::start(&workspace, &[]));
    let start = |weights: &str, secret: &str| {
        let line =
            format!("rollout-server {ANY_PORTS} --redis {} --weights {weights}", redis.url());
        let variables = [&minio.variables()[..], &[("AWS_SECRET_ACCESS_KEY", secret)]].concat();
        workspace.start_with(&words(&line), &variables)
    };
    let mut replicas = [(); 2].map(|()| start("s3://runs/shared", S3_SECRET));
    let [first, second] =
        replicas.each_mut().map(|replica| Server::new(&replica.grpc_address()).unwrap());
    let token =
        rpc!(first, attach, Plan { batch_size: 4, ..Default::default() }).await.unwrap().token;
    // More than one part.
    let mut weights = vec![0; 20 << 20];
    rand::rngs::SmallRng::seed_from_u64(0).fill_bytes(&mut weights);
    let version = first.put_weights(&token, 0, weights.clone().into(), Vec::new()).await.unwrap();
    assert!(second.get_weights(version.manifest()).await.unwrap() == weights);
    assert!(!workspace.path("rollcage-queue").exists());

    start("s3://runs/other", S3_SECRET).fails_with(&["another folder", "--weights"]);
    start("s3://absent/shared", S3_SECRET).fails_with(&["s3://absent", "NoSuchBucket"]);
    let refused =
        start("s3://runs/shared", "not-the-secret").fails_with(&["SignatureDoesNotMatch", "AWS_*"]);
    assert!(!refused.stderr().contains("not-the-secret"));
}

#[test]
fn a_worker_with_no_keys_reads_the_store_itself_or_else_goes_through_the_server() {
    let workspace = Workspace::new();
    let minio = Minio::start(&workspace);
    workspace.run("single", &["train.steps=6"]).succeeds();
    let line = format!("rollout-server {ANY_PORTS} --weights s3://runs");
    let mut server = workspace.start_with(&words(&line), &minio.variables());
    let address = server.grpc_address();
    let port = Http::of(&mut server);
    let _host = workspace.start(&["env-host", "--server", &address]);
    let train_to = |steps: u32, variables: &[(&str, &str)]| {
        let model = tiny_model("qwen3");
        let line = format!("inference-worker {ANY_PORTS} --model {model} --server {address}");
        let worker = workspace.start_with(&words(&line), variables);
        let line =
            format!("trainer tiny.toml --server {address} --out cluster --set train.steps={steps}");
        workspace.start(&words(&line)).succeeds();
        worker.signal("TERM");
        worker.succeeds().stderr()
    };
    const WARNING: &str = "cannot read the weights in the object store";

    let said = train_to(3, &[]);
    assert!(!said.contains(WARNING), "{said}");
    assert_eq!(metric(&port, "rollcage_weights_sent_bytes_total"), 0.0);

    let closed = format!("http://127.0.0.1:{}", free_port());
    let said = train_to(6, &[("HTTP_PROXY", &closed), ("NO_PROXY", ""), ("no_proxy", "")]);
    assert_eq!(said.matches(WARNING).count(), 1, "{said}");
    assert!(!said.contains("X-Amz"), "{said}");
    assert!(metric(&port, "rollcage_weights_sent_bytes_total") > 0.0);
    assert_eq!(workspace.outcome("cluster")[0], workspace.outcome("single")[0]);
}
