//! Groups that wait for a batch, in a bounded queue for each source, oldest first.

use prost::Message;
use rollcage_proto::v1::ticket_result::Outcome;
use rollcage_proto::v1::{Report, Scored, SubmitRequest, TicketId, TicketResult};
use rollcage_proto::{GroupLimits, ValidGroup, weights};

use super::records::{
    Backlog, Body, RoundRecord, RunRecord, SourceRecord, TicketRecord, Waiting, key,
};
use super::{Ledger, check_name};
use crate::Error;
use crate::atropos_format::Group;
use crate::store::Millis;

/// What a waiting group's records cost, besides its body.
const RECORD_BYTES: u64 = 512;
const MAX_SOURCES: u64 = 20_000;
const KEY_LIFETIME: Millis = 3_600_000;
const KEYS_EXPIRED_AT_ONCE: usize = 10_000;

/// A checked group, in the form that the run's trainer reads.
pub(crate) enum Payload {
    Own(Box<Scored>),
    Atropos(Vec<u8>),
}

pub(crate) struct Arrival {
    pub(crate) source: String,
    pub(crate) sequences: u32,
    pub(crate) payload: Payload,
    /// `None` when the sender does not know.
    pub(crate) weights_step: Option<u64>,
}

impl Payload {
    /// `samples_json` are rows for the run's sample log.
    pub(crate) fn own(group: ValidGroup, samples_json: Vec<String>) -> Self {
        let trajectories = group.trajectories.iter();
        let report = Report {
            completions: trajectories.len() as u32,
            truncated: trajectories.clone().filter(|trajectory| trajectory.is_truncated()).count()
                as u32,
            prompt_tokens: group.prompt.len() as u64,
            completion_tokens: trajectories.map(|trajectory| trajectory.tokens.len() as u64).sum(),
            max_new_tokens: group.max_new_tokens,
            samples_json,
            ..Report::of_scores(&group.trajectories)
        };
        Self::Own(Box::new(Scored { group: Some(group.into_inner()), report: Some(report) }))
    }
}

impl SourceRecord {
    /// Half the budget goes to whoever comes first, and half is kept for each source in equal parts.
    pub(super) fn is_full(self, backlog: &Backlog, budget: u64) -> bool {
        let is_over_its_part = self.bytes >= budget / 2 / backlog.sources.max(1);
        backlog.bytes >= budget || (backlog.bytes >= budget / 2 && is_over_its_part)
    }
}

