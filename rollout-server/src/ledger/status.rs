//! How the run stands, and what it is waiting for, in words.

use rollcage_proto::Work;
use rollcage_proto::v1::{Counts, Flow, Stage, StatusResponse, Version};

use super::Ledger;
use super::records::{Lane, RoundRecord, RunRecord, key};
use super::rounds::{Obstacle, awaited_environments};
use crate::Error;

/// The figures that are kept as metrics.
pub(crate) struct Census {
    pub(crate) counts: Counts,
    pub(crate) open_tickets: u64,
    pub(crate) held_tickets: u64,
    pub(crate) reserved_bytes: u64,
    pub(crate) budget_bytes: u64,
    pub(crate) head_step: u64,
    pub(crate) committed_step: u64,
    pub(crate) is_complete: bool,
    pub(crate) workers: u64,
    pub(crate) hosts: u64,
    pub(crate) flows: Vec<Flow>,
}

/// All that idle workers and hosts wait on.
#[derive(Default)]
pub(crate) struct Bulletin {
    pub(crate) head: Option<Version>,
    pub(crate) revision: u64,
    pub(crate) has_open_tickets: bool,
}

impl Ledger<'_> {
    pub(crate) fn census(&self) -> Result<Census, Error> {
        let count = |prefix| self.records.keys(prefix, usize::MAX).map(|keys| keys.len() as u64);
        let run = self.run()?.unwrap_or_default();
        Ok(Census {
            counts: self.get_or_default(key::COUNTS)?,
            open_tickets: count(key::OPEN)?,
            held_tickets: count(key::HOLDS)?,
            reserved_bytes: run.reserved_bytes,
            budget_bytes: self.settings.budget_bytes(),
            head_step: run.head.as_ref().map_or(0, |head| head.step),
            committed_step: run.committed.as_ref().map_or(0, |checkpoint| checkpoint.step()),
            is_complete: self.is_complete(&run)?,
            workers: self.workers()?.len() as u64,
            hosts: count(key::HOSTS)?,
            flows: self.cluster()?.flows(),
        })
    }

    pub(crate) fn bulletin(&self) -> Result<Bulletin, Error> {
        Ok(Bulletin {
            head: self.head()?,
            revision: self.get_or_default(key::REVISION)?,
            has_open_tickets: !self.records.keys(key::OPEN, 1)?.is_empty(),
        })
    }

    pub(super) fn is_complete(&self, run: &RunRecord) -> Result<bool, Error> {
        let Stage { goes_on, .. } = self.get_or_default(key::STAGE)?;
        Ok(!goes_on && run.committed.as_ref().is_some_and(|last| last.step() >= run.stage_end))
    }

    pub(crate) fn status(&self) -> Result<StatusResponse, Error> {
        let run = self.run()?;
        let clients = self.live_clients()?.into_iter();
        let cluster = self.cluster()?;
        Ok(StatusResponse {
            flows: cluster.flows(),
            findings: cluster.findings(),
            counts: Some(self.get_or_default(key::COUNTS)?),
            environments: self.standings(None)?.into_iter().map(|standing| standing.name).collect(),
            hosts: self.hosts()?,
            workers: self.workers()?,
            frozen_workers: self.frozen_workers()?,
            atropos_environments: clients
                .map(|client| format!("{}#{}", client.name, client.id))
                .collect(),
            waiting_for: run.as_ref().map_or(Ok("a trainer".into()), |run| self.bottleneck(run))?,
            head: run.as_ref().and_then(|run| run.head.clone()),
            committed: run.and_then(|run| run.committed),
        })
    }

    /// `awaited`, and the cause if it is a fault.
    pub(crate) fn with_cause(&self, awaited: String) -> Result<String, Error> {
        let cause = self.cluster()?.hold_ups().into_iter().next();
        Ok(cause.map_or(awaited.clone(), |cause| format!("{awaited}, since {cause}")))
    }

    /// What keeps a round from being ready.
    pub(super) fn awaited_by(
        &self,
        run: &RunRecord,
        record: &RoundRecord,
    ) -> Result<String, Error> {
        let mut lanes = self.all::<Lane>(&key::lanes(&record.round))?;
        lanes.retain(|lane| lane.missing > 0);
        let mut stuck = self.standings(Some(run))?;
        stuck.retain(|s| !s.gives_groups() && lanes.iter().any(|lane| lane.name == s.name));
        let has_tickets = lanes.iter().any(|lane| !lane.outside);
        Ok(if self.has(key::FULL)? {
            format!("room in the store: {}", Error::StoreFull)
        } else if !self.records.keys(key::QUESTIONS, 1)?.is_empty() {
            "a person's feedback".into()
        } else if has_tickets && self.hosts()?.is_empty() {
            "an environment host".into()
        } else if has_tickets && self.workers()?.is_empty() {
            "an inference worker".into()
        } else if (record.pinned.is_none() && !stuck.is_empty())
            || stuck.iter().any(|standing| !standing.odd_hosts.is_empty())
        {
            awaited_environments(&stuck)
        } else {
            let kind = match record.round.work() {
                Work::Training => "step",
                Work::Evaluation => "the evaluation at step",
                Work::Errand => "an errand at step",
            };
            let things = if has_tickets { "rollouts" } else { "outside groups" };
            format!("{} {things} of {kind} {}", record.unsettled, record.round.step)
        })
    }

    /// What the run as a whole is waiting for.
    pub(super) fn bottleneck(&self, run: &RunRecord) -> Result<String, Error> {
        if run.puller.is_some() {
            return Ok(self.choose_batch(run)?.err().unwrap_or_else(|| "the trainer".into()));
        }
        let rounds = self.all::<RoundRecord>(key::ROUNDS)?;
        if let Some(unfinished) = rounds.iter().find(|record| record.unsettled > 0) {
            return self.awaited_by(run, unfinished);
        }
        Ok(match self.plan_next_step(run)? {
            Err(Obstacle::StageEnd) if self.is_complete(run)? => {
                "nothing: the run is complete".into()
            }
            Err(Obstacle::Environments(awaited)) => awaited,
            Err(Obstacle::Budget) => "a checkpoint, to make room in the queue".into(),
            Err(Obstacle::Unworkable(why)) => format!("a fix: {why}"),
            _ => "the trainer".into(),
        })
    }
}
