//! One real server on Redis, with hundreds of workers and hosts that compute nothing.
//! `TEST_SCALE_ROLES`, `TEST_SCALE_HOSTS`, `TEST_SCALE_ADAPTER_MIB` and `TEST_SCALE_STEPS` change its
//! size, and it prints the figures of docs/sizing.md.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use rollcage_proto::client::Server;
use rollcage_proto::v1::*;
use rollcage_proto::{Downloads, rpc};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::fixtures::*;
use crate::harness::*;
use crate::services::{Http, Redis};

const GROUP_SIZE: u32 = 16;
const TOKENS: usize = 1024;
/// As the real roles'.
const HEARTBEAT: Duration = Duration::from_secs(1);

/// Counts in `loads` each version that it has read whole. Each byte of a version is its step.
async fn worker(server: Server, number: u64, size: usize, loads: watch::Sender<u64>) {
    let joining = async {
        loop {
            rpc!(server, join, Worker { url: format!("worker-{number}"), ..Default::default() })
                .await
                .unwrap();
            sleep(HEARTBEAT).await;
        }
    };
    let following = async {
        let mut heads = rpc!(server, watch_weights, WatchWeightsRequest {}).await.unwrap();
        let mut downloads = Downloads::default();
        while let Some(head) = heads.message().await.unwrap() {
            let Some(version) = head.version else { continue };
            let bytes = downloads.get(&server, version.manifest()).await.unwrap();
            assert_eq!((bytes.len(), bytes[0]), (size, version.step as u8));
            loads.send_modify(|loads| *loads += 1);
        }
    };
    tokio::join!(joining, following);
}

/// Hosts an environment of its own.
async fn host(server: Server, number: u64) {
    let name = format!("environment-{number}");
    rpc!(server, register, Environment { name: name.clone(), ..Default::default() }).await.unwrap();
    let mut heartbeat = HeartbeatRequest { host: format!("host-{number}"), ..Default::default() };
    let known = rpc!(server, heartbeat, heartbeat.clone()).await.unwrap().registrations;
    let own =
        known.into_iter().find(|known| known.environment.as_ref().unwrap().name == name).unwrap();
    let profile = Profile {
        group_size: GROUP_SIZE,
        weight: 1.0,
        max_group_bytes: 1 << 18,
        ..Default::default()
    };
    let outcome = Some(loaded::Outcome::Profile(profile));
    heartbeat.loaded.push(Loaded {
        name: name.clone(),
        revision: own.revision,
        outcome,
        ..Default::default()
    });
    let edition = Mutex::new(String::new());
    let beat = || async {
        let known = edition.lock().unwrap().clone();
        let request = HeartbeatRequest { edition: known, ..heartbeat.clone() };
        let answer = rpc!(server, heartbeat, request).await.unwrap();
        *edition.lock().unwrap() = answer.edition;
    };
    let beating = async {
        loop {
            beat().await;
            sleep(HEARTBEAT).await;
        }
    };
    let working = async {
        let request = TakeRequest { environments: vec![name.clone()], limit: 32, revision: None };
        loop {
            let tickets = rpc!(server, take, request.clone()).await.unwrap().tickets;
            // As a real host does.
            if tickets.is_empty() {
                beat().await;
            }
            for ticket in tickets {
                let outcome = Some(push_request::Outcome::Scored(scored()));
                rpc!(server, push, PushRequest { ticket: Some(ticket), outcome }).await.unwrap();
            }
        }
    };
    tokio::join!(beating, working);
}

fn scored() -> Scored {
    let trajectory = |number| Trajectory {
        tokens: vec![100_000; TOKENS],
        logprobs: vec![-1.0; TOKENS],
        score: Some(number as f32),
        ..Default::default()
    };
    let trajectories = (0..GROUP_SIZE).map(trajectory).collect();
    let group =
        ScoredDataGroup { prompt: vec![1], trajectories, temperature: 1.0, ..Default::default() };
    Scored { group: Some(group), report: Some(Report::default()) }
}

/// A process's time on the CPU, and its memory.
struct Meter(u32);

impl Meter {
    fn cpu_seconds(&self) -> f64 {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.0)).unwrap();
        let ticks = stat.rsplit(')').next().unwrap().split_whitespace().skip(11).take(2);
        ticks.map(|ticks| ticks.parse::<f64>().unwrap() / 100.0).sum()
    }

    fn peak_mib(&self) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.0)).unwrap();
        words(status.split_once("VmHWM:").unwrap().1)[0].parse::<u64>().unwrap() >> 10
    }

    async fn report(&self, what: &str, work: impl Future<Output = ()>) {
        let (cpu, start) = (self.cpu_seconds(), Instant::now());
        work.await;
        let (cpu, seconds) = (self.cpu_seconds() - cpu, start.elapsed().as_secs_f64());
        println!("{what}: {cpu:.2} CPU-seconds in {seconds:.1} s; peak {} MiB", self.peak_mib());
    }
}

struct Trainer {
    server: Server,
    token: String,
    committed: Checkpoint,
    history: String,
}

