//! The checks of a ticket's result, at the door.

use std::collections::HashMap;

use prost::Message;
use rollcage_proto::v1::measure::Aggregate;
use rollcage_proto::v1::ticket_result::Outcome;
use rollcage_proto::v1::{Measure, Report, Scored, Ticket, TicketId, TicketResult, Trajectory};
use rollcage_proto::{ValidGroup, Work};

use super::records::{Lane, RunRecord, key};
use super::tickets::round_of;
use super::{Ledger, check_name};
use crate::Error;

const MAX_REPORT_BYTES: usize = 4 << 20;

fn check_measures(measures: &[Measure]) -> Result<(), Error> {
    let mut aggregates = HashMap::new();
    for Measure { name, value, aggregate } in measures {
        check_name(name, "a measure")?;
        let problem = if !value.is_finite() {
            "must be finite"
        } else if Aggregate::try_from(*aggregate).is_err() {
            "has an unknown `aggregate`"
        } else if *aggregates.entry(name).or_insert(aggregate) != aggregate {
            "must have the same `aggregate` each time"
        } else {
            continue;
        };
        return Err(Error::Invalid(format!("the measure `{name}` {problem}")));
    }
    Ok(())
}

fn checked_report(scored: &Scored) -> Result<Report, Error> {
    let report = scored.report.as_ref().filter(|report| report.encoded_len() <= MAX_REPORT_BYTES);
    let report = report.ok_or(Error::Invalid("`report` is missing or over 4 MiB".into()))?;
    if !report.rewards().all(f64::is_finite) {
        return Err(Error::Invalid("`report.scores` must be finite".into()));
    }
    check_measures(&report.measures)?;
    Ok(report.clone())
}

impl RunRecord {
    /// `field` is where the sender gave `weights_step`.
    fn check_age(&self, weights_step: u64, step: u64, field: &str) -> Result<(), Error> {
        let age = step.checked_sub(weights_step.saturating_add(1));
        if self.puller.is_none() && age.is_none_or(|age| age > self.max_staleness) {
            let problem = format!("`{field}` of step {weights_step} cannot serve step {step}");
            return Err(Error::Invalid(problem));
        }
        Ok(())
    }

    pub(super) fn check_branches(&self, group: &ValidGroup) -> Result<(), Error> {
        if self.puller.is_some() && group.trajectories.iter().any(Trajectory::is_branched) {
            let problem = "an Atropos trainer takes no episode that branches; send straight ones";
            return Err(Error::Invalid(problem.into()));
        }
        Ok(())
    }
}

impl Ledger<'_> {
    pub(super) fn admit(
        &self,
        id: &TicketId,
        ticket: &Ticket,
        scored: &Scored,
    ) -> Result<TicketResult, Error> {
        let report = Some(checked_report(scored)?);
        let result = |outcome: Outcome, group, weights_step| TicketResult {
            outcome: outcome.into(),
            weights_step,
            scored: Some(Scored { group, report }),
            ..Default::default()
        };
        let ticket_step = ticket.weights.as_ref().map_or(0, |weights| weights.step);
        if id.work() != Work::Training {
            return Ok(result(Outcome::Filled, None, ticket_step));
        }
        let run: RunRecord = self.require(key::RUN)?;
        let round = round_of(id);
        run.check_age(ticket_step, round.step, "ticket.weights")?;
        let Some(group) = scored.group.clone() else {
            return Ok(result(Outcome::Empty, None, ticket_step));
        };

        let Lane { profile, .. } = self.require(&key::lane(&round, &id.environment))?;
        if group.encoded_len() as u64 > profile.max_group_bytes
            || group.trajectories.len() > profile.group_size.max(profile.max_trajectories) as usize
        {
            let problem = "`group` is larger than its environment's profile allows";
            return Err(Error::Invalid(problem.into()));
        }
        let group =
            ValidGroup::new(group, run.limits()).map_err(|why| Error::Invalid(why.to_string()))?;
        run.check_branches(&group)?;
        let mut oldest = u64::MAX;
        for step in group.weights_steps(Some(ticket_step)) {
            run.check_age(step, round.step, "turns.weights_step")?;
            oldest = oldest.min(step);
        }
        if profile.drop_flat_groups && group.is_flat() {
            return Ok(result(Outcome::Flat, None, oldest));
        }
        Ok(result(Outcome::Filled, Some(group.into_inner()), oldest))
    }
}
