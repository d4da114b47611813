//! What the trainer does: attach, lease, publish, evaluate and commit.

use prost::Message;
use rollcage_proto::v1::progress::State;
use rollcage_proto::v1::{
    AttachResponse, CommitRequest, Done, EvaluateRequest, LeaseRequest, Plan, PublishRequest,
    Round, TicketResult, Version,
};

use super::Ledger;
use super::records::{Cursor, RoundRecord, RunRecord, TicketRecord, key};
use super::rounds::{Obstacle, training_round};
use crate::Error;

const MAX_EVALUATION_ITEMS: u64 = 1_000_000;

fn required<'a, T>(field: &'a Option<T>, name: &str) -> Result<&'a T, Error> {
    field.as_ref().ok_or_else(|| Error::Invalid(format!("`{name}` is missing")))
}

impl RunRecord {
    fn make_head(&mut self, weights: &Version) {
        let number = match &self.head {
            Some(head) if weights.step < head.step => return,
            Some(head) if (weights.step, &weights.digest) == (head.step, &head.digest) => return,
            Some(head) => head.number + 1,
            None => 0,
        };
        self.head = Some(Version { number, ..weights.clone() });
    }
}

impl Ledger<'_> {
    /// `token` must be new and unguessable. The first one also names the run.
    pub(crate) fn attach(&mut self, plan: &Plan, token: &str) -> Result<AttachResponse, Error> {
        if plan.environments.is_empty() {
            return Err(Error::Invalid("the plan names no environment".into()));
        }
        let run = match self.run()? {
            Some(run) if run.plan != *plan => {
                return Err(Error::Unworkable(
                    "this rollout server holds a run with another model, seed, batch or environments; \
                     start a server on an empty --data folder for this one"
                        .into(),
                ));
            }
            Some(run) => RunRecord { token: token.to_owned(), ..run },
            None => RunRecord {
                id: blake3::hash(token.as_bytes()).to_hex()[..16].to_owned(),
                plan: plan.clone(),
                token: token.to_owned(),
                head: None,
                committed: None,
                stage_end: 0,
                last_opened_step: 0,
                reserved_bytes: 0,
                cursors: Default::default(),
                counts: Default::default(),
            },
        };
        self.release_holds()?;
        let response = AttachResponse { token: token.to_owned(), committed: run.committed.clone() };
        self.save(run)?;
        Ok(response)
    }

    pub(crate) fn check_token(&self, token: &str) -> Result<(), Error> {
        self.run_of(token).map(drop)
    }

    pub(crate) fn head(&self) -> Result<Option<Version>, Error> {
        Ok(self.run()?.and_then(|run| run.head))
    }

    /// The digest of all batches up to `step`, if the store still knows it.
    fn history_at(&self, run: &RunRecord, step: u64) -> Result<Option<String>, Error> {
        match &run.committed {
            Some(committed) if committed.step() == step => Ok(Some(committed.history.clone())),
            _ => Ok(self
                .get::<RoundRecord>(&key::round(&training_round(step)))?
                .and_then(|round| round.digest)),
        }
    }

    pub(crate) fn lease(&mut self, request: &LeaseRequest) -> Result<State, Error> {
        let mut run = self.run_of(&request.token)?;
        let previous = request.step.checked_sub(1).ok_or(Error::Diverged)?;
        if self.history_at(&run, previous)?.as_ref() != Some(&request.history) {
            return Err(Error::Diverged);
        }
        let round = training_round(request.step);
        let Some(mut record) = self.get::<RoundRecord>(&key::round(&round))? else {
            let obstacle = self.open_next_step(&mut run)?;
            self.put(key::RUN, &run)?;
            return match obstacle {
                Some(Obstacle::Budget) => Ok(State::CheckpointFirst(Done {})),
                Some(Obstacle::Unworkable(why)) => Err(Error::Unworkable(why)),
                // The trainer has published the step before, so the store has lost that.
                Some(Obstacle::Staleness | Obstacle::StageEnd) => Err(Error::Diverged),
                Some(Obstacle::NotLoaded) | None => self.bottleneck(&run).map(State::Waiting),
            };
        };
        if let Some(digest) = record.digest {
            return Ok(State::Ready(digest));
        }
        if record.unsettled > 0 {
            return self.awaited_by(&record).map(State::Waiting);
        }
        let mut hasher = blake3::Hasher::new();
        hasher.update(request.history.as_bytes());
        for ticket in self.all::<TicketRecord>(&key::tickets(&round))? {
            hasher.update(ticket.settled.unwrap_or_default().as_bytes());
        }
        let digest = hasher.finalize().to_hex().to_string();
        record.digest = Some(digest.clone());
        run.counts.queued -= record.groups;
        run.counts.leased += record.groups;
        self.put(&key::round(&round), &record)?;
        self.put(key::RUN, &run)?;
        Ok(State::Ready(digest))
    }

    pub(crate) fn publish(&mut self, request: &PublishRequest) -> Result<(), Error> {
        let (mut run, weights) =
            (self.run_of(&request.token)?, required(&request.weights, "weights")?);
        if run.committed.as_ref().is_some_and(|committed| weights.step <= committed.step()) {
            return Ok(());
        }
        self.history_at(&run, weights.step)?.ok_or(Error::Diverged)?;
        run.make_head(weights);
        self.save(run)
    }

    pub(crate) fn evaluate(&mut self, request: &EvaluateRequest) -> Result<State, Error> {
        let (run, weights) = (self.run_of(&request.token)?, required(&request.weights, "weights")?);
        let round = Round { step: weights.step, evaluated_digest: Some(weights.digest.clone()) };
        let record = match self.get::<RoundRecord>(&key::round(&round))? {
            Some(record) => record,
            None => {
                let names = &request.environments;
                let Some(profiles) = self.profiles(names)? else {
                    return Ok(State::Waiting(format!("a host to load {}", names.join(", "))));
                };
                let mut record =
                    RoundRecord { round, pinned: Some(weights.clone()), ..Default::default() };
                for (name, profile) in names.iter().zip(profiles) {
                    if profile.evaluation_items > MAX_EVALUATION_ITEMS {
                        let problem = format!(
                            "`{name}` has over {MAX_EVALUATION_ITEMS} held-out items; use fewer"
                        );
                        return Err(Error::Unworkable(problem));
                    }
                    for item in 0..profile.evaluation_items {
                        self.issue(&run, &mut record, name, item)?;
                    }
                }
                self.put(&key::round(&record.round), &record)?;
                record
            }
        };
        match record.unsettled {
            0 => Ok(State::Ready(String::new())),
            _ => self.awaited_by(&record).map(State::Waiting),
        }
    }

    /// Keys for [`Self::read_result`], by environment and number.
    pub(crate) fn result_keys(&self, round: &Round) -> Result<Vec<String>, Error> {
        match self.get::<RoundRecord>(&key::round(round))? {
            Some(record) if record.unsettled == 0 => {
                self.records.keys(&key::results(round), usize::MAX)
            }
            _ => Err(Error::Diverged),
        }
    }

    pub(crate) fn read_result(&self, key: &str) -> Result<TicketResult, Error> {
        let body = self.records.get(key)?.ok_or(Error::Diverged)?;
        TicketResult::decode(&body[..]).map_err(Error::storage)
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
                needed_from = committed.step().saturating_sub(run.plan.max_staleness);
                for record in self.all::<RoundRecord>(key::ROUNDS)? {
                    if record.round.step <= weights.step {
                        self.free(&mut run, &record)?;
                    }
                }
            }
            None if request.previous.is_empty() => {
                run.last_opened_step = weights.step;
                let cursor = |&next_number| Cursor { next_number, planned_sequences: 0 };
                run.cursors = checkpoint
                    .positions
                    .iter()
                    .map(|(name, at)| (name.clone(), cursor(at)))
                    .collect();
            }
            None => return Err(Error::Diverged),
        }
        run.committed = Some(checkpoint.clone());
        run.stage_end = request.stage_end;
        run.make_head(weights);
        self.save(run)?;
        Ok(needed_from)
    }
}
