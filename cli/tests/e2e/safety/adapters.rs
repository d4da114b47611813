//! An adapter, and the base that it belongs on.

use super::*;
use crate::services::Http;

/// Trains `run` on `./model`, and then changes that model a little.
fn with_a_changed_base() -> Workspace {
    let workspace = Workspace::new();
    workspace.copy_model("qwen3");
    workspace.run("run", &["train.steps=1", "model.name=./model"]).succeeds();
    workspace.rollcage("export run --out merged --merge").succeeds();
    workspace.rollcage("export run --out peft").succeeds();
    fs::rename(
        workspace.path("merged/model.safetensors"),
        workspace.path("model/model.safetensors"),
    )
    .unwrap();
    workspace
}

#[test]
fn an_adapter_is_refused_on_another_base_unless_the_user_insists() {
    let workspace = with_a_changed_base();
    let worker = format!("inference-worker --model model --grpc {ANY_PORT} --http {ANY_PORT}");
    let refusal = ["trained on other base weights", "--allow-other-base"];
    for line in [
        "export run --out again --merge",
        "export peft --out again --merge",
        "eval tiny.toml --set model.name=./model --adapter run/adapter",
        "run tiny.toml --out more --set model.name=./model --set model.adapter=run/adapter",
        "chat run --prompt hi --max-tokens 1",
        &format!("{worker} --adapter run/adapter"),
    ] {
        workspace.rollcage(line).never_says("HTTP at").fails_with(&refusal);
    }
    let mut plain = workspace.rollcage(&worker);
    let (status, reply) =
        Http::of(&mut plain).call("POST", "/lora/load", &json!({"adapter_path": "run/adapter"}));
    assert!(status == 400 && reply.to_string().contains(refusal[0]), "{reply}");
    workspace.rollcage("export run --out again --merge --allow-other-base").succeeds();
}

#[test]
fn a_worker_with_an_adapter_answers_for_the_model_that_is_named() {
    let (workspace, model) = (Workspace::new(), tiny_model("qwen3"));
    let adapter = format!("{model}/adapter");
    let mut workers =
        [workspace.worker(&model, &[]), workspace.worker(&model, &["--adapter", &adapter])];
    let [plain, adapted] = workers.each_mut().map(Http::of);
    let ask = |worker: &Http, name: Value| {
        let request = json!({"model": name, "prompt": "hello", "temperature": 0, "logprobs": 0});
        let (status, reply) = worker.call("POST", "/v1/completions", &request);
        (status, reply["choices"][0]["logprobs"]["token_logprobs"].clone())
    };
    let [base, trained] = [&plain, &adapted].map(|worker| ask(worker, Value::Null));
    assert_ne!(base, trained);
    assert_eq!(ask(&adapted, json!(model)), base);
    assert_eq!(ask(&adapted, adapted.get("/v1/models")["data"][0]["id"].clone()), trained);
    assert_eq!(ask(&adapted, json!("no-such-model")).0, 404);
}

#[test]
fn the_name_of_a_replaced_adapter_is_not_answered_by_other_weights() {
    let workspace = Workspace::new();
    let mut worker = workspace.worker(&workspace.copy_model("qwen3"), &[]);
    let api = Http::of(&mut worker);
    let load = |name| {
        let request = json!({"lora_name": name, "lora_path": "model/adapter"});
        assert_eq!(api.call("POST", "/v1/load_lora_adapter", &request).0, 200);
    };
    let statuses = || {
        let ask = |name| json!({"model": name, "prompt": "hello", "max_tokens": 1});
        ["a", "b"].map(|name| api.call("POST", "/v1/completions", &ask(name)).0)
    };
    ["a", "b", "b"].into_iter().for_each(load);
    assert_eq!(statuses(), [404, 200]);
    load("a");
    assert_eq!(statuses(), [200, 404]);
    assert_eq!(api.call("POST", "/lora/unload", &json!({})).0, 200);
    assert_eq!(statuses(), [404, 404]);
}
