//! A real cluster under seeded faults. `FAULT_GROUPS` and `FAULT_SEED` make it longer, or another.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use rollcage_proto::client::Server;
use rollcage_proto::rpc;
use rollcage_proto::v1::*;
use tokio::task::block_in_place;

use crate::harness::*;
use crate::services::{Proxy, Redis, free_port};

const GROUPS_PER_STEP: u64 = 20;
const STEPS_PER_FAULT: u64 = 4;

#[derive(Clone, Copy, Debug)]
enum Fault {
    KillServer,
    KillWorker,
    KillHost,
    KillTrainer,
    KillTrainerAsItSaves,
    KillTrainerAsItPublishes,
    ReplaceFrozenTrainer,
    StartStrayTrainer,
    PauseRole,
    CutRequests,
    CutReplies,
    FillStore,
    KillRedis,
    CutRedisRequests,
    CutRedisReplies,
}

const ON_ANY_STORE: [Fault; 10] = {
    use Fault::*;
    [
        KillServer,
        KillWorker,
        KillHost,
        KillTrainer,
        ReplaceFrozenTrainer,
        StartStrayTrainer,
        PauseRole,
        CutRequests,
        CutReplies,
        FillStore,
    ]
};
const ON_REDIS: [Fault; 3] = [Fault::KillRedis, Fault::CutRedisRequests, Fault::CutRedisReplies];
const ON_SHARDS: [Fault; 2] = [Fault::KillTrainerAsItSaves, Fault::KillTrainerAsItPublishes];

#[derive(Clone, Copy, PartialEq)]
enum Tuning {
    /// On one rank.
    Adapter,
    /// Every weight on two ranks, in bf16 and at a rate at which both whole copies and differences travel.
    Shards,
}

/// Whether `folder` has a part whose manifest is not there yet.
fn has_loose_part(folder: &Path, earlier: &BTreeSet<String>) -> bool {
    let names = names_in(folder);
    let mut stems = names.difference(earlier).filter_map(|name| Some(name.split_once(".part-")?.0));
    stems.any(|stem| !names.contains(&format!("{stem}.safetensors")))
}

fn names_in(folder: &Path) -> BTreeSet<String> {
    let files = walkdir::WalkDir::new(folder).into_iter().flatten();
    files.map(|file| file.file_name().to_string_lossy().into()).collect()
}

/// With Redis there are two servers: the trainer's, and everyone else's.
struct Cluster {
    workspace: Workspace,
    redis: Option<(Redis, Proxy)>,
    servers: Vec<(u16, Proxy, Option<Process>)>,
    workers: [(u16, Option<Process>); 2],
    host: Option<Process>,
    tuning: Tuning,
    /// The trainer's, with the lead first.
    ranks: Vec<Process>,
    /// A frozen trainer keeps its folder locked, so its successor works on a copy.
    folder: u32,
    /// By number. Each was told to a host as newly stored.
    acknowledged: Vec<u64>,
    /// What the workers answered to one question, by the digest that they named.
    answers: BTreeMap<String, Vec<f32>>,
}

impl Cluster {
    fn start(on_redis: bool, tuning: Tuning, steps: u64, staleness: u64) -> Self {
        let workspace = Workspace::new();
        let (rate, more) = match tuning {
            Tuning::Adapter => ("1e-3", ""),
            Tuning::Shards => ("2e-5", ", tuning = 'full', sharding = 'full'"),
        };
        let recipe = format!(
            "model.name = {:?}\noptimizer.learning_rate = {rate}\n\
             train = {{ steps = {steps}, batch_size = {}, max_staleness = {staleness}, checkpoint_every = 3{more} }}\n\
             envs.synthetic = {{ group_size = 2, prompt_words = 3, train_max_tokens = 3 }}",
            tiny_model("qwen3"),
            2 * GROUPS_PER_STEP
        );
        workspace.write("faults.toml", &recipe);
        let behind_proxy = |port| Proxy::to(format!("127.0.0.1:{port}"));
        let redis = on_redis
            .then(|| Redis::start(&workspace, &[]))
            .map(|redis| (behind_proxy(redis.port), redis));
        let server = |_| Some(free_port()).map(|port| (port, behind_proxy(port), None)).unwrap();
        let mut cluster = Self {
            servers: (0..=u8::from(on_redis)).map(server).collect(),
            redis: redis.map(|(proxy, redis)| (redis, proxy)),
            workers: [(); 2].map(|()| (free_port(), None)),
            workspace,
            host: None,
            tuning,
            ranks: Vec::new(),
            folder: 0,
            acknowledged: Vec::new(),
            answers: BTreeMap::new(),
        };
        (0..cluster.servers.len()).for_each(|index| cluster.restart_server(index));
        (0..2).for_each(|index| cluster.restart_worker(index));
        cluster.restart_host();
        cluster.restart_trainer();
        cluster
    }

