//! A ticket's life: open ⇄ taken → settled.

use prost::Message;
use rollcage_proto::v1::push_request::Outcome as Pushed;
use rollcage_proto::v1::ticket_result::Outcome;
use rollcage_proto::v1::{PushRequest, Scored, TakeRequest, Ticket, TicketId, TicketResult};
use rollcage_proto::{GroupLimits, ValidGroup, weights};

use super::Ledger;
use super::records::{HoldRecord, RoundRecord, RunRecord, TicketRecord, key};
use super::registry::{REFRESH, SILENCE};
use crate::Error;

/// Errors and lapses after which a ticket fails.
const MAX_FAILURES: u32 = 3;
const MAX_TAKE: usize = 1024;
const MAX_REPORT_BYTES: usize = 4 << 20;
const MAX_REASON_CHARS: usize = 2000;

impl Ledger<'_> {
    pub(super) fn issue(
        &mut self,
        run: &RunRecord,
        round: &mut RoundRecord,
        environment: &str,
        number: u64,
    ) -> Result<(), Error> {
        let id = TicketId {
            run: run.id.clone(),
            round: Some(round.round.clone()),
            environment: environment.to_owned(),
            number,
        };
        round.unsettled += 1;
        self.put(&key::open(&id), &id)?;
        self.put(&key::ticket(&id), &TicketRecord { id, holds: 0, failures: 0, settled: None })
    }

    /// Issues a ticket for the environment's next item.
    pub(super) fn issue_next(
        &mut self,
        run: &mut RunRecord,
        round: &mut RoundRecord,
        environment: &str,
    ) -> Result<(), Error> {
        let cursor = run.cursors.entry(environment.to_owned()).or_default();
        let number = cursor.next_number;
        cursor.next_number += 1;
        self.issue(run, round, environment, number)
    }

    pub(crate) fn take(&mut self, request: &TakeRequest) -> Result<Vec<Ticket>, Error> {
        let Some(run) = self.run()? else { return Ok(Vec::new()) };
        let limit = MAX_TAKE.min(request.limit as usize);
        let mut open: Vec<(String, String)> = Vec::new();
        for prefix in request.environments.iter().map(|name| key::open_tickets(name)) {
            let keys = self.records.keys(&prefix, limit)?.into_iter();
            open.extend(keys.map(|key| (key[prefix.len()..].to_owned(), key)));
        }
        open.sort();
        open.dedup();

        let now = self.records.now();
        let take_one = |(_, open_key): (String, String)| {
            let id: TicketId = self.require(&open_key)?;
            let mut ticket: TicketRecord = self.require(&key::ticket(&id))?;
            ticket.holds += 1;
            self.records.delete(&open_key)?;
            self.put(&key::ticket(&id), &ticket)?;
            let hold =
                HoldRecord { id: id.clone(), number: ticket.holds, renewed: now, taken: now };
            self.put(&key::hold(&id), &hold)?;
            let weights = self.round_of(&id)?.pinned.or(run.head.clone());
            Ok(Ticket { id: Some(id), weights, hold: ticket.holds })
        };
        open.into_iter().take(limit).map(take_one).collect()
    }

    /// Whether the caller still holds the ticket.
    pub(super) fn renew(&mut self, ticket: &Ticket) -> Result<bool, Error> {
        let Some(mut hold) = self.current_hold(ticket)? else { return Ok(false) };
        if self.records.now() >= hold.renewed + REFRESH {
            hold.renewed = self.records.now();
            self.put(&key::hold(&hold.id), &hold)?;
        }
        Ok(true)
    }

    /// Whether the push counted. The first result wins, whoever holds the ticket by then.
    pub(crate) fn push(&mut self, request: &PushRequest) -> Result<bool, Error> {
        let (Some(ticket @ Ticket { id: Some(id), .. }), Some(outcome)) =
            (&request.ticket, &request.outcome)
        else {
            return Err(Error::Invalid("a push needs a `ticket` and an `outcome`".into()));
        };
        let record = self.get::<TicketRecord>(&key::ticket(id))?;
        let Some(record) = record.filter(|record| record.id == *id && record.settled.is_none())
        else {
            return Ok(false);
        };
        match outcome {
            Pushed::Scored(scored) => {
                let result = self.admit(id, ticket, scored)?;
                self.settle(record, result)?;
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
        for hold in self.all::<HoldRecord>(key::HOLDS)? {
            let reason = if now >= hold.taken + 1000 * u64::from(timeout.get()) {
                format!(
                    "a rollout took over {timeout} seconds; raise queue.rollout_timeout_seconds"
                )
            } else if now >= hold.renewed + SILENCE {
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

    fn round_of(&self, id: &TicketId) -> Result<RoundRecord, Error> {
        self.require(&key::round(&id.round.clone().unwrap_or_default()))
    }

    fn current_hold(&self, ticket: &Ticket) -> Result<Option<HoldRecord>, Error> {
        let Some(id) = &ticket.id else { return Ok(None) };
        let hold = self.get::<HoldRecord>(&key::hold(id))?;
        Ok(hold.filter(|hold| hold.id == *id && hold.number == ticket.hold))
    }

    /// Checks a result at the door.
    fn admit(
        &self,
        id: &TicketId,
        ticket: &Ticket,
        scored: &Scored,
    ) -> Result<TicketResult, Error> {
        let invalid = |problem: String| Err(Error::Invalid(problem));
        let Some(report) =
            scored.report.clone().filter(|report| report.encoded_len() <= MAX_REPORT_BYTES)
        else {
            return invalid("`report` is missing or over 4 MiB".into());
        };
        let (run, round): (RunRecord, _) = (self.require(key::RUN)?, self.round_of(id)?);
        let sampled_at = ticket.weights.as_ref().map_or(0, |weights| weights.step);
        let result = |outcome: Outcome, group| TicketResult {
            outcome: outcome.into(),
            weights_step: sampled_at,
            scored: Some(Scored { group, report: Some(report) }),
            ..Default::default()
        };
        let Some(lane) = round.lanes.get(&id.environment) else {
            return Ok(result(Outcome::Filled, None));
        };
        let age = (round.round.step - 1).checked_sub(sampled_at);
        if age.is_none_or(|age| age > run.plan.max_staleness) {
            return invalid(format!(
                "`ticket.weights` of step {sampled_at} cannot serve step {}",
                round.round.step
            ));
        }
        let group = scored.group.clone().unwrap_or_default();
        if group.encoded_len() as u64 > lane.profile.max_group_bytes
            || group.trajectories.len() > lane.profile.group_size as usize
        {
            return invalid("`group` is larger than its environment's profile allows".into());
        }
        let limits = GroupLimits {
            vocab_size: run.plan.vocab_size,
            context_length: run.plan.context_length,
        };
        match ValidGroup::new(group, limits) {
            Err(error) => invalid(error.to_string()),
            Ok(group) if lane.profile.drop_flat_groups && group.is_flat() => {
                Ok(result(Outcome::Flat, None))
            }
            Ok(group) => Ok(result(Outcome::Filled, Some(group.into_inner()))),
        }
    }

    fn fail_once(&mut self, mut record: TicketRecord, reason: &str) -> Result<(), Error> {
        record.failures += 1;
        match record.failures {
            MAX_FAILURES.. => self.settle(record, without_group(Outcome::Failed, reason)),
            _ => self.reopen(record),
        }
    }

    fn reopen(&mut self, record: TicketRecord) -> Result<(), Error> {
        self.records.delete(&key::hold(&record.id))?;
        self.put(&key::open(&record.id), &record.id)?;
        self.put(&key::ticket(&record.id), &record)
    }

    fn settle(&mut self, mut record: TicketRecord, result: TicketResult) -> Result<(), Error> {
        let (id, outcome) = (record.id.clone(), result.outcome());
        let body =
            TicketResult { environment: id.environment.clone(), number: id.number, ..result }
                .encode_to_vec();
        record.settled = Some(weights::digest(&body));
        self.records.put(&key::result(&id), &body)?;
        self.put(&key::ticket(&id), &record)?;
        self.records.delete(&key::hold(&id))?;
        self.records.delete(&key::open(&id))?;

        let mut round = self.round_of(&id)?;
        round.unsettled -= 1;
        if let Some(lane) = round.lanes.get_mut(&id.environment) {
            let mut run: RunRecord = self.require(key::RUN)?;
            let counts = &mut run.counts;
            match outcome {
                Outcome::Filled => {
                    counts.accepted += 1;
                    counts.queued += 1;
                    round.groups += 1;
                }
                Outcome::Flat => {
                    counts.accepted += 1;
                    counts.dropped += 1;
                    *counts.dropped_by_reason.entry("flat".into()).or_default() += 1;
                }
                _ => counts.failed_tickets += 1,
            }
            if outcome != Outcome::Filled && lane.replacements_left > 0 {
                lane.replacements_left -= 1;
                self.issue_next(&mut run, &mut round, &id.environment)?;
            }
            self.put(key::RUN, &run)?;
        }
        self.put(&key::round(&round.round), &round)
    }
}

fn without_group(outcome: Outcome, reason: &str) -> TicketResult {
    let reason = reason.chars().take(MAX_REASON_CHARS).collect();
    TicketResult { outcome: outcome.into(), reason, ..Default::default() }
}
