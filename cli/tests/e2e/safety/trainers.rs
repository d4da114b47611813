//! Two trainers, and one rollout server.

use super::*;

fn cluster(workspace: &Workspace) -> (String, [Process; 3]) {
    let mut server = workspace.rollcage(&format!(
        "rollout-server --grpc {ANY_PORT} --http {ANY_PORT} --silence-seconds 4"
    ));
    let address = server.grpc_address();
    let worker = workspace.worker(&tiny_model("qwen3"), &["--server", &address]);
    let host = workspace.start(&["env-host", "--server", &address]);
    (address, [server, worker, host])
}

fn trainer(workspace: &Workspace, server: &str, flags: &str) -> Process {
    let sets = "--set train.steps=999 --set train.checkpoint_every=1";
    workspace.rollcage(&format!("trainer tiny.toml --server {server} {sets} {flags}"))
}

fn steps(workspace: &Workspace, out: &str) -> usize {
    workspace.rows_so_far(&format!("{out}/batches.jsonl")).len()
}

#[test]
fn a_newcomer_is_refused_and_the_trainer_goes_on_even_if_it_was_paused() {
    let workspace = Workspace::new();
    let (server, _roles) = cluster(&workspace);
    let mut first = trainer(&workspace, &server, "--out first --checkpoints shared");
    first.says("step   2/");
    for flags in ["--out second", "--out third --checkpoints shared"] {
        trainer(&workspace, &server, flags)
            .never_says("tokens/s")
            .fails_with(&["another trainer is running"]);
    }
    first.signal("STOP");
    trainer(&workspace, &server, "--out second").fails_with(&["checkpoint is not here"]);
    let before = steps(&workspace, "first");
    first.signal("CONT");
    first.says(&format!("{}/999", before + 3));
}

#[test]
fn a_replaced_trainer_ends_and_writes_nothing_more() {
    let workspace = Workspace::new();
    let (server, [_server, worker, _host]) = cluster(&workspace);
    let mut first = trainer(&workspace, &server, "--out first --checkpoints shared");
    first.says("step   2/");
    // It is stopped while it waits for a batch, so it wakes with a lease on groups that are gone.
    for (role, signal) in [(&worker, "STOP"), (&first, "STOP"), (&worker, "CONT")] {
        role.signal(signal);
        std::thread::sleep(std::time::Duration::from_millis(500));
    }
    let (log, stopped_at) = (workspace.text("first/metrics.jsonl"), steps(&workspace, "first"));
    let mut second = trainer(&workspace, &server, "--out second --checkpoints shared");
    second.says(&format!("{}/999", stopped_at + 5));
    first.signal("CONT");
    first.never_says("going back").fails_with(&["another trainer has attached"]);

    // It may finish the line that it was stopped at.
    assert!(workspace.text("first/metrics.jsonl").starts_with(&log));
    assert!(workspace.rows("first/batches.jsonl").len() <= stopped_at + 1);
    second.says(&format!("{}/999", stopped_at + steps(&workspace, "second") + 2));
}
