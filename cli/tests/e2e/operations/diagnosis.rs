//! `rollcage status` names what holds a run up.

use serde_json::Value;

use crate::harness::*;
use crate::services::{Http, Redis};

use super::fixtures::*;

/// A server, a worker, a host and a trainer that never ends, with one environment `own`.
fn start(workspace: &Workspace, own: &str) -> (String, [Process; 3], Process) {
    let model = tiny_model("qwen3");
    let recipe = format!(
        "model.name = {model:?}
        train = {{ steps = 99999, batch_size = 16, max_staleness = 4 }}
        [envs.own]
        train_dataset = 'items.jsonl'
        group_size = 4
        {own}"
    );
    workspace.write("tiny.toml", &recipe);
    let (address, roles) = workspace.cluster(&model);
    let trainer = workspace.rollcage(&format!("trainer tiny.toml --server {address} --out run"));
    (address, roles, trainer)
}

/// Waits until the first finding has `cause`, and gives the whole status.
fn finds(workspace: &Workspace, address: &str, cause: &str) -> Value {
    wait_until(cause, || {
        std::thread::sleep(std::time::Duration::from_millis(200));
        let status = workspace.status(address);
        status["findings"][0].as_str()?.contains(cause).then_some(status)
    })
}

#[test]
fn it_names_a_judge_that_is_missing_and_then_one_that_has_stopped() {
    let workspace = Workspace::new();
    let judge = tiny_model("llama-tied");
    let own = format!(
        "type = 'ranked'\njudge_model = {judge:?}\njudge_verdict_only = true\njudge_prompt = 'Pick.'\ntrain_max_tokens = 3"
    );
    let (address, [mut server, _worker, _host], mut trainer) = start(&workspace, &own);
    finds(&workspace, &address, "which has no worker");
    assert_eq!(metric(&Http::of(&mut server), "rollcage_pool_workers{"), 0.0);
    let frozen = workspace.worker(&judge, &["--server", &address, "--frozen"]);
    trainer.says(" 2/99999");
    frozen.signal("STOP");
    let status = wait_until("the judge to be blamed", || {
        let status = workspace.status(&address);
        (status["flows"][0]["is_stuck"] == true).then_some(status)
    });
    let cause = status["findings"][0].as_str().unwrap();
    assert!(cause.contains("for its judge") || cause.contains("needs the frozen model"), "{cause}");
}

#[test]
fn it_tells_slow_scoring_from_a_reward_that_hangs_and_gives_up_on_a_paused_server() {
    let workspace = Workspace::new();
    workspace.write(
        "slow.py",
        "import os, time\n\
         def slow(completion_ids):\n    \
             time.sleep(9999 if os.path.exists('hang') else 0.2)\n    \
             return [sum(ids) for ids in completion_ids]\n",
    );
    let own = "type = 'python'\nreward_funcs = ['slow.py:slow']\ntrain_max_tokens = 3";
    let (address, [mut server, _worker, _host], mut trainer) = start(&workspace, own);
    trainer.says(" 3/99999");
    let status = finds(&workspace, &address, "most of it in `own`; add environment hosts");
    assert!(parse::<f64>(&status["flows"][0]["groups_per_second"]) > 0.0, "{status}");
    workspace.write("hang", "");
    finds(&workspace, &address, "for its reward or its agent");
    assert_eq!(metric(&Http::of(&mut server), "rollcage_environment_stuck{"), 1.0);
    server.signal("STOP");
    workspace.rollcage(&format!("status --server {address}")).fails_with(&[&address]);
}

#[test]
fn it_names_too_few_workers_and_the_one_host_that_lacks_the_data() {
    let workspace = Workspace::new();
    workspace
        .write("size.py", "def size(completion_ids): return [sum(ids) for ids in completion_ids]");
    let own = "type = 'python'\nreward_funcs = ['size.py:size']\ntrain_max_tokens = 400";
    let (address, _roles, mut trainer) = start(&workspace, own);
    trainer.says(" 1/99999");
    finds(&workspace, &address, "add inference workers");

    let elsewhere = Workspace::new();
    std::fs::copy(workspace.path("size.py"), elsewhere.path("size.py")).unwrap();
    std::fs::remove_file(elsewhere.path("items.jsonl")).unwrap();
    let _lacking = elsewhere.rollcage(&format!("env-host --server {address}"));
    let status = finds(&workspace, &address, "`own` cannot be loaded on ");
    let machine = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
    let cause = status["findings"][0].as_str().unwrap();
    assert!(cause.contains(machine.trim()) && cause.contains("items.jsonl"), "{cause}");

    let line = format!(
        "register more --server {address} --set type=pairwise_judgement --set train_dataset=items.jsonl --set num_choices=2 --set group_size=4 --set custom_system_prompt=Pick. --set verdict_only=true --set eval_dataset=held.jsonl"
    );
    workspace.envctl(&words(&line)).succeeds();
    wait_until("the new environment's baseline", || {
        (!workspace.series("run", "more/eval/percent_correct").is_empty()).then_some(())
    });
    workspace.envctl(&words(&format!("evaluate more --server {address}"))).succeeds();
    wait_until("the evaluation that was asked for", || {
        (workspace.series("run", "more/eval/percent_correct").len() > 1).then_some(())
    });
}

#[test]
fn a_run_is_listed_and_removed_with_its_weights_but_not_while_it_is_live() {
    let workspace = Workspace::new();
    let redis = Redis::start(&workspace, &[]);
    let redis = format!("--redis {}", redis.url());
    let serve = |name: &str| {
        workspace.rollcage(&format!("rollout-server {ANY_PORTS} {redis} --namespace {name} --weights weights-{name} --silence-seconds 3"))
    };
    let (mut first, mut second) = (serve("first"), serve("second"));
    let address = first.grpc_address();
    second.grpc_address();
    let roles = [
        workspace.worker(&tiny_model("qwen3"), &["--server", &address]),
        workspace.rollcage(&format!("env-host --server {address}")),
    ];
    workspace
        .rollcage(&format!("trainer tiny.toml --server {address} --out run --set train.steps=1"))
        .succeeds();
    let files = || std::fs::read_dir(workspace.path("weights-first")).map_or(0, Iterator::count);
    assert!(files() > 0);
    let names = || {
        let listed = json_lines(
            &workspace.rollcage(&format!("runs list --json {redis}")).succeeds().stdout(),
        );
        Vec::from_iter(listed.iter().map(|run| parse::<String>(&run["name"])))
    };
    assert_eq!(names(), ["first", "second"]);
    let remove = |name: &str| workspace.rollcage(&format!("runs rm {name} {redis}"));
    remove("first").fails_with(&["live"]);
    remove("third").fails_with(&["third"]);
    drop((first, roles));
    wait_until("the run to fall silent", || remove("first").exit().success().then_some(()));
    assert_eq!((names(), files()), (vec!["second".to_owned()], 0));
    assert!(workspace.path("run/adapter").exists());
}
