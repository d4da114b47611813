//! Groups from Atropos environments are trained as they were meant, and once.

use std::io::Write;
use std::net::TcpStream;

use super::*;
use crate::atropos_routes::{group, pull, register};
use crate::services::{Http, Redis};

/// A run of one step on one group of four, with its rollout server's routes and its worker's.
fn start(workspace: &Workspace, out: &str) -> (Process, Http, Http) {
    let recipe = "train = { steps = 1, batch_size = 4 }\nenvs.outside.type = 'atropos'";
    workspace.write("outside.toml", &format!("model.name = {:?}\n{recipe}", tiny_model("qwen3")));
    let mut run = workspace.rollcage(&format!(
        "run outside.toml --out {out} --http {ANY_PORT} --worker-http {ANY_PORT}"
    ));
    let [server, worker] = ["rollout_server_url ", "base_url "]
        .map(|flag| Http(run.says(flag).split(' ').next().unwrap().trim_end_matches("/v1").into()));
    wait_until("the trainer", || workspace.path(out).join("adapter").exists().then_some(()));
    (run, server, worker)
}

#[test]
fn a_group_is_trained_at_the_temperature_that_sampled_it() {
    let workspace = Workspace::new();
    let (run, server, worker) = start(&workspace, "out");
    let request = json!({"prompt": {"prompt_token_ids": [5, 6]}, "n": 4, "temperature": 0.5, "max_tokens": 9});
    let sampled = worker.ok("POST", "/generate", &request);
    let mut pushed =
        json!({"tokens": [], "masks": [], "inference_logprobs": [], "scores": [0, 1, 2, 3]});
    for row in 0..4 {
        let ids: Vec<Value> = parse(&sampled["token_ids"][row]);
        let logprobs = ids
            .iter()
            .enumerate()
            .map(|(at, id)| sampled["logprobs"][row][at][0][id.to_string()].clone());
        for (field, start, rest) in [
            ("tokens", [5, 6], ids.clone()),
            ("masks", [-100; 2], ids.clone()),
            ("inference_logprobs", [1; 2], logprobs.collect()),
        ] {
            pushed[field]
                .as_array_mut()
                .unwrap()
                .push(start.map(Value::from).into_iter().chain(rest).collect());
        }
    }
    server.ok("POST", "/scored_data", &pushed);
    run.succeeds();
    let gap = workspace.series("out", "train/sampler_gap_max")[0];
    assert!(gap < 1e-3, "{gap}");
}

#[test]
fn advantages_for_each_token_stand_in_place_of_the_scores() {
    let workspace = Workspace::new();
    let adapter = |out: &str, scores: [f64; 4], last: f64| {
        let (run, server, _) = start(&workspace, out);
        let rows = [7, 8, 9, 10];
        let pushed = json!({
            "tokens": rows.map(|id| [5, id, 6]),
            "masks": rows.map(|id| [-100, id, 6]),
            "advantages": rows.map(|_| [0.0, 1.0, last]),
            "scores": scores,
        });
        server.ok("POST", "/scored_data", &pushed);
        run.succeeds();
        (workspace.adapter_bytes(&format!("{out}/adapter")), workspace.series(out, "train/loss")[0])
    };
    let (flat, loss) = adapter("flat", [0.0; 4], -0.5);
    assert!((loss + 0.25).abs() < 1e-6, "{loss}");
    assert!(adapter("scored", [0.0, 1.0, 5.0, 2.0], -0.5).0 == flat);
    assert!(adapter("other", [0.0; 4], 0.5).0 != flat);
}

#[test]
fn a_push_that_was_never_answered_counts_once_and_equal_pushes_count_each() {
    let workspace = Workspace::new();
    let redis = Redis::start(&workspace, &[]);
    let line =
        format!("rollout-server --grpc {ANY_PORT} --http {ANY_PORT} --redis {}", redis.url());
    let mut server = workspace.rollcage(&line);
    let api = Http::of(&mut server);
    register(&api, 2);
    api.ok("POST", "/scored_data", &group(10));
    api.ok("POST", "/scored_data", &group(10));

    // While Redis holds every write, a sender hangs up. The write goes through afterwards.
    // A push that queued behind another call is dropped whole, so it may take a few tries.
    let mut control = redis::Client::open(redis.url()).unwrap().get_connection().unwrap();
    let body = group(11).to_string();
    let queued = || parse::<u64>(&api.get("/status")["queue_size"]);
    while queued() == 2 {
        redis::cmd("CLIENT").arg(&["PAUSE", "300", "ALL"]).exec(&mut control).unwrap();
        let mut sender = TcpStream::connect(api.0.trim_start_matches("http://")).unwrap();
        let head = format!(
            "POST /scored_data HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}",
            body.len()
        );
        sender.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).unwrap();
        std::thread::sleep(std::time::Duration::from_millis(150));
        drop(sender);
        redis::cmd("PING").exec(&mut control).unwrap();
        std::thread::sleep(std::time::Duration::from_millis(200));
    }
    // Its retry reaches a server that has restarted.
    drop(server);
    let mut server = workspace.rollcage(&line);
    let api = Http::of(&mut server);
    for id in [11, 10] {
        api.ok("POST", "/scored_data", &group(id));
    }
    assert_eq!(Vec::from_iter(std::iter::from_fn(|| pull(&api).pop())), [10, 10, 11, 10]);
}
