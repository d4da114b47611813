//! What the trainer does: lease, publish and commit.

use prost::Message;
use rollcage_proto::v1::progress::State;
use rollcage_proto::v1::{
    CommitRequest, Done, LeaseRequest, PublishRequest, Round, TicketResult, Version,
};

use super::records::{Body, Cursor, RoundRecord, RunRecord, TicketRecord, key};
use super::rounds::Obstacle;
use super::{Ledger, check_name};
use crate::Error;
use crate::planner;

pub(super) fn required<'a, T>(field: &'a Option<T>, name: &str) -> Result<&'a T, Error> {
    field.as_ref().ok_or_else(|| Error::Invalid(format!("`{name}` is missing")))
}

impl RunRecord {
    fn make_head(&mut self, weights: &Version) {
        let number = match &self.head {
            Some(head) if weights.step < head.step => return,
            Some(head) if *head == Version { number: head.number, ..weights.clone() } => return,
            Some(head) => head.number + 1,
            None => 0,
        };
        self.head = Some(Version { number, ..weights.clone() });
    }

    /// Workers hold one version of a whole model, and the server keeps few. So they go back to the
    /// committed one with a trainer that starts, and follow it from there.
    pub(super) fn take_back_whole_head(&mut self) {
        let committed = self.committed.as_ref().and_then(|checkpoint| checkpoint.weights.as_ref());
        if let (Some(head), Some(weights)) = (&mut self.head, committed)
            && head.is_whole()
            && head.step > weights.step
        {
            *head = Version { number: head.number + 1, ..weights.clone() };
        }
    }
}

