//! Ranks under Open MPI's `mpirun`.

use std::collections::BTreeSet;

use super::*;

pub(super) fn mpirun(
    workspace: &Workspace,
    ranks: u32,
    server: &str,
    out: &str,
    sets: &[&str],
) -> Process {
    let introduce = r#"echo "rank $OMPI_COMM_WORLD_RANK is process $$" >&2; exec "$0" "$@""#;
    let mut command = Command::new("mpirun");
    command.args(["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]);
    // Shared memory alone, so that it neither opens ports nor looks for other networks.
    command.args(["--mca", "pml", "ob1", "--mca", "btl", "self,vader", "-n", &ranks.to_string()]);
    command.args(["sh", "-c", introduce, env!("CARGO_BIN_EXE_rollcage")]);
    let trainer = ["trainer", "tiny.toml", "--threads", "1", "--server", server, "--out", out];
    workspace.launch(command.args(with_sets(&trainer, sets)))
}

#[test]
fn two_and_three_ranks_give_the_gradients_of_one_with_uneven_groups_and_an_idle_rank() {
    ranks_equal_one(&[]);
}

#[test]
fn sharded_ranks_give_the_gradients_of_one_for_every_weight() {
    ranks_equal_one(&[FULL, SHARDED]);
}

fn ranks_equal_one(tuning: &[&str]) {
    // A step has three groups of two very different lengths, or only two.
    for (batch_size, rank_counts) in [(12, &[2, 3][..]), (8, &[3])] {
        let (workspace, batch) = (two_judges(), format!("train.batch_size={batch_size}"));
        let sets = [&["train.steps=5", &batch], tuning].concat();
        workspace.run("single", &sets).succeeds();
        assert_eq!(workspace.series("single", "train/updates"), [1.0, 2.0, 3.0, 4.0, 5.0]);
        for &ranks in rank_counts {
            let out = format!("{ranks}-ranks-{batch_size}");
            let (server, _services) = services(&workspace, &format!("{out}-queue"));
            let job = mpirun(&workspace, ranks, &server, &out, &sets).succeeds();
            assert!(job.stderr().contains("sum their gradients over MPI"));
            assert_eq!(job.stdout().matches("Finished 5 steps").count(), 1);
            assert_trained_alike(&workspace, &out);

            let [count, least, most] = ["count", "least_tokens", "most_tokens"]
                .map(|name| workspace.series(&out, &format!("ranks/{name}")));
            assert_eq!(count, [f64::from(ranks); 5]);
            assert!(least.iter().zip(&most).any(|(least, most)| least < most));
            assert!(least.iter().all(|&least| (least == 0.0) == (batch_size == 8)), "{least:?}");
        }
    }
}

#[test]
fn killed_ranks_end_the_job_and_another_number_of_them_goes_on_with_every_group_once() {
    go_on_after_kills(&[]);
}

#[test]
fn shards_that_some_ranks_saved_are_taken_up_by_another_number() {
    go_on_after_kills(&[FULL, SHARDED]);
}

fn go_on_after_kills(tuning: &[&str]) {
    let (workspace, sets) = (two_judges(), [&["train.steps=20"], tuning].concat());
    workspace.run("single", &sets).succeeds();
    let (server, _services) = services(&workspace, "queue");
    // Each time a step or two past a checkpoint.
    for (ranks, moment, victim) in [(3, "step  5/", "rank 2"), (2, "step 10/", "rank 0")] {
        let mut job = mpirun(&workspace, ranks, &server, "out", &sets);
        job.says(moment);
        signal_child(&job, victim, "KILL");
        assert!(!job.exit().success());
        wait_until("the ranks to end", || (!has_left_a_child(&job)).then_some(()));
    }
    let mut job = mpirun(&workspace, 3, &server, "out", &sets);
    job.says("step 14/");
    job.signal("USR1");
    assert_eq!(job.exit().code(), Some(130), "{}", job.stderr());
    mpirun(&workspace, 2, &server, "out", &sets).succeeds();

    assert_trained_alike(&workspace, "out");
    let mut groups = Vec::new();
    for (_, of_step) in history(&workspace, "out") {
        for (environment, numbers) in of_step.as_object().unwrap() {
            groups.extend(parse::<Vec<u64>>(numbers).into_iter().map(|n| (environment.clone(), n)));
        }
    }
    let status = workspace.status(&server);
    println!("{} groups; {status}", groups.len());
    assert_eq!(BTreeSet::from_iter(&groups).len(), groups.len());
    let [accepted, trained, dropped] =
        ["accepted", "trained", "dropped"].map(|name| parse::<usize>(&status[name]));
    assert_eq!((trained, accepted), (groups.len(), trained + dropped));
}
