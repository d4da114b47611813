//! `rollcage run` with device lists.

use serde_json::json;

use super::*;

fn run(workspace: &Workspace, sets: &[&str], more: &[&str]) -> Process {
    let args = [
        "run",
        "tiny.toml",
        "--out",
        "out",
        "--worker-devices",
        "cpu,cpu",
        "--trainer-devices",
        "cpu,cpu",
    ];
    workspace.start(&with_sets(&[&args, more].concat(), sets))
}

#[test]
fn what_dies_is_started_again_and_nothing_outlives_the_run_however_it_ends() {
    let (workspace, sets) = (two_judges(), ["train.steps=24"]);
    workspace.run("single", &sets).succeeds();

    let mut first = run(&workspace, &sets, &[]);
    for (moment, victim) in
        [("step  2/", "worker 1"), ("step  5/", "rank 1"), ("step 10/", "rank 0")]
    {
        first.says(moment);
        signal_child(&first, victim, "KILL");
    }
    first.says("step 13/");
    run(&workspace, &sets, &[]).fails_with(&["in use by another run"]);
    first.signal("INT");
    assert_eq!(first.exit().code(), Some(130), "{}", first.stderr());
    let starts = |name| children(&first).iter().filter(|(said, _)| said.ends_with(name)).count();
    assert_eq!(["worker 0", "worker 1", "rank 0", "rank 1"].map(starts), [1, 2, 3, 3]);
    assert!(!has_left_a_child(&first));

    let mut second = run(&workspace, &sets, &[]);
    let saved = history(&workspace, "out").len();
    assert_eq!(second.says("resuming after step "), saved.to_string());
    second.signal("KILL");
    wait_until("the orphans to end", || (!has_left_a_child(&second)).then_some(()));

    let last = run(&workspace, &sets, &["--json"]).succeeds();
    assert!(!json_lines(&last.stdout()).is_empty() && !has_left_a_child(&last));
    assert_trained_alike(&workspace, "out");
}

#[test]
fn a_process_that_keeps_dying_or_says_what_is_wrong_ends_the_run() {
    let workspace = Workspace::new();
    let dying = run(&workspace, &["train.steps=100000"], &[]);
    for starts in 1..=6 {
        let of_worker =
            || children(&dying).iter().filter(|(said, _)| said.ends_with("worker 1")).count();
        wait_until("a restart", || (of_worker() == starts).then_some(()));
        signal_child(&dying, "worker 1", "KILL");
    }
    assert!(!has_left_a_child(&dying.fails_with(&["worker 1 has ended", "after 5 restarts"])));

    let refused = run(&workspace, &[], &["--collective", "nccl", "--set", "model.device=cpu"]);
    let refused = refused.fails_with(&["the trainer cannot go on"]);
    assert!(refused.stderr().contains("error: NCCL needs a CUDA device"));
    assert!(children(&refused).len() == 4 && !has_left_a_child(&refused));
}

#[test]
fn a_teacher_gets_a_process_and_the_runs_own_variables_do_not_reach_the_roles() {
    let workspace = Workspace::new();
    workspace
        .write_rows("prompts.jsonl", ["a", "b", "c", "d"].map(|prompt| json!({"prompt": prompt})));
    let recipe = format!(
        "model.name = {:?}\ntrain = {{ batch_size = 4, max_staleness = 0 }}\n[envs.distill]\nteacher = {:?}\n\
         train_dataset = 'prompts.jsonl'\ngroup_size = 2\ntrain_max_tokens = 6\neval_max_tokens = 6\nmax_prompt_tokens = 20",
        tiny_model("qwen3"),
        tiny_model("llama-tied")
    );
    workspace.write("tiny.toml", &recipe);
    workspace.run("single", &[]).succeeds();
    workspace.write("token", "a-token-for-every-process\n");
    let http = format!("127.0.0.1:{}", crate::services::free_port());
    let variables =
        [("ROLLCAGE_HTTP", &*http), ("ROLLCAGE_TRAINER_DEVICES", "cpu,cpu"), ("RANK", "7")];
    let run = workspace
        .start_with(&["run", "tiny.toml", "--out", "out", "--token-file", "token"], &variables)
        .succeeds();
    assert!(children(&run).iter().any(|(said, _)| said.ends_with("llama-tied")));
    assert_trained_alike(&workspace, "out");
}
