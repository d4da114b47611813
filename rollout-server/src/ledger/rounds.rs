//! Opening steps as credit allows, and closing rounds.

use rollcage_proto::v1::{Profile, Round};

use super::Ledger;
use super::records::{Lane, RoundRecord, RunRecord, TicketRecord, key};
use crate::{Error, planner};

/// A lane replaces flat and failed tickets until it has issued this many times its quota.
const MAX_QUOTA_MULTIPLE: u32 = 4;

/// Why the next step cannot open.
#[derive(Debug)]
pub(super) enum Obstacle {
    StageEnd,
    /// Its groups would be stale.
    Staleness,
    NotLoaded,
    /// Uncommitted batches fill the budget.
    Budget,
    Unworkable(String),
}

struct NextStep {
    profiles: Vec<Profile>,
    quotas: Vec<u32>,
    /// The largest that its batch can be.
    reserved_bytes: u64,
}

pub(super) fn training_round(step: u64) -> Round {
    Round { step, evaluated_digest: None }
}

impl Ledger<'_> {
    fn plan_next_step(&self, run: &RunRecord) -> Result<Result<NextStep, Obstacle>, Error> {
        let (plan, step) = (&run.plan, run.last_opened_step + 1);
        let Some(head) = run.head.as_ref().filter(|_| step <= run.stage_end) else {
            return Ok(Err(Obstacle::StageEnd));
        };
        if head.step.saturating_add(plan.max_staleness) < step - 1 {
            return Ok(Err(Obstacle::Staleness));
        }
        let checked = self.profiles(&plan.environments).and_then(|profiles| {
            let Some(profiles) = profiles else { return Ok(None) };
            let named: Vec<_> =
                plan.environments.iter().map(String::as_str).zip(profiles.clone()).collect();
            planner::check_batch(plan.batch_size, &named, self.settings).map(|()| Some(profiles))
        });
        let profiles = match checked {
            Ok(Some(profiles)) => profiles,
            Ok(None) => return Ok(Err(Obstacle::NotLoaded)),
            Err(Error::Unworkable(why)) => return Ok(Err(Obstacle::Unworkable(why))),
            Err(error) => return Err(error),
        };
        let planned = |name| run.cursors.get(name).map_or(0, |cursor| cursor.planned_sequences);
        let planned: Vec<u64> = plan.environments.iter().map(planned).collect();
        let quotas = planner::quotas(plan.batch_size, &profiles, &planned);
        let bytes = profiles
            .iter()
            .zip(&quotas)
            .map(|(p, &quota)| p.max_group_bytes * u64::from(quota))
            .sum();
        if run.reserved_bytes + bytes > self.settings.budget_bytes() {
            return Ok(Err(Obstacle::Budget));
        }
        Ok(Ok(NextStep { profiles, quotas, reserved_bytes: bytes }))
    }

    /// Opens the next step, or says why not.
    pub(super) fn open_next_step(
        &mut self,
        run: &mut RunRecord,
    ) -> Result<Option<Obstacle>, Error> {
        let NextStep { profiles, quotas, reserved_bytes } = match self.plan_next_step(run)? {
            Ok(planned) => planned,
            Err(obstacle) => return Ok(Some(obstacle)),
        };
        run.last_opened_step += 1;
        run.reserved_bytes += reserved_bytes;
        let round = training_round(run.last_opened_step);
        let mut record = RoundRecord { round, reserved_bytes, ..Default::default() };
        for ((name, profile), quota) in
            run.plan.environments.clone().into_iter().zip(profiles).zip(quotas)
        {
            for _ in 0..quota {
                self.issue_next(run, &mut record, &name)?;
            }
            let cursor = run.cursors.entry(name.clone()).or_default();
            cursor.planned_sequences += u64::from(quota * profile.group_size);
            record.lanes.insert(
                name,
                Lane { profile, replacements_left: quota * (MAX_QUOTA_MULTIPLE - 1) },
            );
        }
        self.put(&key::round(&record.round), &record)?;
        Ok(None)
    }

    /// Deletes a round with its tickets and results, and counts its groups as trained.
    pub(super) fn free(&mut self, run: &mut RunRecord, record: &RoundRecord) -> Result<(), Error> {
        for TicketRecord { id, .. } in self.all(&key::tickets(&record.round))? {
            for key in [key::ticket(&id), key::result(&id), key::open(&id), key::hold(&id)] {
                self.records.delete(&key)?;
            }
        }
        run.counts.leased -= record.groups;
        run.counts.trained += record.groups;
        run.reserved_bytes -= record.reserved_bytes;
        self.records.delete(&key::round(&record.round))
    }

    /// In words, what keeps a round's tickets from settling.
    pub(super) fn awaited_by(&self, record: &RoundRecord) -> Result<String, Error> {
        Ok(if self.hosts()?.is_empty() {
            "an environment host".into()
        } else if self.workers()?.is_empty() {
            "an inference worker".into()
        } else {
            let kind = if record.pinned.is_some() { "the evaluation at step" } else { "step" };
            format!("{} rollouts of {kind} {}", record.unsettled, record.round.step)
        })
    }

    /// In words, what the run as a whole is waiting for.
    pub(super) fn bottleneck(&self, run: &RunRecord) -> Result<String, Error> {
        let rounds = self.all::<RoundRecord>(key::ROUNDS)?;
        if let Some(unfinished) = rounds.iter().find(|record| record.unsettled > 0) {
            return self.awaited_by(unfinished);
        }
        let finished =
            run.committed.as_ref().is_some_and(|checkpoint| checkpoint.step() >= run.stage_end);
        Ok(match self.plan_next_step(run)? {
            Err(Obstacle::StageEnd) if finished => "nothing: the run is complete".into(),
            Err(Obstacle::NotLoaded) => {
                format!("a host to load {}", run.plan.environments.join(", "))
            }
            Err(Obstacle::Budget) => "a checkpoint, to make room in the queue".into(),
            Err(Obstacle::Unworkable(why)) => format!("a fix: {why}"),
            _ => "the trainer".into(),
        })
    }
}