impl Trainer {
    async fn read_batch(&mut self, step: u64) -> u64 {
        let lease = LeaseRequest { token: self.token.clone(), step, history: self.history.clone() };
        self.history = loop {
            if let Some(progress::State::Ready(digest)) =
                rpc!(self.server, lease, lease.clone()).await.unwrap().state
            {
                break digest;
            }
        };
        let mut results = self.server.read_round(Round::training(step)).await.unwrap();
        results.retain(|result| result.outcome() == ticket_result::Outcome::Filled);
        results.len() as u64
    }

    async fn publish(&mut self, step: u64, size: usize) {
        let weights = self
            .server
            .put_weights(&self.token, step, vec![step as u8; size].into(), Vec::new())
            .await
            .unwrap();
        let history = self.history.clone();
        self.commit(
            Checkpoint {
                name: step.to_string(),
                weights: Some(weights),
                history,
                ..Default::default()
            },
            step,
        )
        .await
    }

    async fn commit(&mut self, checkpoint: Checkpoint, stage_end: u64) {
        let previous = std::mem::replace(&mut self.committed, checkpoint.clone()).name;
        let request = CommitRequest {
            token: self.token.clone(),
            previous,
            checkpoint: Some(checkpoint),
            stage_end,
            stage: None,
        };
        rpc!(self.server, commit, request).await.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_adapter_reaches_hundreds_of_workers_and_the_servers_memory_stays_bounded() {
    run_cluster(&Workspace::new(), None).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn with_an_object_store_the_server_sends_no_weights() {
    let workspace = Workspace::new();
    run_cluster(&workspace, Some(&Minio::start(&workspace))).await;
}

async fn run_cluster(workspace: &Workspace, minio: Option<&Minio>) {
    let (roles, steps) = (setting("TEST_SCALE_ROLES", 256), setting("TEST_SCALE_STEPS", 2));
    let hosts = setting("TEST_SCALE_HOSTS", roles);
    let adapter_mib = setting("TEST_SCALE_ADAPTER_MIB", 6);
    let redis = Redis::start(workspace, &[]);
    let line = format!("rollout-server {ANY_PORTS} --redis {}", redis.url());
    let mut process = match minio {
        Some(minio) => {
            workspace.start_with(&words(&format!("{line} --weights s3://runs")), &minio.variables())
        }
        None => workspace.start(&words(&line)),
    };
    let (address, port, meter) =
        (process.grpc_address(), Http::of(&mut process), Meter(process.id()));
    let server = Server::new(&address).unwrap();
    let plan = Plan {
        vocab_size: 150_000,
        context_length: 2048,
        batch_size: roles as u32 * GROUP_SIZE,
        ..Default::default()
    };
    let token = rpc!(server, attach, plan).await.unwrap().token;
    let mut trainer = Trainer {
        server: server.clone(),
        token,
        committed: Default::default(),
        history: String::new(),
    };

    let (size, loads, mut simulated) =
        ((adapter_mib as usize) << 20, watch::Sender::new(0), JoinSet::new());
    for number in 0..roles {
        // One connection for the two keeps the test within the usual limit of 1,024 open files.
        let own = Server::new(&address).unwrap();
        simulated.spawn(worker(own.clone(), number, size, loads.clone()));
        if number < hosts {
            simulated.spawn(host(own, number));
        }
    }
    let training = async {
        loop {
            let all = rpc!(server, list_environments, ListEnvironmentsRequest {})
                .await
                .unwrap()
                .environments;
            if all.iter().filter(|environment| environment.profile.is_some()).count() as u64
                == hosts
            {
                break;
            }
            sleep(HEARTBEAT).await;
        }
        // By then every host has heard of all the others' environments.
        sleep(2 * HEARTBEAT).await;
        // It takes in a round of the signs of life that are written to the store.
        let idle = sleep(5 * HEARTBEAT);
        meter.report(&format!("{roles} workers and {hosts} hosts, idle"), idle).await;
        for step in 0..=steps {
            if step > 0 {
                trainer.commit(trainer.committed.clone(), step).await;
                let batch = async { assert_eq!(trainer.read_batch(step).await, roles) };
                meter.report(&format!("a batch of {roles} groups"), batch).await;
            }
            let spreading = async {
                trainer.publish(step, size).await;
                loads.subscribe().wait_for(|&loads| loads == roles * (step + 1)).await.unwrap();
            };
            meter.report(&format!("{adapter_mib} MiB to {roles} workers"), spreading).await;
        }
    };
    tokio::select! {
        () = training => {}
        ended = simulated.join_next() => panic!("a simulated role ended: {ended:?}"),
    }
    let copies_sent = if minio.is_some() { 0 } else { roles * (steps + 1) };
    for (name, expected) in [
        ("rollcage_workers", roles),
        ("rollcage_hosts", hosts),
        ("rollcage_groups_trained_total", roles * steps),
        ("rollcage_weights_sent_bytes_total", copies_sent * size as u64),
    ] {
        assert_eq!(metric(&port, name), expected as f64, "{name}");
    }
    // A few copies of the adapter, and buffers for each connection: never a copy for each worker.
    let bound = 64 + 6 * adapter_mib + 3 * roles / 2;
    assert!(meter.peak_mib() < bound, "{} MiB", meter.peak_mib());
}
