//! Ranks on simulated cards of their own, which sum their gradients through the stand-in for NCCL.

use super::*;
use crate::ranks::{moved_weights, relative_error, services, summed_gradients, summed_steps};
use crate::services::free_port;

/// It samples nothing, so the ranks' rounding cannot change the batches.
fn lessons() -> Workspace {
    let workspace = Workspace::new();
    let recipe = format!(
        "model = {{ name = {:?}, device = 'cuda' }}\ntrain = {{ steps = 2, batch_size = 4 }}\n\
         optimizer = {{ learning_rate = 0.03, epsilon = 1.0 }}\nenvs.sft.train_dataset = 'chats.jsonl'",
        tiny_model("qwen3")
    );
    workspace.write("tiny.toml", &recipe);
    let chat = |n: usize| serde_json::json!({"prompt": format!("{n}?"), "completion": n.to_string().repeat(4 + n % 8)});
    workspace.write_rows("chats.jsonl", (0..400).map(chat));
    workspace
}

/// Each of `size` ranks, with `more` arguments.
fn ranks(workspace: &Workspace, server: &str, size: usize, more: &[&str]) -> Vec<Process> {
    let port = free_port().to_string();
    let start = |rank: usize| {
        let [rank, size] = [rank, size].map(|number| number.to_string());
        let variables = [
            ("RANK", &rank[..]),
            ("WORLD_SIZE", &size),
            ("MASTER_ADDR", "127.0.0.1"),
            ("MASTER_PORT", &port),
            ("CUDASIM_MEMORY_MIB", "8000"),
        ];
        let words = [ROLLCAGE, "trainer", "tiny.toml", "--server", server];
        on_card(workspace, H100, &variables, &[&words, more].concat())
    };
    (0..size).map(start).collect()
}

fn train(workspace: &Workspace, out: &str, size: usize, more: &[&str]) {
    let (server, _services) = services(workspace, &format!("{out}-queue"));
    for rank in ranks(workspace, &server, size, &[&["--out", out], more].concat()) {
        rank.succeeds();
    }
}

#[test]
fn two_ranks_train_as_one_does() {
    let workspace = lessons();
    train(&workspace, "single", 1, &[]);
    train(&workspace, "grpc", 2, &["--collective", "grpc"]);
    assert_eq!(counts(&workspace, "collective"), [0; 0]);
    train(&workspace, "nccl", 2, &[]);
    // The lead's parameters, and then a gradient for each step.
    assert_eq!(counts(&workspace, "collective"), [3, 3]);

    for sums in [summed_gradients, summed_steps] {
        let [single, grpc, nccl] = ["single", "grpc", "nccl"].map(|out| sums(&workspace, out));
        assert!(nccl == grpc);
        let error = relative_error(&nccl, &single);
        println!("two ranks differ from one by {error:.1e}");
        // Other batches round otherwise in bf16.
        assert!(error < 0.02, "{error}");
    }
}

#[test]
fn two_sharded_ranks_train_every_weight_as_one_does() {
    let workspace = lessons();
    let full = "--set=train.tuning=full";
    train(&workspace, "single", 1, &[full]);
    train(&workspace, "grpc", 2, &[full, "--collective", "grpc"]);
    train(&workspace, "nccl", 2, &[full, "--set=train.sharding=full"]);
    assert!(counts(&workspace, "collective").iter().all(|&count| count > 50));

    for sums in [summed_gradients, moved_weights] {
        let [single, grpc, nccl] = ["single", "grpc", "nccl"].map(|out| sums(&workspace, out));
        let [by_shards, by_ranks] = [&grpc, &single].map(|other| relative_error(&nccl, other));
        println!(
            "two shards differ from two whole ranks by {by_shards:.1e}, and from one by {by_ranks:.1e}"
        );
        // Other batches round otherwise in bf16.
        assert!(by_shards < 0.02 && by_ranks < 0.02);
    }
}

#[test]
fn a_rank_that_dies_ends_the_other() {
    let workspace = lessons();
    let (server, _services) = services(&workspace, "queue");
    let mut both = ranks(&workspace, &server, 2, &["--out", "out", "--set", "train.steps=100"]);
    both[0].says("step   1/");
    drop(both.pop());
    assert_eq!(both[0].exit().code(), Some(75), "{}", both[0].stderr());
}
