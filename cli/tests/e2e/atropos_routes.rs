//! The Atropos and LoRA routes, request by request.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value, json};

use crate::harness::*;
use crate::services::{Http, Redis};

pub(crate) fn register(api: &Http, batch_size: u32) {
    let trainer = json!({
        "wandb_group": "g", "wandb_project": "p", "checkpoint_dir": "", "batch_size": batch_size,
        "max_token_len": 99.0, "save_checkpoint_interval": "5", "starting_step": 3, "num_steps": 9, "more": 1,
    });
    assert!(api.ok("POST", "/register", &trainer)["uuid"].is_u64());
}

fn connect(api: &Http) -> Value {
    let environment =
        json!({"max_token_length": 9, "group_size": 2, "desired_name": "e", "weight": -1});
    api.ok("POST", "/register-env", &environment)
}

pub(crate) fn group(id: u32) -> Value {
    json!({"tokens": [[1, id], [1, 2]], "masks": [[-100, id], [-100, 2]], "scores": [1.0, 0.0], "env_id": 0})
}

/// Each group of the next batch, by its id.
pub(crate) fn pull(api: &Http) -> Vec<u64> {
    let reply = api.get("/batch");
    reply["batch"]
        .as_array()
        .into_iter()
        .flatten()
        .map(|group| parse(&group["tokens"][0][1]))
        .collect()
}

fn gzip(parts: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    parts.into_iter().for_each(|part| encoder.write_all(part.as_ref()).unwrap());
    encoder.finish().unwrap()
}

#[test]
fn a_session_has_atroposs_replies_and_survives_a_restart() {
    let workspace = Workspace::new();
    let mut server = workspace.rollout_server(ANY_PORT);
    let api = Http::of(&mut server);
    assert_eq!(api.get("/"), json!({"message": "AtroposLib API"}));
    assert_eq!(api.get("/info"), json!({"batch_size": -1, "max_token_len": -1}));
    assert_eq!(api.get("/wandb_info"), json!({"group": null, "project": null}));
    assert_eq!(
        (&api.get("/batch")["status"], &api.get("/latest_example")["tokens"]),
        (&json!("error"), &json!([]))
    );
    assert_eq!(
        [api.call("GET", "/nothing", &json!({})).0, api.call("GET", "/register", &json!({})).0],
        [404, 405]
    );
    api.ok("POST", "/scored_data", &group(10));
    register(&api, 4);
    register(&api, 64);
    assert_eq!(api.get("/info"), json!({"batch_size": 4, "max_token_len": 99}));
    assert_eq!(connect(&api), json!({"status": "wait for trainer to start"}));
    assert_eq!(api.get("/batch"), json!({"batch": null}));
    let admitted = json!({
        "status": "success", "env_id": 0, "wandb_name": "e_0", "checkpoint_dir": "", "starting_step": 3,
        "checkpoint_interval": 5, "num_steps": 9,
    });
    assert_eq!((connect(&api), &connect(&api)["wandb_name"]), (admitted, &json!("e_1")));

    let mut rich = group(11);
    rich["messages"] = json!([[{"role": "user", "content": {"any": "é"}, "reward": 1}]]);
    rich["distill_logprobs"] = json!([[[], [-0.1, -2.5]], [[], [-0.25]]]);
    let headers = [("content-encoding", "gzip"), ("idempotency-key", "k")];
    for _ in 0..2 {
        assert_eq!(
            api.send("POST", "/scored_data", &headers, &gzip([rich.to_string()])).1,
            r#"{"status":"received"}"#
        );
    }
    assert_eq!(
        api.ok("POST", "/scored_data_list", &json!([group(12), group(13)]))["groups_processed"],
        2
    );

    drop(server);
    let mut server = workspace.rollout_server(ANY_PORT);
    let api = Http::of(&mut server);
    assert_eq!(api.get("/status"), json!({"current_step": 3, "queue_size": 4}));
    let throttle = json!({
        "current_step": 3, "queue_size": 3, "self_queue_size": 3, "max_group_size": 2, "env_weight": 1.0,
        "unallocated_fraction": 1.0,
    });
    assert_eq!(api.ok("GET", "/status-env", &json!({"env_id": 0})), throttle);
    let served = &api.get("/batch")["batch"][1];
    assert!(
        served.as_object().unwrap().len() == 14
            && rich.as_object().unwrap().iter().all(|(k, v)| served[k] == *v)
    );
    assert_eq!((pull(&api), pull(&api)), (vec![12, 13], vec![]));
    assert_eq!(api.get("/latest_example")["tokens"], group(13)["tokens"]);
    assert_eq!(api.ok("POST", "/disconnect-env", &json!({"env_id": -7}))["status"], "failure");
    assert_eq!(api.get("/reset_data"), "Reset successful");
    assert_eq!(
        (api.get("/status"), &api.get("/info")["max_token_len"]),
        (json!({"current_step": 0, "queue_size": 0}), &json!(-1))
    );
    assert_eq!(api.ok("GET", "/status-env", &json!({"env_id": 0}))["max_group_size"], 1);
}

