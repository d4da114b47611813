//! SIGTERM, with time to finish.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use serde_json::json;

use super::fixtures::*;
use crate::harness::*;
use crate::services::Http;

const DRAIN: &str = "--drain-seconds 1000";

/// Sends SIGTERM in the middle of a request, and the request's body once the port has closed.
fn finishes_a_request(mut role: Process, route: &str, body: &str) -> String {
    let address = Http::of(&mut role).0.replace("http://", "");
    let mut stream = BufReader::new(TcpStream::connect(&address).unwrap());
    let head = format!(
        "POST {route} HTTP/1.1\r\nHost: localhost\r\nExpect: 100-continue\r\nContent-Length: {}\r\n\r\n",
        body.len()
    );
    stream.get_mut().write_all(head.as_bytes()).unwrap();
    let mut reply = String::new();
    stream.read_line(&mut reply).unwrap();
    role.signal("TERM");
    wait_until("the port to close", || TcpStream::connect(&address).err());
    stream.get_mut().write_all(body.as_bytes()).unwrap();
    stream.read_to_string(&mut reply).unwrap();
    assert!(!role.succeeds().stderr().contains("are over"));
    reply
}

#[test]
fn a_worker_leaves_and_a_server_closes_only_after_their_requests() {
    let workspace = Workspace::new();
    let mut server = workspace.start(&words(&format!("rollout-server {ANY_PORTS} {DRAIN}")));
    let (address, port) = (server.grpc_address(), Http::of(&mut server));
    let start =
        || workspace.worker(&tiny_model("qwen3"), &words(&format!("--server {address} {DRAIN}")));
    let (leaving, _staying) = (start(), start());
    wait_until("the workers", || (metric(&port, "rollcage_workers") == 2.0).then_some(()));

    let reply =
        finishes_a_request(leaving, "/v1/completions", r#"{"prompt": "Hi", "max_tokens": 4}"#);
    assert!(reply.contains("200 OK") && reply.contains("choices"), "{reply}");
    assert_eq!(metric(&port, "rollcage_workers"), 1.0);

    // The other worker's stream of weights, which never ends, does not hold the server up.
    let trainer = json!({"wandb_group": "", "wandb_project": "", "checkpoint_dir": "", "batch_size": 4,
        "max_token_len": 64, "save_checkpoint_interval": 1, "starting_step": 0, "num_steps": 1});
    let reply = finishes_a_request(server, "/register", &trainer.to_string());
    assert!(reply.contains("200 OK"), "{reply}");
}

#[test]
fn a_host_pushes_the_groups_that_it_holds_and_takes_no_more() {
    let workspace = Workspace::new();
    workspace.write(
        "reward.sh",
        "touch asked; until [ -e go ] || [ ! -e asked ]; do sleep 0.05; done\nwhile read -r line; do echo '{\"reward\": 1}'; done",
    );
    let environment = "command = 'sh reward.sh'\ntrain_dataset = 'items.jsonl'\ngroup_size = 4\ntrain_max_tokens = 4";
    let model = tiny_model("qwen3");
    workspace.write(
        "slow.toml",
        &format!("model.name = {model:?}\ntrain.batch_size = 16\n[envs.command]\n{environment}"),
    );
    let mut server = workspace.rollout_server(ANY_PORT);
    let (address, port) = (server.grpc_address(), Http::of(&mut server));
    let _worker = workspace.worker(&model, &["--server", &address]);
    let _trainer = workspace.start(&["trainer", "slow.toml", "--server", &address]);
    let host = |drain: &str| {
        workspace
            .start(&words(&format!("env-host --server {address} --groups-per-worker 2 {drain}")))
    };

    let mut patient = host(DRAIN);
    wait_until("a rollout", || workspace.path("asked").exists().then_some(()));
    patient.signal("TERM");
    patient.says("stopping");
    workspace.write("go", "");
    patient.succeeds();
    assert_eq!(
        ["rollcage_groups_accepted", "rollcage_tickets_held"].map(|name| metric(&port, name)),
        [2.0, 0.0]
    );

    ["asked", "go"].iter().for_each(|name| std::fs::remove_file(workspace.path(name)).unwrap());
    let hurried = host("--drain-seconds 1");
    wait_until("a rollout", || workspace.path("asked").exists().then_some(()));
    hurried.signal("TERM");
    assert!(hurried.succeeds().stderr().contains("--drain-seconds are over"));
}