impl Ledger<'_> {
    pub(crate) fn submit(&mut self, request: &SubmitRequest) -> Result<bool, Error> {
        check_name(&request.source, "a source")?;
        let run = self.run()?;
        let unknown = GroupLimits { vocab_size: u32::MAX, context_length: u32::MAX };
        let limits = run.as_ref().map_or(unknown, RunRecord::limits);
        let group = ValidGroup::new(request.group.clone().unwrap_or_default(), limits)
            .map_err(|error| Error::Invalid(error.to_string()))?;
        let sequences = group.trajectories.len() as u32;
        let run = run.ok_or_else(|| Error::NotYet("no trainer has attached yet".into()))?;
        run.check_branches(&group)?;
        let weights_step = group.weights_steps(request.weights_step).min();
        let payload = match run.puller {
            None => Payload::own(group, Vec::new()),
            Some(_) => Payload::Atropos(Group::from_own(&group).to_json()),
        };
        let source = request.source.clone();
        self.accept_once(&[Arrival { source, sequences, payload, weights_step }], &request.key)
    }

    /// False, with nothing queued, if the sender's `key` has been used lately. It may be empty.
    pub(crate) fn accept_once(&mut self, arrivals: &[Arrival], key: &str) -> Result<bool, Error> {
        if !key.is_empty() {
            let used = key::hashed(key::USED_KEYS, key);
            if self.has(&used)? {
                return Ok(false);
            }
            let expiry = key::numbered(key::KEY_EXPIRIES, self.records.now() + KEY_LIFETIME);
            self.put(&key::hashed(&expiry, key), &used)?;
            self.put(&used, &())?;
        }
        self.accept(arrivals).map(|()| true)
    }

    /// Queues all of `arrivals` or none.
    pub(crate) fn accept(&mut self, arrivals: &[Arrival]) -> Result<(), Error> {
        let mut run = self.run()?;
        for arrival in arrivals {
            self.check_room(run.as_ref(), arrival)?;
            let own_run = run.as_mut().filter(|run| run.puller.is_none());
            let weights_step = match (&own_run, &arrival.payload) {
                (Some(run), Payload::Own(_)) => self.age(run, arrival)?,
                (None, Payload::Atropos(_)) => 0,
                _ => {
                    return Err(Error::NotYet("the run has just changed hands; push again".into()));
                }
            };
            let inbox: SourceRecord =
                self.get_or_default(&key::of(key::SOURCES, &arrival.source))?;
            let is_news = inbox.group_size == 0 || !self.is_heard(&arrival.source)?;
            self.mark_running(&arrival.source)?;
            self.enqueue(arrival, weights_step)?;
            if let Some(own_run) = own_run {
                self.fill_lanes(own_run, &arrival.source)?;
                self.put(key::RUN, own_run)?;
                if is_news {
                    self.replan()?;
                    run = self.run()?;
                }
            }
        }
        Ok(())
    }

    fn check_room(&self, run: Option<&RunRecord>, arrival: &Arrival) -> Result<(), Error> {
        let Arrival { ref source, sequences, .. } = *arrival;
        let batch_size = run.map(|run| run.batch_size);
        if let Some(batch_size) = batch_size.filter(|&batch_size| sequences > batch_size) {
            return Err(Error::Invalid(format!(
                "`tokens` holds {sequences} sequences, but a batch has {batch_size}; lower the group size"
            )));
        }
        let inbox: SourceRecord = self.get_or_default(&key::of(key::SOURCES, source))?;
        let backlog: Backlog = self.get_or_default(key::BACKLOG)?;
        // A full queue still takes what the next batch is waiting for.
        let is_awaited = match run {
            Some(RunRecord { puller: Some(_), batch_size, .. }) => {
                inbox.sequences == 0 || backlog.sequences() < u64::from(*batch_size)
            }
            _ => run.is_some() && inbox.sequences == 0,
        };
        match inbox.is_full(&backlog, self.settings.budget_bytes()) && !is_awaited {
            true => Err(Error::NotYet(
                "the queue is full; wait for the trainer, or raise --budget-mib".into(),
            )),
            false => Ok(()),
        }
    }

    /// The step of the weights that sampled a group. One that does not say was begun some time
    /// before it arrived, so it is taken to be a step older than the head.
    fn age(&self, run: &RunRecord, arrival: &Arrival) -> Result<u64, Error> {
        if !self.has(&key::of(key::SOURCES, &arrival.source))? {
            return Err(Error::Invalid(format!(
                "`source`: the recipe has no [envs.{}] section of type \"atropos\"; add one",
                arrival.source
            )));
        }
        let head =
            run.head.as_ref().ok_or_else(|| Error::NotYet("the trainer is starting".into()))?.step;
        match arrival.weights_step {
            Some(step) if step > head => {
                Err(Error::Invalid(format!("`weights_step` is {step}, but the head's is {head}")))
            }
            Some(step) => Ok(step),
            None => Ok(head.saturating_sub(run.max_staleness.min(1))),
        }
    }

    /// Makes sure that `source` has an inbox, and raises its group size to `group_size`.
    pub(super) fn open_inbox(&mut self, source: &str, group_size: u32) -> Result<(), Error> {
        let key = key::of(key::SOURCES, source);
        if !self.has(&key)? {
            let mut backlog: Backlog = self.get_or_default(key::BACKLOG)?;
            backlog.sources += 1;
            if backlog.sources > MAX_SOURCES {
                return Err(Error::Invalid(format!(
                    "the run has {MAX_SOURCES} sources; use one of them"
                )));
            }
            self.put(key::BACKLOG, &backlog)?;
        }
        self.update(&key, |inbox: &mut SourceRecord| {
            inbox.group_size = inbox.group_size.max(group_size)
        })
    }

    pub(super) fn enqueue(&mut self, arrival: &Arrival, weights_step: u64) -> Result<(), Error> {
        let Arrival { ref source, sequences, ref payload, .. } = *arrival;
        self.open_inbox(source, sequences)?;
        let mut backlog: Backlog = self.get_or_default(key::BACKLOG)?;
        let number = backlog.next_number;
        let key = key::group_body(number);
        let encoded;
        let (body, digest) = match payload {
            Payload::Atropos(json) => (json, String::new()),
            Payload::Own(scored) => {
                let (environment, outcome) = (source.clone(), Outcome::Filled.into());
                let scored = Some(Scored::clone(scored));
                let result = TicketResult {
                    environment,
                    number,
                    outcome,
                    weights_step,
                    scored,
                    ..Default::default()
                };
                encoded = result.encode_to_vec();
                (&encoded, weights::digest(&encoded))
            }
        };
        self.records.put_body(&key, body)?;
        if let Some(previous) =
            backlog.latest.replace(key.clone()).filter(|_| backlog.latest_is_spent)
        {
            self.records.delete_body(&previous)?;
        }
        let bytes = body.len() as u64 + RECORD_BYTES;
        (backlog.next_number, backlog.latest_is_spent) = (number + 1, false);
        backlog.bytes += bytes;
        *backlog.groups_by_size.entry(sequences).or_default() += 1;
        self.put(key::BACKLOG, &backlog)?;
        self.update(&key::of(key::SOURCES, source), |inbox: &mut SourceRecord| {
            inbox.sequences += u64::from(sequences);
            inbox.bytes += bytes;
        })?;
        let body = Body { key, digest };
        let waiting =
            Waiting { number, source: source.clone(), sequences, bytes, weights_step, body };
        self.put(&key::numbered(key::ARRIVALS, number), &waiting)?;
        self.put(&key::numbered(&key::inbox(source), number), &waiting)?;
        self.count_arrival()
    }

    /// Takes a group out of its inbox. Its body and its count are then the caller's.
    pub(super) fn dequeue(&mut self, waiting: &Waiting) -> Result<(), Error> {
        let Waiting { number, ref source, sequences, bytes, .. } = *waiting;
        self.records.delete(&key::numbered(key::ARRIVALS, number))?;
        self.records.delete(&key::numbered(&key::inbox(source), number))?;
        self.update(&key::of(key::SOURCES, source), |inbox: &mut SourceRecord| {
            inbox.sequences -= u64::from(sequences);
            inbox.bytes -= bytes;
        })?;
        self.update(key::BACKLOG, |backlog: &mut Backlog| {
            backlog.bytes -= bytes;
            backlog.groups_by_size.entry(sequences).and_modify(|groups| *groups -= 1);
            backlog.groups_by_size.retain(|_, groups| *groups > 0);
        })
    }

    /// Moves the source's oldest groups into the lowest steps that want them.
    pub(super) fn fill_lanes(&mut self, run: &mut RunRecord, source: &str) -> Result<(), Error> {
        while let Some(lane) = self.wanting_lanes(&key::wanted_from(source), 1)?.pop()
            && let Some(waiting) = self.first::<Waiting>(&key::inbox(source), 1)?.pop()
        {
            self.dequeue(&waiting)?;
            let Waiting { number, sequences, bytes, weights_step, body, .. } = waiting;
            if weights_step.saturating_add(run.max_staleness) < lane.round.step - 1 {
                self.release_body(&body.key)?;
                self.count_drop("stale")?;
                continue;
            }
            let round = Some(lane.round.clone());
            let id = TicketId { run: run.id.clone(), round, environment: source.into(), number };
            self.put(
                &key::ticket(&id),
                &TicketRecord { id, settled: Some(body), ..Default::default() },
            )?;
            self.reserve(run, &lane.round, bytes)?;
            self.update(&key::round(&lane.round), |record: &mut RoundRecord| record.groups += 1)?;
            self.change_lane(&lane.round, source, |lane| {
                lane.missing = lane.missing.saturating_sub(sequences);
                lane.filled += sequences;
            })?;
        }
        Ok(())
    }

    /// Empties every inbox, when the weights that sampled its groups have been taken back.
    pub(super) fn drop_waiting(&mut self, reason: &str) -> Result<(), Error> {
        for waiting in self.all::<Waiting>(key::ARRIVALS)? {
            self.dequeue(&waiting)?;
            self.release_body(&waiting.body.key)?;
            self.count_drop(reason)?;
        }
        Ok(())
    }

    pub(super) fn release_body(&mut self, key: &str) -> Result<(), Error> {
        match self.get::<Backlog>(key::BACKLOG)? {
            Some(backlog) if backlog.latest.as_deref() == Some(key) => {
                self.put(key::BACKLOG, &Backlog { latest_is_spent: true, ..backlog })
            }
            _ => self.records.delete_body(key),
        }
    }

    /// The group that arrived last, as Atropos's JSON.
    pub(crate) fn latest_example(&mut self) -> Result<Option<Vec<u8>>, Error> {
        let Some(key) = self.get_or_default::<Backlog>(key::BACKLOG)?.latest else {
            return Ok(None);
        };
        if self.run()?.is_none_or(|run| run.puller.is_some()) {
            return self.records.body(&key);
        }
        let group = self.read_result(&key)?.scored.and_then(|scored| scored.group);
        Ok(group.map(|group| Group::from_own(&group).to_json()))
    }

    pub(super) fn expire_keys(&mut self) -> Result<(), Error> {
        let now = key::numbered(key::KEY_EXPIRIES, self.records.now());
        if self.records.keys(key::KEY_EXPIRIES, 1)?.first().is_none_or(|first| *first >= now) {
            return Ok(());
        }
        let expiries = self.records.keys(key::KEY_EXPIRIES, KEYS_EXPIRED_AT_ONCE)?;
        for expiry in expiries.iter().take_while(|expiry| **expiry < now) {
            self.records.delete(&self.require::<String>(expiry)?)?;
            self.records.delete(expiry)?;
        }
        Ok(())
    }
}