impl Ledger<'_> {
    /// A write has found the store full.
    pub(crate) fn note_full(&mut self) -> Result<(), Error> {
        self.put(key::FULL, &())
    }

    pub(crate) fn head(&self) -> Result<Option<Version>, Error> {
        Ok(self.run()?.and_then(|run| run.head))
    }

    /// The digest of all batches up to `step`, if the store still knows it.
    fn history_at(&self, run: &RunRecord, step: u64) -> Result<Option<String>, Error> {
        match &run.committed {
            Some(committed) if committed.step() == step => Ok(Some(committed.history.clone())),
            _ => Ok(self
                .get::<RoundRecord>(&key::round(&Round::training(step)))?
                .and_then(|round| round.digest)),
        }
    }

    /// What is awaited is put into words only if `explain`, since that reads every environment.
    pub(crate) fn lease(&mut self, request: &LeaseRequest, explain: bool) -> Result<State, Error> {
        let mut run = self.run_of(&request.token)?;
        let previous = request.step.checked_sub(1).ok_or(Error::Diverged)?;
        if self.history_at(&run, previous)?.as_ref() != Some(&request.history) {
            return Err(Error::Diverged);
        }
        if !self.records.keys(key::WISHES, 1)?.is_empty() {
            return Ok(State::EvaluateFirst(Done {}));
        }
        let round = Round::training(request.step);
        let Some(mut record) = self.get::<RoundRecord>(&key::round(&round))? else {
            let obstacle = self.open_next_step(&mut run)?;
            self.put(key::RUN, &run)?;
            return match obstacle {
                Some(Obstacle::Budget) => Ok(State::CheckpointFirst(Done {})),
                Some(Obstacle::Exhausted) => Ok(State::Exhausted(Done {})),
                Some(Obstacle::Unworkable(why)) => Err(Error::Unworkable(why)),
                // The trainer has published the step before, so the store has lost that.
                Some(Obstacle::Staleness | Obstacle::StageEnd) => Err(Error::Diverged),
                Some(Obstacle::Environments(_)) | None => self.bottleneck(&run).map(State::Waiting),
            };
        };
        if let Some(digest) = record.digest {
            return Ok(State::Ready(digest));
        }
        if record.unsettled > 0 {
            let can_free =
                run.committed.as_ref().is_some_and(|committed| committed.step() < previous);
            if can_free && self.has(key::FULL)? {
                return Ok(State::CheckpointFirst(Done {}));
            }
            return self.waiting(&run, &record, explain);
        }
        let mut hasher = blake3::Hasher::new();
        hasher.update(request.history.as_bytes());
        for body in self.bodies(&round)? {
            hasher.update(body.digest.as_bytes());
        }
        let digest = hasher.finalize().to_hex().to_string();
        record.digest = Some(digest.clone());
        self.begin_rests(&round)?;
        self.count(|counts| {
            counts.queued -= record.groups;
            counts.leased += record.groups;
        })?;
        self.put(&key::round(&round), &record)?;
        Ok(State::Ready(digest))
    }

    pub(super) fn waiting(
        &self,
        run: &RunRecord,
        record: &RoundRecord,
        explain: bool,
    ) -> Result<State, Error> {
        Ok(State::Waiting(if explain { self.awaited_by(run, record)? } else { String::new() }))
    }

    /// By environment and number.
    fn bodies(&self, round: &Round) -> Result<Vec<Body>, Error> {
        let tickets = self.all::<TicketRecord>(&key::tickets(round))?;
        Ok(tickets.into_iter().filter_map(|ticket| ticket.settled).collect())
    }

    /// Returns the step below which stored weights are no longer needed, if they are whole.
    pub(crate) fn publish(&mut self, request: &PublishRequest) -> Result<Option<u64>, Error> {
        let (mut run, weights) =
            (self.run_of(&request.token)?, required(&request.weights, "weights")?);
        if run.committed.as_ref().is_some_and(|committed| weights.step <= committed.step()) {
            return Ok(None);
        }
        self.history_at(&run, weights.step)?.ok_or(Error::Diverged)?;
        // Workers may still be reading the last head.
        let needed_from =
            run.head.as_ref().and_then(|head| head.whole_step.min(weights.whole_step));
        run.make_head(weights);
        self.save(run)?;
        Ok(needed_from)
    }

    /// Keys for [`Self::encoded_result`], by environment and number.
    pub(crate) fn result_keys(&self, round: &Round) -> Result<Vec<String>, Error> {
        match self.get::<RoundRecord>(&key::round(round))? {
            Some(record) if record.unsettled == 0 => {
                Ok(self.bodies(round)?.into_iter().map(|body| body.key).collect())
            }
            _ => Err(Error::Diverged),
        }
    }

    pub(crate) fn encoded_result(&mut self, key: &str) -> Result<Vec<u8>, Error> {
        self.records.body(key)?.ok_or(Error::Diverged)
    }

    pub(super) fn read_result(&mut self, key: &str) -> Result<TicketResult, Error> {
        TicketResult::decode(&self.encoded_result(key)?[..]).map_err(Error::storage)
    }

    /// Returns the step below which stored weights are no longer needed.
    pub(crate) fn commit(&mut self, request: &CommitRequest) -> Result<u64, Error> {
        let mut run = self.run_of(&request.token)?;
        let checkpoint = required(&request.checkpoint, "checkpoint")?;
        let weights = required(&checkpoint.weights, "checkpoint.weights")?;
        let mut needed_from = 0;
        match &run.committed {
            Some(committed) if committed == checkpoint => {}
            Some(committed) => {
                let history = self.history_at(&run, weights.step)?;
                if committed.name != request.previous
                    || history.as_ref() != Some(&checkpoint.history)
                {
                    return Err(Error::Diverged);
                }
                needed_from = committed.step().saturating_sub(run.max_staleness);
                while let Some(oldest) = self.first::<RoundRecord>(key::ROUNDS, 1)?.pop()
                    && oldest.round.step <= weights.step
                {
                    self.free(&mut run, &oldest)?;
                }
                self.records.delete(key::FULL)?;
            }
            None if request.previous.is_empty() => {
                run.last_opened_step = weights.step;
                for (name, &next_number) in &checkpoint.positions {
                    check_name(name, "an environment")?;
                    self.put(&key::of(key::CURSORS, name), &Cursor { next_number, credit: 0.0 })?;
                }
            }
            None => return Err(Error::Diverged),
        }
        run.committed = Some(checkpoint.clone());
        run.stage_end = request.stage_end;
        if let Some(stage) = &request.stage {
            run.batch_size =
                Some(stage.batch_size).filter(|&size| size > 0).unwrap_or(self.plan()?.batch_size);
            planner::check_batch(run.batch_size, &[], self.settings)?;
            run.last_step = stage.last_step;
            self.put(key::STAGE, stage)?;
            // The run is over, so no ticket can name earlier weights.
            if !stage.goes_on && request.stage_end <= weights.step {
                needed_from = weights.step;
            }
        }
        if run
            .head
            .as_ref()
            .is_some_and(|head| head.step == weights.step && head.digest != weights.digest)
        {
            self.drop_waiting("superseded")?;
        }
        run.make_head(weights);
        self.save(run)?;
        Ok(needed_from.min(weights.whole_step.unwrap_or(u64::MAX)))
    }
}
