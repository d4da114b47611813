//! Ranks that find each other by their variables, with nothing above them to clean up.

use super::*;
use crate::services::free_port;

const LOST: Option<i32> = Some(75);
const STEPS: &str = "train.steps=20";

struct Job<'a> {
    workspace: &'a Workspace,
    server: &'a str,
    port: String,
}

impl<'a> Job<'a> {
    fn new(workspace: &'a Workspace, server: &'a str) -> Self {
        Self { workspace, server, port: free_port().to_string() }
    }

    /// `variables` are `NAME=VALUE`, with spaces between.
    fn start(&self, variables: &str, more: &[&str]) -> Process {
        let args =
            ["trainer", "tiny.toml", "--threads", "1", "--server", self.server, "--set", STEPS];
        let variables =
            format!("MASTER_ADDR=127.0.0.1 MASTER_PORT={} ROLLCAGE_OUT=out {variables}", self.port);
        let variables =
            Vec::from_iter(variables.split(' ').filter_map(|pair| pair.split_once('=')));
        self.workspace.start_with(&[&args, more].concat(), &variables)
    }

    fn three_ranks(&self, more: &[&str]) -> [Process; 3] {
        [0, 1, 2].map(|rank| self.start(&format!("RANK={rank} WORLD_SIZE=3"), more))
    }
}

fn assert_ends(rank: &mut Process, code: Option<i32>, said: &str) {
    assert_eq!(rank.exit().code(), code, "{}", rank.stderr());
    assert!(rank.stderr().contains(said), "{}", rank.stderr());
}

#[test]
fn a_rank_that_dies_or_freezes_ends_the_others_and_any_launcher_resumes_the_run() {
    let workspace = two_judges();
    workspace.run("single", &[STEPS]).succeeds();
    let (server, _services) = services(&workspace, "queue");

    let [mut lead, mut other, frozen] =
        Job::new(&workspace, &server).three_ranks(&["--rank-timeout-seconds", "5"]);
    lead.says("step  2/");
    frozen.signal("STOP");
    for rank in [&mut lead, &mut other] {
        assert_ends(rank, LOST, "error: rank 2 has been silent for 5 s");
    }

    let [lead, mut others @ ..] = Job::new(&workspace, &server).three_ranks(&[]);
    lead.kill_at("step  6/");
    others.iter_mut().for_each(|rank| assert_ends(rank, LOST, "error: rank 0 has gone"));

    // As when one node is drained. The follower starts first.
    let job = Job::new(&workspace, &server);
    let slurm = |rank| format!("SLURM_PROCID={rank} SLURM_STEP_NUM_TASKS=2 SLURM_LOCALID=0");
    let [mut other, mut lead] = [1, 0].map(|rank| job.start(&slurm(rank), &[]));
    lead.says("step  9/");
    other.signal("TERM");
    assert_eq!([lead.exit().code(), other.exit().code()], [Some(130); 2]);
    let reached = lead.stdout().lines().rfind(|line| line.starts_with("step ")).unwrap()[5..7]
        .trim()
        .to_owned();

    // Two pods with two devices each, of which the second has no part in the run's folder.
    let job = Job::new(&workspace, &server);
    let [mut first, second] = [(0, "out"), (1, "unused")].map(|(index, out)| {
        let variables = format!("JOB_COMPLETION_INDEX={index} WORLD_SIZE=2");
        job.start(&variables, &["--trainer-devices", "cpu,cpu", "--out", out])
    });
    assert_eq!(first.says("resuming after step "), reached);
    first.succeeds();
    assert!(second.succeeds().stdout().is_empty() && !workspace.path("unused").exists());
    assert_eq!(workspace.series("out", "ranks/count").last(), Some(&4.0));
    assert_trained_alike(&workspace, "out");
}

#[test]
fn ranks_that_are_missing_or_do_not_match_are_named() {
    let (workspace, nobody) = (Workspace::new(), format!("127.0.0.1:{}", free_port()));
    let soon = ["--join-timeout-seconds", "1"];
    let mut lead = Job::new(&workspace, &nobody).start("RANK=0 WORLD_SIZE=3", &soon);
    let mut orphan = Job::new(&workspace, &nobody).start("RANK=1 WORLD_SIZE=3", &soon);
    assert_ends(&mut lead, LOST, "only 1 of 3 ranks joined in 1 s, and not 1, 2");
    assert_ends(&mut orphan, LOST, "rank 1 cannot join rank 0 at http://127.0.0.1:");

    let job = Job::new(&workspace, &nobody);
    let mut lead = job.start("RANK=0 WORLD_SIZE=2 ROLLCAGE_TOKEN=a-token-for-the-ranks", &[]);
    lead.says("waits for the others");
    let start = |variables: &str, more| {
        job.start(&format!("ROLLCAGE_TOKEN=a-token-for-the-ranks {variables}"), more)
    };
    start("RANK=0 WORLD_SIZE=2", &[]).fails_with(&["cannot listen", "MASTER_PORT"]);
    start("RANK=1 WORLD_SIZE=2 ROLLCAGE_TOKEN=not-the-token-of-the-ranks", &[])
        .fails_with(&["cannot join", "token"]);
    start("RANK=1 WORLD_SIZE=3", &[]).fails_with(&["expects 2 ranks", "expects 3 ranks"]);
    start("RANK=1 WORLD_SIZE=2 MASTER_ADDR=", &[]).fails_with(&["set MASTER_ADDR"]);
    start("RANK=1 WORLD_SIZE=2", &["--collective", "nccl", "--trainer-devices", "cpu"])
        .fails_with(&["needs a CUDA device"]);
    let other = start("RANK=1 WORLD_SIZE=2", &["--set", "lora.rank=2"]);
    for rank in [lead, other] {
        rank.fails_with(&["rank 1 has another model, adapter shape or training settings"]);
    }
}
