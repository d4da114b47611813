//! A ticket's life: open ⇄ taken → settled.

use std::collections::BTreeSet;

use prost::Message;
use rollcage_proto::v1::push_request::Outcome as Pushed;
use rollcage_proto::v1::ticket_result::Outcome;
use rollcage_proto::v1::{
    PushRequest, Report, Round, TakeRequest, Ticket, TicketId, TicketResult, Version,
};
use rollcage_proto::{Work, weights};

use super::Ledger;
use super::records::{Body, HoldRecord, Lane, RoundRecord, RunRecord, TicketRecord, key};
use super::resting::place_of;
use crate::Error;
use crate::store::prefix_end;

/// Errors and lapses after which a ticket fails.
const MAX_FAILURES: u32 = 3;
const MAX_TAKE: usize = 1024;
const MAX_REASON_CHARS: usize = 2000;

pub(super) fn round_of(id: &TicketId) -> Round {
    id.round.clone().unwrap_or_default()
}

impl Ledger<'_> {
    pub(super) fn issue(
        &mut self,
        run: &RunRecord,
        round: &Round,
        name: &str,
        number: u64,
        passed_over: u32,
    ) -> Result<(), Error> {
        let id = TicketId {
            run: run.id.clone(),
            round: Some(round.clone()),
            environment: name.into(),
            number,
        };
        self.put(&key::open(&id), &id)?;
        self.put(&key::ticket(&id), &TicketRecord { id, passed_over, ..Default::default() })
    }

    /// Issues a ticket for the environment's next item.
    pub(super) fn issue_next(
        &mut self,
        run: &RunRecord,
        round: &Round,
        name: &str,
    ) -> Result<(), Error> {
        let Lane { profile, .. } = self.require(&key::lane(round, name))?;
        let (number, passed_over) = self.next_item(name, profile)?;
        self.issue(run, round, name, number, passed_over)
    }

    /// The keys of the first open tickets that a host with `environments` may take. It leaps over
    /// those of other environments, of which there may be thousands.
    fn takeable(&self, environments: &[String], limit: usize) -> Result<Vec<String>, Error> {
        // Each as it stands in a key, so that they sort as the keys do.
        let mut wanted = BTreeSet::from_iter(environments.iter().map(|name| format!("{name}/")));
        for key in self.records.keys(key::PAUSED, usize::MAX)? {
            wanted.remove(&format!("{}/", &key[key::PAUSED.len()..]));
        }
        let mut found = Vec::new();
        let mut from = key::OPEN.to_owned();
        let end = prefix_end(key::OPEN);
        while found.len() < limit
            && let Some(next) = self.records.keys_in(&from..&end, 1)?.pop()
        {
            let round = key::round_prefix_of(&next);
            let offered = format!("{}/", key::environment_of(&next));
            from = match wanted.range(offered.clone()..).next() {
                Some(name) if *name == offered => {
                    let lane = format!("{round}{name}");
                    found.extend(self.records.keys(&lane, limit - found.len())?);
                    prefix_end(&lane)
                }
                Some(later) => format!("{round}{later}"),
                None => prefix_end(round),
            };
        }
        Ok(found)
    }

    pub(crate) fn take(&mut self, request: &TakeRequest) -> Result<Vec<Ticket>, Error> {
        let open = self.takeable(&request.environments, MAX_TAKE.min(request.limit as usize))?;
        if open.is_empty() {
            return Ok(Vec::new());
        }
        let RunRecord { head, last_step, max_staleness, .. } = self.run()?.unwrap_or_default();
        let head = head.map(|head| Version { or_newer: head.is_whole(), ..head });
        // Steps that opened before the head was taken back wait until it has caught up.
        let reach = head.as_ref().map_or(u64::MAX, |head| head.step.saturating_add(max_staleness));
        let now = self.records.now();
        let take_one = |open_key: String| {
            let id: TicketId = self.require(&open_key)?;
            if id.work() == Work::Training && round_of(&id).step.saturating_sub(1) > reach {
                return Ok(None);
            }
            let mut ticket: TicketRecord = self.require(&key::ticket(&id))?;
            ticket.holds += 1;
            self.records.delete(&open_key)?;
            self.put(&key::ticket(&id), &ticket)?;
            let hold =
                HoldRecord { id: id.clone(), number: ticket.holds, renewed: now, taken: now };
            self.put(&key::hold(&id), &hold)?;
            let round = round_of(&id);
            let weights = match round.work() {
                Work::Training => head.clone(),
                _ => self.require::<RoundRecord>(&key::round(&round))?.pinned,
            };
            let errand = match round.work() {
                Work::Errand => self.get(&key::errand(&round))?,
                _ => None,
            };
            Ok(Some(Ticket { id: Some(id), weights, hold: ticket.holds, errand, last_step }))
        };
        open.into_iter().map(take_one).filter_map(Result::transpose).collect()
    }

    /// Whether the caller still holds the ticket.
    pub(super) fn renew(&mut self, ticket: &Ticket) -> Result<bool, Error> {
        let Some(mut hold) = self.current_hold(ticket)? else { return Ok(false) };
        if self.records.now() >= hold.renewed + self.settings.refresh() {
            hold.renewed = self.records.now();
            self.put(&key::hold(&hold.id), &hold)?;
        }
        Ok(true)
    }

    /// Whether the push counted. The first result wins, whoever holds the ticket by then.
    pub(crate) fn push(&mut self, request: &PushRequest, traceparent: &str) -> Result<bool, Error> {
        let (Some(ticket @ Ticket { id: Some(id), .. }), Some(outcome)) =
            (&request.ticket, &request.outcome)
        else {
            return Err(Error::Invalid("a push needs a `ticket` and an `outcome`".into()));
        };
        let record = self.get::<TicketRecord>(&key::ticket(id))?;
        let Some(record) =
            record.filter(|record| record.id.run == id.run && record.settled.is_none())
        else {
            return Ok(false);
        };
        match outcome {
            Pushed::Scored(scored) => {
                let result = self.admit(id, ticket, scored)?;
                self.settle(record, TicketResult { traceparent: traceparent.into(), ..result })?;
            }
            Pushed::Skipped(reason) => {
                self.settle(record, without_group(Outcome::Skipped, reason))?
            }
            Pushed::Error(_) if self.current_hold(ticket)?.is_none() => return Ok(false),
            Pushed::Error(reason) => self.fail_once(record, reason)?,
        }
        Ok(true)
    }

    pub(super) fn expire_holds(&mut self) -> Result<(), Error> {
        let (now, timeout) = (self.records.now(), self.settings.rollout_timeout_seconds);
        let is_silent = self.silence_test()?;
        for hold in self.all::<HoldRecord>(key::HOLDS)? {
            let reason = if now >= hold.taken + 1000 * u64::from(timeout.get()) {
                format!(
                    "a rollout took over {timeout} seconds; raise queue.rollout_timeout_seconds"
                )
            } else if is_silent(hold.renewed) {
                "the environment's host stopped answering".to_owned()
            } else {
                continue;
            };
            self.fail_once(self.require(&key::ticket(&hold.id))?, &reason)?;
        }
        Ok(())
    }

    /// Reopens every taken ticket, with its failures forgiven.
    pub(super) fn release_holds(&mut self) -> Result<(), Error> {
        for hold in self.all::<HoldRecord>(key::HOLDS)? {
            self.reopen(TicketRecord { failures: 0, ..self.require(&key::ticket(&hold.id))? })?;
        }
        Ok(())
    }

    /// Makes a ticket neither open nor held.
    pub(super) fn withdraw(&mut self, id: &TicketId) -> Result<(), Error> {
        self.records.delete(&key::hold(id))?;
        self.records.delete(&key::open(id))
    }

    fn current_hold(&self, ticket: &Ticket) -> Result<Option<HoldRecord>, Error> {
        let Some(id) = &ticket.id else { return Ok(None) };
        let hold = self.get::<HoldRecord>(&key::hold(id))?;
        Ok(hold.filter(|hold| hold.id.run == id.run && hold.number == ticket.hold))
    }

    fn fail_once(&mut self, mut record: TicketRecord, reason: &str) -> Result<(), Error> {
        record.failures += 1;
        match record.failures {
            MAX_FAILURES.. => self.settle(record, without_group(Outcome::Failed, reason)),
            _ => self.reopen(record),
        }
    }

    pub(super) fn cancel(&mut self, record: TicketRecord, reason: &str) -> Result<(), Error> {
        let result = TicketResult { is_cancelled: true, ..without_group(Outcome::Failed, reason) };
        self.settle(record, result)
    }

    fn reopen(&mut self, record: TicketRecord) -> Result<(), Error> {
        self.records.delete(&key::hold(&record.id))?;
        self.put(&key::open(&record.id), &record.id)?;
        self.put(&key::ticket(&record.id), &record)
    }

    fn settle(&mut self, mut record: TicketRecord, mut result: TicketResult) -> Result<(), Error> {
        let (id, round, outcome) = (record.id.clone(), round_of(&record.id), result.outcome());
        let run: RunRecord = self.require(key::RUN)?;
        self.withdraw(&id)?;
        if run.puller.is_some() {
            return self.settle_for_puller(&run, &id, result);
        }
        // The trace follows the part that is digested, so that it cannot change the run's history.
        let trace = TicketResult {
            traceparent: std::mem::take(&mut result.traceparent),
            ..Default::default()
        };
        let Lane { profile, .. } = self.require(&key::lane(&round, &id.environment))?;
        if place_of(id.number, profile).is_some() {
            let compared = result.report().filter(|report| report.scores.len() > 1);
            record.is_flat = compared.map(Report::is_flat);
        }
        let samples = if id.work() == Work::Evaluation { profile.eval_samples.max(1) } else { 1 };
        let body = TicketResult {
            environment: id.environment.clone(),
            number: id.number / u64::from(samples),
            passed_over: record.passed_over,
            ..result
        };
        let (key, mut body) = (key::result_body(&id), body.encode_to_vec());
        let digest = weights::digest(&body);
        body.extend(trace.encode_to_vec());
        self.records.put_body(&key, &body)?;
        record.settled = Some(Body { key, digest });
        self.put(&key::ticket(&id), &record)?;

        if id.work() == Work::Training {
            self.count_outcome(outcome)?;
            if outcome == Outcome::Filled {
                self.update(&key::round(&round), |record: &mut RoundRecord| record.groups += 1)?;
            }
        }
        let wants_another = !matches!(outcome, Outcome::Filled | Outcome::Empty)
            && self.groups_left(&id.environment, profile)? > 0;
        let replaced = self.change_lane(&round, &id.environment, |lane| {
            let replaced = wants_another && lane.replacements_left > 0;
            match replaced {
                true => lane.replacements_left -= 1,
                false => lane.missing -= lane.profile.group_size,
            }
            replaced
        })?;
        if replaced { self.issue_next(&run, &round, &id.environment) } else { Ok(()) }
    }

    pub(super) fn count_outcome(&mut self, outcome: Outcome) -> Result<(), Error> {
        match outcome {
            Outcome::Filled => self.count_arrival(),
            Outcome::Flat => self.count_arrival().and_then(|()| self.count_drop("flat")),
            Outcome::Empty => Ok(()),
            _ => self.count(|counts| counts.failed_tickets += 1),
        }
    }
}

fn without_group(outcome: Outcome, reason: &str) -> TicketResult {
    let reason = reason.chars().take(MAX_REASON_CHARS).collect();
    TicketResult { outcome: outcome.into(), reason, ..Default::default() }
}