    fn address(&self) -> &str {
        &self.servers[self.servers.len() - 1].1.address
    }

    fn precision(&self) -> &'static str {
        if self.tuning == Tuning::Shards { "--precision=bf16" } else { "--precision=f32" }
    }

    /// Around the proxies.
    fn direct(&self) -> Server {
        Server::new(&format!("127.0.0.1:{}", self.servers[0].0)).unwrap()
    }

    fn restart_server(&mut self, index: usize) {
        self.servers[index].2 = None;
        let redis =
            self.redis.iter().map(|(_, proxy)| format!("--redis redis://{}", proxy.address));
        // A write past the limit on file sizes then fails as on a full disk, instead of ending it.
        let script = format!(
            "trap '' XFSZ; exec \"$0\" rollout-server --grpc 127.0.0.1:{} --http {ANY_PORT} --silence-seconds 3 {}",
            self.servers[index].0,
            String::from_iter(redis)
        );
        let process = self.workspace.launch(Command::new("sh").args([
            "-c",
            &script,
            env!("CARGO_BIN_EXE_rollcage"),
        ]));
        self.servers[index].2.insert(process).grpc_address();
    }

    fn restart_worker(&mut self, index: usize) {
        self.workers[index].1 = None;
        let (model, grpc) = (tiny_model("qwen3"), format!("127.0.0.1:{}", self.workers[index].0));
        let args = [
            "inference-worker",
            "--model",
            &model,
            "--grpc",
            &grpc,
            "--http",
            ANY_PORT,
            "--server",
            self.address(),
            "--threads",
            "1",
            self.precision(),
        ];
        self.workers[index].1 = Some(self.workspace.start(&args));
    }

    fn stop_host(&mut self) {
        if let Some(mut host) = self.host.take() {
            host.signal("KILL");
            host.exit();
            let log = host.stderr();
            let stored = log
                .split_inclusive('\n')
                .filter_map(|line| line.strip_suffix('\n')?.split_once("stored synthetic/"));
            self.acknowledged.extend(stored.map(|(_, number)| number.parse::<u64>().unwrap()));
        }
    }

    fn restart_host(&mut self) {
        self.stop_host();
        self.host = Some(self.workspace.start(&[
            "env-host",
            "--server",
            self.address(),
            "--log",
            "rollcage_envs=debug",
        ]));
    }

    fn restart_trainer(&mut self) {
        self.ranks.clear();
        let (server, out) = (&self.servers[0].1.address, self.folder.to_string());
        let args = [
            "trainer",
            "faults.toml",
            "--server",
            server,
            "--out",
            &out,
            "--threads=1",
            self.precision(),
        ];
        let size = if self.tuning == Tuning::Shards { 2 } else { 1 };
        let port = free_port().to_string();
        for rank in 0..size {
            let [rank, size] = [rank, size].map(|number| number.to_string());
            let variables = [
                ("RANK", &rank[..]),
                ("WORLD_SIZE", &size),
                ("MASTER_ADDR", "127.0.0.1"),
                ("MASTER_PORT", &port),
            ];
            self.ranks.push(self.workspace.start_with(&args, &variables));
        }
    }

    fn signal_ranks(&self, signal: &str) {
        self.ranks.iter().for_each(|rank| rank.signal(signal));
    }

    /// Any one of its ranks. Another then ends by itself.
    fn kill_trainer(&mut self, random: &mut impl RngExt) {
        drop(self.ranks.remove(random.random_range(0..self.ranks.len())));
        for rank in &mut self.ranks {
            assert!(!rank.exit().success());
        }
        self.restart_trainer();
    }

    /// Kills it between its first part in `folder` and the manifest, and tries again if it was too late.
    fn kill_trainer_in_the_middle(&mut self, folder: &str) {
        let folder = self.workspace.path(folder);
        loop {
            let earlier = names_in(&folder);
            while !has_loose_part(&folder, &earlier) {
                assert!(!self.ranks[0].has_ended(), "{}", self.ranks[0].stderr());
            }
            self.ranks.clear();
            let was_in_time = has_loose_part(&folder, &earlier);
            self.restart_trainer();
            if was_in_time {
                return;
            }
        }
    }

    fn replace_frozen_trainer(&mut self) {
        self.signal_ranks("STOP");
        let mut frozen = std::mem::take(&mut self.ranks);
        let [old, new] = [self.folder, self.folder + 1].map(|folder| folder.to_string());
        self.workspace.launch(Command::new("cp").args(["-R", &old, &new])).succeeds();
        self.folder += 1;
        self.restart_trainer();
        self.ranks[0].says("tokens/s");
        frozen.iter().for_each(|rank| rank.signal("CONT"));
        frozen.remove(0).fails_with(&["another trainer has attached"]);
        std::fs::remove_dir_all(self.workspace.path(&old)).unwrap();
    }

    /// It takes seconds to be refused. The host is held meanwhile, or the run might end.
    fn start_stray_trainer(&self) {
        let host = self.host.as_ref().unwrap();
        let line = format!("trainer faults.toml --server {} --out stray", self.address());
        host.signal("STOP");
        self.workspace.rollcage(&line).fails_with(&[]);
        host.signal("CONT");
    }

    fn limit_store(&self, is_full: bool) {
        if let Some((redis, _)) = &self.redis {
            return redis.configure("maxmemory", if is_full { "1" } else { "0" });
        }
        let limit = format!("--fsize={}:", if is_full { "8192" } else { "unlimited" });
        let id = self.servers[0].2.as_ref().unwrap().id().to_string();
        self.workspace.launch(Command::new("prlimit").args(["--pid", &id, &limit])).succeeds();
    }

    fn inject(&mut self, fault: Fault, random: &mut impl RngExt) {
        let pause = Duration::from_millis(random.random_range(100..700));
        match fault {
            Fault::KillServer => self.restart_server(random.random_range(0..self.servers.len())),
            Fault::KillWorker => self.restart_worker(random.random_range(0..2)),
            Fault::KillHost => self.restart_host(),
            Fault::KillTrainer => self.kill_trainer(random),
            Fault::KillTrainerAsItSaves => {
                self.kill_trainer_in_the_middle(&format!("{}/checkpoints", self.folder))
            }
            Fault::KillTrainerAsItPublishes => self.kill_trainer_in_the_middle("rollcage-queue"),
            Fault::ReplaceFrozenTrainer => self.replace_frozen_trainer(),
            Fault::StartStrayTrainer => self.start_stray_trainer(),
            Fault::PauseRole => {
                let others = [&self.servers[0].2, &self.workers[0].1, &self.host];
                let roles = Vec::from_iter(others.into_iter().flatten().chain(&self.ranks));
                let role = roles[random.random_range(0..roles.len())];
                role.signal("STOP");
                sleep(3 * pause);
                role.signal("CONT");
            }
            Fault::CutRequests => self.servers.iter().for_each(|(_, proxy, _)| proxy.cut(false)),
            Fault::CutReplies => self.servers.iter().for_each(|(_, proxy, _)| proxy.cut(true)),
            Fault::CutRedisRequests => self.redis.as_ref().unwrap().1.cut(false),
            Fault::CutRedisReplies => self.redis.as_ref().unwrap().1.cut(true),
            Fault::FillStore => {
                self.limit_store(true);
                sleep(pause);
                self.limit_store(false);
            }
            Fault::KillRedis => {
                let (redis, _) = self.redis.as_mut().unwrap();
                redis.kill();
                sleep(pause);
                redis.restart(&self.workspace);
            }
        }
    }

    /// Acts as a second host, whose every push arrives twice, as after a lost reply.
    async fn push_twice(&mut self) {
        let server = Server::new(self.address()).unwrap();
        let request =
            TakeRequest { environments: vec!["synthetic".into()], limit: 1, revision: None };
        for ticket in rpc!(server, take, request).await.unwrap().tickets {
            let trajectory =
                |score| Trajectory { tokens: vec![5], score: Some(score), ..Default::default() };
            let group = ScoredDataGroup {
                prompt: vec![4],
                trajectories: [0.0, 1.0].map(trajectory).into(),
                temperature: 1.0,
                ..Default::default()
            };
            let outcome = Some(push_request::Outcome::Scored(Scored {
                group: Some(group),
                report: Some(Report::default()),
            }));
            let (number, push) =
                (ticket.id.as_ref().unwrap().number, PushRequest { ticket: Some(ticket), outcome });
            for _ in 0..2 {
                let accepted = rpc!(server, push, push.clone()).await.unwrap().accepted;
                self.acknowledged.extend(accepted.then_some(number));
            }
        }
    }

    async fn question_workers(&mut self) {
        for (port, _) in &self.workers {
            let request = ScoreRequest {
                prompt: Some(Prompt { kind: Some(ids(&[7])) }),
                continuations: vec![Tokens { ids: vec![8, 9, 10] }],
                ..Default::default()
            };
            let mut worker = rollcage_proto::client::worker(&format!("127.0.0.1:{port}")).unwrap();
            if let Ok(mut answer) = worker.score(request).await.map(tonic::Response::into_inner) {
                let values = answer.continuations.remove(0).values;
                assert_eq!(
                    *self.answers.entry(answer.weights_digest).or_insert(values.clone()),
                    values,
                    "torn weights"
                );
            }
        }
    }

    /// The run may be past `step` already. A trainer that has just been started must still take one.
    async fn run_until(&mut self, step: u64) {
        let (server, start) = (self.direct(), std::time::Instant::now());
        loop {
            let status = rpc!(server, status, StatusRequest {}).await.unwrap();
            let Counts { accepted, queued, leased, trained, dropped, .. } = status.counts.unwrap();
            assert_eq!(accepted, queued + leased + trained + dropped);
            let trainer = &mut self.ranks[0];
            assert!(
                !trainer.has_ended() && start.elapsed().as_secs() < 120,
                "stuck waiting for {}: {}",
                status.waiting_for,
                trainer.stderr()
            );
            let is_training = (trainer.stdout() + &trainer.stderr()).contains("tokens/s");
            if let Some(head) = status.head {
                self.question_workers().await;
                if head.step >= step && is_training {
                    return;
                }
            }
            tokio::time::sleep(Duration::from_millis(15)).await;
        }
    }
}

