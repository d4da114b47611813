//! atroposlib and the openai package, unpatched, against real processes.

use std::process::Command;

use serde_json::json;

use crate::harness::*;
use crate::services::Http;

fn python(workspace: &Workspace, script: &str, args: &[&str]) -> Process {
    let script = format!("{}/../tests/atropos/{script}", env!("CARGO_MANIFEST_DIR"));
    let mut command = Command::new(from_test_script("TEST_ATROPOS_PYTHON"));
    workspace.launch(
        command.arg(script).args(args).env("HF_HUB_OFFLINE", "1").env("NO_PROXY", "127.0.0.1"),
    )
}

/// A tiny model whose tokenizer the transformers 4 that atroposlib needs can load.
fn model(workspace: &Workspace) -> String {
    let model = workspace.copy_model("qwen3");
    workspace.edit_json("model/tokenizer_config.json", |config| {
        config["tokenizer_class"] = json!("PreTrainedTokenizerFast");
    });
    model
}

#[test]
fn our_trainer_raises_the_reward_of_two_atropos_environments() {
    let workspace = Workspace::new();
    let model = model(&workspace);
    let recipe = format!(
        "model.name = {model:?}\ntrain = {{ steps = 60, batch_size = 64 }}\noptimizer.learning_rate = 2e-3\n\
         envs.digits.type = 'atropos'\nenvs.capitals.type = 'atropos'\nqueue.silence_seconds = 300"
    );
    workspace.write("outside.toml", &recipe);
    let mut run = workspace.start(&[
        "run",
        "outside.toml",
        "--out",
        "run",
        "--http",
        ANY_PORT,
        "--worker-http",
        ANY_PORT,
    ]);
    let flags = run.says("for `digits` with: ");
    let flags = Vec::from_iter(flags.split(' '));
    let value = |flag| flags[flags.iter().position(|&given| given == flag).unwrap() + 1];

    // One takes the flags that the run prints, and the other the file that the manual gives.
    let digits =
        python(&workspace, "environments.py", &[&["digits", "serve"], &flags[..]].concat());
    let server = json!({"base_url": value("--openai.base_url"), "server_type": "vllm", "tokenizer_name": model, "api_key": "x"});
    let env = json!({"rollout_server_url": value("--env.rollout_server_url"), "tokenizer_name": model, "wandb_name": "capitals", "use_wandb": false});
    workspace.write(
        "capitals.yaml",
        &json!({"env": env, "openai": [server, server], "slurm": false}).to_string(),
    );
    let capitals =
        python(&workspace, "environments.py", &["capitals", "serve", "--config", "capitals.yaml"]);
    let mut environments = [digits, capitals];
    wait_until("the last step", || {
        let ended =
            environments.iter_mut().filter_map(|e| e.has_ended().then(|| e.stderr())).next();
        let is_over = run.stdout().contains("step 60/");
        assert!(is_over || ended.is_none(), "{}", ended.unwrap());
        (is_over || run.has_ended()).then_some(())
    });
    let run = run.succeeds();

    assert!(!run.stderr().contains("refused"), "{}", run.stderr());
    for name in ["digits", "capitals"] {
        let rewards = workspace.series("run", &format!("{name}/train/reward"));
        let [first, last] =
            [&rewards[..5], &rewards[55..]].map(|part| part.iter().sum::<f64>() / 5.0);
        println!("{name}: reward from {first:.2} to {last:.2}");
        assert!(last > first + 0.2, "{name}: {rewards:?}");
    }
    assert!(workspace.series("run", "train/sampler_gap_max")[0] < 1e-3);
}

#[test]
fn a_python_trainer_pulls_correct_batches_that_our_environment_made() {
    let workspace = Workspace::new();
    let mut server = workspace.rollout_server(ANY_PORT);
    let (address, model) = (server.grpc_address(), model(&workspace));
    let mut worker = workspace.worker(&model, &["--server", &address]);
    let options =
        ["group_size=4", "prompt_words=5", "train_max_tokens=6"].map(|option| ["--set", option]);
    let mut host = workspace.envctl(
        &[&["register", "synthetic", "--run", "--server", &address], options.as_flattened()]
            .concat(),
    );
    host.says("running");
    let args = [Http::of(&mut server).0, Http::of(&mut worker).0, format!("{model}/adapter")];
    python(&workspace, "trainer_loop.py", &args.each_ref().map(String::as_str)).succeeds();
}

#[test]
fn atroposs_sft_generator_saves_the_messages_of_our_environment() {
    let workspace = Workspace::new();
    let mut server = workspace.rollout_server(ANY_PORT);
    let (address, model) = (server.grpc_address(), model(&workspace));
    let _worker = workspace.worker(&model, &["--server", &address]);
    workspace
        .write("size.py", "def size(completion_ids): return [sum(ids) for ids in completion_ids]");
    let register = format!(
        "register python --run --server {address} --set reward_funcs=['size.py:size'] \
         --set train_dataset=items.jsonl --set group_size=2 --set train_max_tokens=6"
    );
    let mut host = workspace.envctl(&Vec::from_iter(register.split_whitespace()));
    host.says("running");
    let mut generator = Command::new(from_test_script("TEST_ATROPOS_PYTHON"));
    generator.args([
        "-m",
        "atroposlib.cli.sft",
        "sft.jsonl",
        "--save-messages",
        "--tokenizer",
        &model,
    ]);
    generator.args(["--api-url", &Http::of(&mut server).0, "--num-seqs-to-save", "4"]);
    generator.args(["--group-size", "2", "--tasks-per-step", "2", "--max-token-len", "512"]);
    workspace.launch(generator.env("HF_HUB_OFFLINE", "1")).succeeds();
    let rows = workspace.rows("sft.jsonl");
    let roles =
        |row: &serde_json::Value| json!([row["messages"][0]["role"], row["messages"][1]["role"]]);
    assert!(
        rows.len() >= 4 && rows.iter().all(|row| roles(row) == json!(["user", "assistant"])),
        "{rows:?}"
    );
}

#[test]
fn the_openai_client_and_each_of_atroposs_work_against_the_worker() {
    let workspace = Workspace::new();
    let model = model(&workspace);
    workspace.edit_json("model/tokenizer_config.json", |config| {
        let tools = "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}";
        config["chat_template"] =
            format!("{tools}{}", config["chat_template"].as_str().unwrap()).into();
    });
    let mut worker = workspace.worker(&model, &[]);
    python(&workspace, "clients.py", &[&Http::of(&mut worker).0, &model]).succeeds();
}
