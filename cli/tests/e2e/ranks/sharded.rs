//! What is particular to ranks that each have a share of the weights.

use serde_json::json;

use super::*;
use crate::services::free_port;

const TWO_RANKS: [&str; 2] = ["--trainer-devices", "cpu,cpu"];

#[test]
fn each_kind_of_layer_trains_on_shards_as_on_one_rank() {
    // After a step at this rate, a router's last choice leads the next by 2e-4 or more in logits.
    // At 0.03 two experts tie, so that rounding picks one.
    let optimizer = "optimizer = { learning_rate = 0.02, epsilon = 1.0 }";
    for family in ["qwen3_moe", "gpt_oss", "qwen3_5", "gemma4", "llama-bf16"] {
        let workspace = Workspace::new();
        let recipe = format!(
            "model.name = {:?}\ntrain = {{ steps = 2, batch_size = 4, tuning = 'full', micro_batch_tokens = 32 }}\n\
             {optimizer}\nenvs.sft.train_dataset = 'chats.jsonl'",
            tiny_model(family)
        );
        workspace.write("tiny.toml", &recipe);
        let chat = |n| json!({"prompt": format!("q{n}"), "completion": "yes ".repeat(n)});
        workspace.write_rows("chats.jsonl", (1..9).map(chat));
        workspace.run("single", &[]).succeeds();
        let run = [&["run", "tiny.toml", "--out", "shards"][..], &TWO_RANKS].concat();
        workspace.start(&with_sets(&run, &[SHARDED])).succeeds();
        let [ours, theirs] = ["shards", "single"].map(|out| saved(&workspace, out, "moment_1"));
        for (name, theirs) in theirs {
            let error = relative_error(&ours[&name], &theirs);
            assert!(error < 1e-3, "{family}: {name} differs by {error:.1e}");
        }
    }
}

#[test]
fn ranks_that_share_no_storage_or_no_settings_are_told_so() {
    for (own, expected) in [
        (["--checkpoints", "elsewhere"], "a folder or a bucket that all ranks share"),
        (
            ["--set", "train.sharding=none"],
            "rank 1 has another model, adapter shape or training settings",
        ),
    ] {
        let workspace = Workspace::new();
        let (server, _services) = services(&workspace, "queue");
        let port = free_port().to_string();
        let rank = |rank, more: &[&str]| {
            let variables = [
                ("RANK", rank),
                ("WORLD_SIZE", "2"),
                ("MASTER_ADDR", "127.0.0.1"),
                ("MASTER_PORT", &port),
            ];
            let trainer =
                with_sets(&["trainer", "tiny.toml", "--server", &server], &[FULL, SHARDED]);
            workspace.start_with(&[&trainer, more].concat(), &variables)
        };
        let (lead, mut follower) = (rank("0", &[]), rank("1", &own));
        lead.fails_with(&[expected]);
        assert!(!follower.exit().success() && follower.stderr().contains("error: rank 0 has"));
    }
}

#[cfg(all(feature = "mpi", target_os = "linux"))]
fn peak_bytes(id: u32) -> f64 {
    let status = fs::read_to_string(format!("/proc/{id}/status")).unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    1024.0 * peak.split_whitespace().next().unwrap().parse::<f64>().unwrap()
}

#[test]
#[cfg(all(feature = "mpi", target_os = "linux"))]
#[ignore = "takes minutes; bench/long-tests runs it"]
fn each_of_four_ranks_needs_under_two_fifths_of_what_one_does() {
    let workspace = Workspace::new();
    let model = "HuggingFaceTB/SmolLM2-360M-Instruct";
    let recipe = format!(
        "model.name = {model:?}\ntrain = {{ batch_size = 4, checkpoint_every = 2 }}\nenvs.sft.train_dataset = 'builtin:easy'"
    );
    workspace.write("tiny.toml", &recipe);
    let [one, four] = [1, 4].map(|ranks| {
        let out = format!("{ranks}-ranks");
        let mut server = workspace.rollcage(&format!(
            "rollout-server --grpc {ANY_PORT} --http {ANY_PORT} --data {out}-queue"
        ));
        let address = server.grpc_address();
        let _worker = workspace.worker(model, &["--server", &address]);
        let _host = workspace.start(&["env-host", "--server", &address]);
        let mut job = super::mpirun::mpirun(&workspace, ranks, &address, &out, &[FULL, SHARDED]);
        // By then each has loaded, trained, published and saved.
        wait_until("the third step", || {
            job.stdout().lines().any(|line| line.contains(" 3/")).then_some(())
        });
        let peaks = Vec::from_iter(children(&job).into_iter().map(|(_, id)| peak_bytes(id)));
        job.signal("USR1");
        job.exit();
        println!("the peaks of {ranks} ranks: {peaks:.3?} bytes");
        peaks.into_iter().fold(0.0, f64::max)
    });
    assert!(four <= 0.4 * one, "{:.3}", four / one);
}