#[test]
fn bad_bodies_are_refused_by_field_and_cost_no_batch() {
    let workspace = Workspace::new();
    let mut server = workspace.rollout_server(ANY_PORT);
    let api = Http::of(&mut server);
    register(&api, 4);
    api.ok("POST", "/scored_data", &group(10));
    let (good, gzipped) = (group(11).to_string(), [("content-encoding", "gzip")]);
    let five =
        json!({"tokens": vec![[1]; 5], "masks": vec![[1]; 5], "scores": vec![0; 5]}).to_string();
    for (body, field) in [
        (good.replace("0.0", "NaN"), "`scores[1]`"),
        (good.replace("0.0", "-Infinity"), "`scores[1]`"),
        (good.replace("0.0", "\"inf\""), "`scores[1]`"),
        (good.replace(",0.0", ""), "`scores`"),
        (good.replace("[1,2]", "[1,2.5]"), "`tokens[1][1]`"),
        (good.replace("\"env_id\"", r#""images":"\ud800","env_id""#), "`images`"),
        (good.replace("masks", "labels"), "`masks`"),
        (five, "`tokens` holds 5"),
    ] {
        for (route, body) in
            [("/scored_data_list", format!("[{good},{body}]")), ("/scored_data", body)]
        {
            let (status, reply) = api.send("POST", route, &[], body.as_bytes());
            assert!(status == 422 && reply.contains(field.trim_start_matches('`')), "{reply}");
        }
    }
    assert_eq!(api.send("POST", "/scored_data", &gzipped, good.as_bytes()).0, 400);
    let bomb = gzip([" ".repeat(1 << 20)]).repeat(300);
    let (status, reply) = api.send("POST", "/scored_data", &gzipped, &bomb);
    assert!(status == 413 && reply.contains("decompressed"), "{reply}");
    api.ok("POST", "/scored_data", &group(12));
    assert_eq!(pull(&api), [10, 12]);
}

#[test]
fn polls_are_answered_and_pushes_wait_while_redis_is_away() {
    let workspace = Workspace::new();
    let mut redis = Redis::start(&workspace, &[]);
    let mut server = workspace.start(&[
        "rollout-server",
        "--grpc",
        ANY_PORT,
        "--http",
        ANY_PORT,
        "--redis",
        &redis.url(),
    ]);
    let api = Http::of(&mut server);
    register(&api, 4);
    pull(&api);
    connect(&api);
    api.ok("POST", "/scored_data", &group(10));

    redis.kill();
    let pushing = std::thread::spawn({
        let api = api.clone();
        move || api.ok("POST", "/scored_data", &group(11))
    });
    server.says("still trying");
    for _ in 0..20 {
        assert_eq!(api.ok("GET", "/status-env", &json!({"env_id": 0}))["current_step"], 3);
        assert_eq!(
            (api.get("/batch"), &api.get("/info")["batch_size"]),
            (json!({"batch": null}), &json!(4))
        );
    }
    assert!(!pushing.is_finished());
    redis.restart(&workspace);
    pushing.join().unwrap();
    assert_eq!(pull(&api), [10, 11]);
}

#[test]
fn under_our_trainer_another_models_tokens_are_caught() {
    let workspace = Workspace::new();
    let model = tiny_model("qwen3");
    workspace.write(
        "outside.toml",
        &format!("model.name = {model:?}\ntrain.batch_size = 8\n[envs.atropos]"),
    );
    let mut run = workspace.start(&[
        "run",
        "outside.toml",
        "--http",
        ANY_PORT,
        "--worker-http",
        ANY_PORT,
        "--grpc",
        ANY_PORT,
    ]);
    let address = run.grpc_address();
    let api = Http(run.says("--env.rollout_server_url ").split(' ').next().unwrap().into());
    wait_until("the trainer", || (connect(&api)["status"] == "success").then_some(()));
    wait_until("the worker", || (workspace.status(&address)["workers"] != json!([])).then_some(()));
    assert_eq!(api.get("/wandb_info")["project"], "rollcage");

    let case = &read_json(format!("{model}/expected.json"))["chat"][0];
    let push = |shift: u32| {
        let ids = Vec::from_iter(parse::<Vec<u32>>(&case["ids"]).iter().map(|id| id + shift));
        let group = json!({"tokens": [ids], "masks": [ids], "scores": [1], "messages": [case["messages"]], "env_id": 0});
        let (status, reply) = api.call("POST", "/scored_data", &group);
        (status, reply.to_string())
    };
    assert!(matches!(push(1), (422, reply) if reply.contains("do not spell `messages`")));
    assert!(matches!(push(1000), (422, reply) if reply.contains("the vocabulary has 320")));
    assert_eq!(push(0).0, 200);
    run.says("--env.tokenizer_name to the model being trained");
    assert_eq!(api.call("GET", "/reset_data", &Value::Null).0, 409);
}

#[test]
fn the_newest_adapter_serves_every_request_and_a_bad_one_changes_nothing() {
    let workspace = Workspace::new();
    let model = workspace.copy_model("qwen3");
    let mut worker = workspace.worker(&model, &[]);
    let api = Http::of(&mut worker);
    let case = &read_json(format!("{model}/expected.json"))["greedy"][0];
    let serves = |weights: &str| {
        let length = case[weights].as_array().unwrap().len();
        let request = json!({"prompt": {"prompt_token_ids": case["prompt_ids"]}, "temperature": 0, "max_tokens": length, "ignore_eos": true});
        api.ok("POST", "/generate", &request)["token_ids"][0] == case[weights]
    };
    let load = |path: &str| api.call("POST", "/lora/load", &json!({"adapter_path": path})).0;
    assert!(serves("base") && !serves("adapter"));
    assert_eq!(load("model/adapter"), 200);
    workspace.write("model/adapter/adapter_model.safetensors", "cut short");
    let elsewhere = format!("{}/adapter", tiny_model("qwen3"));
    assert_eq!(
        ["model/adapter", "missing", &elsewhere, "../missing"].map(load),
        [400, 404, 403, 403]
    );
    assert!(serves("adapter") && api.get("/lora/status")["load_count"] == 1);
    assert_eq!(api.ok("POST", "/lora/unload", &Value::Null)["previous_adapter"], "model/adapter");
    assert!(serves("base") && api.get("/health_generate") == "");
}
