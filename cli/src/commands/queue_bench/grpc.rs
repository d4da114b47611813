//! A host and a trainer that do no work, over gRPC.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use rollcage_proto::client::Server;
use rollcage_proto::rpc;
use rollcage_proto::v1::*;

use super::subject::Subject;
use super::{Load, VOCABULARY};

/// As a real host's.
const HEARTBEAT: Duration = Duration::from_secs(1);
const TICKETS_AT_ONCE: u32 = 32;

struct Cluster {
    server: Server,
    load: Load,
    heartbeat: HeartbeatRequest,
    last_heartbeat: Instant,
    scored: Scored,
    token: String,
    committed: Checkpoint,
    last_step: u64,
}

/// The server's CPU seconds for the measured batches.
pub(super) async fn measure(subject: &Subject, load: Load) -> Result<f64> {
    let mut cluster =
        Cluster::start(Server::new(&format!("http://{}", subject.grpc))?, load).await?;
    cluster.push(load.backlog).await?;
    cluster.step().await?;
    let start = subject.cpu_seconds()?;
    for _ in 0..load.batches {
        cluster.step().await?;
    }
    let seconds = subject.cpu_seconds()? - start;
    let counts = rpc!(cluster.server, status, StatusRequest {}).await?.counts.unwrap_or_default();
    ensure!(counts.queued == u64::from(load.backlog), "the queue did not stay at its length");
    Ok(seconds)
}

impl Cluster {
    async fn start(server: Server, load: Load) -> Result<Self> {
        let max_staleness = u64::from(load.backlog / load.groups_per_batch);
        let (batch_size, context_length) = (load.batch_size(), load.tokens as u32);
        let plan = Plan {
            vocab_size: VOCABULARY,
            context_length,
            batch_size,
            max_staleness,
            ..Default::default()
        };
        let token = rpc!(server, attach, plan).await?.token;
        for number in 0..load.environments {
            rpc!(
                server,
                register,
                Environment { name: format!("e{number}"), ..Default::default() }
            )
            .await?;
        }
        let max_group_bytes = u64::from(load.group_size) * (8 * load.tokens as u64 + 32);
        let profile = Profile {
            group_size: load.group_size,
            weight: 1.0,
            max_group_bytes,
            ..Default::default()
        };
        let loaded = |Registration { environment, revision, .. }| Loaded {
            data_digest: String::new(),
            name: environment.unwrap_or_default().name,
            revision,
            outcome: Some(loaded::Outcome::Profile(profile)),
        };
        let registrations =
            rpc!(server, heartbeat, HeartbeatRequest::default()).await?.registrations;
        let heartbeat = HeartbeatRequest {
            loaded: registrations.into_iter().map(loaded).collect(),
            ..Default::default()
        };
        rpc!(server, heartbeat, heartbeat.clone()).await?;
        let mut cluster = Self {
            scored: Scored { group: Some(load.group()), report: Some(Report::default()) },
            last_step: max_staleness + u64::from(load.batches) + 1,
            last_heartbeat: Instant::now(),
            committed: Checkpoint::default(),
            server,
            load,
            heartbeat,
            token,
        };
        cluster.commit(0, String::new()).await.map(|()| cluster)
    }

    async fn push(&mut self, mut groups: u32) -> Result<()> {
        let environments =
            Vec::from_iter(self.heartbeat.loaded.iter().map(|loaded| loaded.name.clone()));
        while groups > 0 {
            if self.last_heartbeat.elapsed() > HEARTBEAT {
                self.last_heartbeat = Instant::now();
                rpc!(self.server, heartbeat, self.heartbeat.clone()).await?;
            }
            let request = TakeRequest {
                environments: environments.clone(),
                limit: groups.min(TICKETS_AT_ONCE),
                revision: None,
            };
            let tickets = rpc!(self.server, take, request).await?.tickets;
            ensure!(!tickets.is_empty(), "the server has run out of tickets");
            groups -= tickets.len() as u32;
            let push = |ticket| {
                let outcome = Some(push_request::Outcome::Scored(self.scored.clone()));
                rpc!(self.server, push, PushRequest { ticket: Some(ticket), outcome })
            };
            try_join_all(tickets.into_iter().map(push)).await?;
        }
        Ok(())
    }

    async fn step(&mut self) -> Result<()> {
        self.push(self.load.groups_per_batch).await?;
        let (step, history) = (self.committed.step() + 1, self.committed.history.clone());
        let lease =
            rpc!(self.server, lease, LeaseRequest { token: self.token.clone(), step, history })
                .await?;
        let Some(progress::State::Ready(history)) = lease.state else {
            anyhow::bail!("step {step} is not ready")
        };
        let groups = self.server.read_round(Round::training(step)).await?.len() as u32;
        ensure!(groups == self.load.groups_per_batch, "a batch had {groups} groups");
        self.commit(step, history).await
    }

    /// The weights are a few bytes, since Atropos's server carries none.
    async fn commit(&mut self, step: u64, history: String) -> Result<()> {
        let weights = Some(
            self.server.put_weights(&self.token, step, step.to_string().into(), Vec::new()).await?,
        );
        let checkpoint =
            Checkpoint { name: step.to_string(), weights, history, ..Default::default() };
        let previous = std::mem::replace(&mut self.committed, checkpoint.clone()).name;
        let request = CommitRequest {
            stage: None,
            token: self.token.clone(),
            previous,
            checkpoint: Some(checkpoint),
            stage_end: self.last_step,
        };
        rpc!(self.server, commit, request).await?;
        Ok(())
    }
}