async fn survive_faults(on_redis: bool, tuning: Tuning) {
    let setting =
        |name, default| std::env::var(name).map_or(default, |value: String| value.parse().unwrap());
    let (steps, seed) = (setting("FAULT_GROUPS", 1600) / GROUPS_PER_STEP, setting("FAULT_SEED", 0));
    let mut random = rand::rngs::StdRng::seed_from_u64(seed);
    let (mut cluster, mut deck, mut faults) =
        (Cluster::start(on_redis, tuning, steps, 2), Vec::new(), 0);
    // The last steps are left alone, so that the run does not end in the middle of a fault.
    for step in (1..steps - 20).step_by(STEPS_PER_FAULT as usize) {
        if deck.is_empty() {
            deck = [&ON_ANY_STORE[..], if on_redis { &ON_REDIS } else { &[] }].concat();
            deck.shuffle(&mut random);
            // These may take several steps, so they come first.
            deck.extend(
                ON_SHARDS.into_iter().filter(|_| tuning == Tuning::Shards && step + 60 < steps),
            );
        }
        cluster.run_until(step).await;
        let fault = deck.pop().unwrap();
        println!("step {step}: {fault:?}");
        sleep(Duration::from_millis(random.random_range(0..30)));
        block_in_place(|| cluster.inject(fault, &mut random));
        faults += 1;
        tokio::time::timeout(Duration::from_secs(60), cluster.push_twice()).await.unwrap();
    }
    cluster.ranks.remove(0).succeeds();
    cluster.stop_host();

    let history = json_lines(
        &std::fs::read_to_string(
            cluster.workspace.path(&format!("{}/batches.jsonl", cluster.folder)),
        )
        .unwrap(),
    );
    assert!(history.iter().map(|batch| parse::<u64>(&batch["step"])).eq(1..=steps));
    let trained = Vec::from_iter(
        history.iter().flat_map(|batch| parse::<Vec<u64>>(&batch["groups"]["synthetic"])),
    );
    let (distinct, acknowledged) =
        (BTreeSet::from_iter(trained.clone()), BTreeSet::from_iter(cluster.acknowledged.clone()));
    assert_eq!(distinct.len(), trained.len(), "a group was trained twice");
    assert_eq!(acknowledged.len(), cluster.acknowledged.len(), "a group was stored twice");
    assert!(acknowledged.is_subset(&distinct), "an acknowledged group was lost");
    assert!(
        10 * acknowledged.len() > 9 * trained.len(),
        "too few acknowledgements were seen to tell"
    );
    let counts = rpc!(cluster.direct(), status, StatusRequest {}).await.unwrap().counts.unwrap();
    let total = steps * GROUPS_PER_STEP;
    assert_eq!([counts.accepted, counts.trained, trained.len() as u64], [total; 3]);
    assert_eq!([counts.queued, counts.leased, counts.dropped], [0; 3]);

    // Besides these, there are only the base model and the weights of step 0.
    let published =
        BTreeSet::from_iter(history.iter().map(|batch| parse::<String>(&batch["weights"])));
    let others =
        cluster.answers.keys().filter(|digest| !digest.is_empty() && !published.contains(*digest));
    assert!(others.count() <= 1, "a worker served weights that are not in the history");
    let last = parse::<String>(&history[history.len() - 1]["weights"]);
    while !cluster.answers.contains_key(&last) {
        cluster.question_workers().await;
    }
    let fresh =
        Sampler::new(cluster.workspace.worker(&cluster.folder.to_string(), &[cluster.precision()]));
    assert_eq!(fresh.score(ids(&[7]), &[vec![8, 9, 10]]).await.1, cluster.answers[&last]);
    println!(
        "{faults} faults, {total} groups, {} seen acknowledged, {} versions questioned",
        acknowledged.len(),
        cluster.answers.len()
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn kills_pauses_and_other_trainers_leave_the_adapter_of_an_undisturbed_run() {
    use Fault::*;
    let faults = [
        PauseRole,
        StartStrayTrainer,
        KillTrainer,
        PauseRole,
        ReplaceFrozenTrainer,
        KillServer,
        PauseRole,
        KillWorker,
        PauseRole,
    ];
    // Too long to end before the last fault, however fast the machine is.
    let mut cluster = Cluster::start(false, Tuning::Adapter, 100_000, 0);
    let mut random = rand::rngs::StdRng::seed_from_u64(0);
    for (step, fault) in (1..).step_by(2).zip(faults) {
        cluster.run_until(step).await;
        block_in_place(|| cluster.inject(fault, &mut random));
    }
    let status = rpc!(cluster.direct(), status, StatusRequest {}).await.unwrap();
    cluster.run_until(status.head.unwrap().step + STEPS_PER_FAULT).await;
    cluster.signal_ranks("TERM");
    assert_eq!(cluster.ranks[0].exit().code(), Some(130), "{}", cluster.ranks[0].stderr());

    let (workspace, folder) = (&cluster.workspace, cluster.folder.to_string());
    let steps = workspace.rows(&format!("{folder}/batches.jsonl")).len();
    let line = format!("run faults.toml --out calm --threads 1 --set train.steps={steps}");
    workspace.rollcage(&line).succeeds();
    let [disturbed, calm] = [folder, "calm".into()].map(|out| {
        std::fs::read(workspace.path(&out).join("adapter/adapter_model.safetensors")).unwrap()
    });
    assert!(disturbed == calm);
}

#[tokio::test(flavor = "multi_thread")]
async fn nothing_is_lost_or_trained_twice_on_redis() {
    survive_faults(true, Tuning::Adapter).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn nothing_is_lost_or_trained_twice_with_every_weight_on_two_shards() {
    survive_faults(true, Tuning::Shards).await;
}

#[tokio::test(flavor = "multi_thread")]
#[cfg(target_os = "linux")]
async fn nothing_is_lost_or_trained_twice_on_the_embedded_store() {
    survive_faults(false, Tuning::Adapter).await;
}
