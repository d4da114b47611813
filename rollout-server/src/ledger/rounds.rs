//! Opening steps as credit allows, sharing them out as lanes, and closing them.

use rollcage_proto::v1::environment_status::State;
use rollcage_proto::v1::{Profile, Round, Stage};
use rollcage_proto::{MAX_QUOTA_MULTIPLE, Work};

use super::Ledger;
use super::records::{Cursor, Lane, RoundRecord, RunRecord, TicketRecord, key};
use super::registry::Standing;
use crate::Error;
use crate::planner::{self, Claim};

/// Why the next step cannot open.
#[derive(Debug)]
pub(super) enum Obstacle {
    StageEnd,
    /// Its groups would be stale.
    Staleness,
    /// With what is awaited, in words.
    Environments(String),
    /// Uncommitted batches fill the budget.
    Budget,
    /// An environment has given the phase all its groups.
    Exhausted,
    Unworkable(String),
}

/// An environment's part of some sequences.
pub(super) struct Portion {
    pub(super) name: String,
    pub(super) outside: bool,
    pub(super) claim: Claim,
    pub(super) groups: u32,
}

impl Portion {
    fn max_bytes(&self) -> u64 {
        self.claim.profile.max_group_bytes * u64::from(self.groups)
    }
}

impl Lane {
    pub(super) fn missing_groups(&self) -> u32 {
        self.missing.div_ceil(self.profile.group_size.max(1))
    }
}

/// In words, what it would take for any of `standings` to give groups.
pub(super) fn awaited_environments<'a>(
    standings: impl IntoIterator<Item = &'a Standing>,
) -> String {
    let awaited =
        |Standing { name, state, problem, outside, profile, odd_hosts, .. }: &Standing| match (
            state, problem,
        ) {
            (State::Paused, _) => format!("`envctl resume {name}`"),
            (_, Some(problem)) => format!("a fix: {problem}"),
            _ if *outside => format!("an Atropos environment to connect as `{name}`"),
            _ if !odd_hosts.is_empty() => format!(
                "a host with the run's data for {name}, since {} has other data (`envctl register {name}` accepts that)",
                odd_hosts[0]
            ),
            _ if profile.is_none() => format!("a host to load {name}"),
            _ => format!("a host to run {name}"),
        };
    let all = Vec::from_iter(standings.into_iter().take(4).map(awaited));
    if all.is_empty() {
        "an environment; add one with `envctl register`".into()
    } else {
        all.join(", or ")
    }
}

impl Ledger<'_> {
    /// Divides `sequences` among those of `standings` that can give groups. Nothing is stored.
    pub(super) fn divide(
        &self,
        sequences: u32,
        standings: &[Standing],
    ) -> Result<Vec<Portion>, Error> {
        let givers = Vec::from_iter(standings.iter().filter(|standing| standing.gives_groups()));
        let claim = |standing: &&Standing| {
            let Cursor { credit, .. } =
                self.get_or_default(&key::of(key::CURSORS, &standing.name))?;
            Ok(Claim { profile: standing.profile.unwrap_or_default(), credit })
        };
        let mut claims = givers.iter().map(claim).collect::<Result<Vec<_>, Error>>()?;
        let quotas = planner::quotas(sequences, &mut claims);
        let portion = |((standing, claim), groups): ((&Standing, Claim), u32)| {
            let left = self.groups_left(&standing.name, claim.profile)?;
            let groups = u64::from(groups).min(left) as u32;
            Ok(Portion { name: standing.name.clone(), outside: standing.outside, claim, groups })
        };
        givers.into_iter().zip(claims).zip(quotas).map(portion).collect()
    }

    /// The tickets that an environment may still be given in this phase.
    pub(super) fn groups_left(&self, name: &str, profile: Profile) -> Result<u64, Error> {
        if profile.max_groups == 0 {
            return Ok(u64::MAX);
        }
        let stage: Stage = self.get_or_default(key::STAGE)?;
        let cursor: Cursor = self.get_or_default(&key::of(key::CURSORS, name))?;
        let first = stage.first_numbers.get(name).copied().unwrap_or(0);
        Ok(first.saturating_add(profile.max_groups).saturating_sub(cursor.next_number))
    }

    pub(super) fn keep_credit(&mut self, portion: &Portion) -> Result<(), Error> {
        let credit = portion.claim.credit;
        self.update(&key::of(key::CURSORS, &portion.name), |cursor: &mut Cursor| {
            cursor.credit = credit
        })
    }

    pub(super) fn plan_next_step(
        &self,
        run: &RunRecord,
    ) -> Result<Result<Vec<Portion>, Obstacle>, Error> {
        let step = run.last_opened_step + 1;
        let Some(head) = run.head.as_ref().filter(|_| step <= run.stage_end) else {
            return Ok(Err(Obstacle::StageEnd));
        };
        if head.step.saturating_add(run.max_staleness) < step - 1 {
            return Ok(Err(Obstacle::Staleness));
        }
        let (mut standings, plan) = (self.standings(Some(run))?, self.plan()?);
        standings.retain(|standing| !standing.resting);
        // The run starts with all that its recipe names, and later goes on with whatever works.
        for standing in
            standings.iter().filter(|s| s.outside || plan.environments.contains(&s.name))
        {
            let is_new = !self.has(&key::of(key::CURSORS, &standing.name))?;
            let may_come = self.is_heard(&standing.name)? || (is_new && !standing.outside);
            if let Some(problem) = standing.problem.as_ref().filter(|_| is_new) {
                return Ok(Err(Obstacle::Unworkable(problem.clone())));
            } else if standing.profile.is_none()
                && matches!(standing.state, State::Loading | State::Silent)
                && may_come
            {
                return Ok(Err(Obstacle::Environments(awaited_environments([standing]))));
            }
        }
        let portions = self.divide(run.batch_size, &standings)?;
        if portions.is_empty() {
            return Ok(Err(Obstacle::Environments(awaited_environments(&standings))));
        }
        for Portion { name, claim, .. } in &portions {
            if self.groups_left(name, claim.profile)? == 0 {
                return Ok(Err(Obstacle::Exhausted));
            }
        }
        let bytes: u64 = portions.iter().map(Portion::max_bytes).sum();
        let fits = run.reserved_bytes + bytes <= self.settings.budget_bytes();
        Ok(if fits { Ok(portions) } else { Err(Obstacle::Budget) })
    }

    /// Opens the next step, or says why not.
    pub(super) fn open_next_step(
        &mut self,
        run: &mut RunRecord,
    ) -> Result<Option<Obstacle>, Error> {
        let portions = match self.plan_next_step(run)? {
            Ok(portions) => portions,
            Err(obstacle) => return Ok(Some(obstacle)),
        };
        run.last_opened_step += 1;
        let round = Round::training(run.last_opened_step);
        self.put(&key::round(&round), &RoundRecord { round: round.clone(), ..Default::default() })?;
        self.deal(run, &round, &portions).map(|()| None)
    }

    /// Adds `portions` to a round's lanes, and asks for their groups.
    fn deal(
        &mut self,
        run: &mut RunRecord,
        round: &Round,
        portions: &[Portion],
    ) -> Result<(), Error> {
        for portion in portions {
            self.keep_credit(portion)?;
            let Portion { ref name, outside, claim: Claim { profile, .. }, groups } = *portion;
            if groups == 0 {
                continue;
            }
            self.reserve(run, round, portion.max_bytes())?;
            self.change_lane(round, name, |lane| {
                (lane.profile, lane.outside) = (profile, outside);
                lane.missing += groups * profile.group_size;
                lane.replacements_left += groups * (MAX_QUOTA_MULTIPLE - 1);
            })?;
            match outside {
                true => self.fill_lanes(run, name)?,
                false => (0..groups).try_for_each(|_| self.issue_next(run, round, name))?,
            }
        }
        Ok(())
    }

    pub(super) fn reserve(
        &mut self,
        run: &mut RunRecord,
        round: &Round,
        bytes: u64,
    ) -> Result<(), Error> {
        run.reserved_bytes += bytes;
        self.update(&key::round(round), |record: &mut RoundRecord| record.reserved_bytes += bytes)
    }

    /// Keeps the round's count and the index of wanting lanes in step with the change.
    pub(super) fn change_lane<T>(
        &mut self,
        round: &Round,
        name: &str,
        change: impl FnOnce(&mut Lane) -> T,
    ) -> Result<T, Error> {
        let new = || Lane { round: round.clone(), name: name.into(), ..Default::default() };
        let mut lane = self.get(&key::lane(round, name))?.unwrap_or_else(new);
        let before = lane.missing_groups();
        let answer = change(&mut lane);
        self.put(&key::lane(round, name), &lane)?;
        match lane.missing {
            0 => self.records.delete(&key::wanted(round, name))?,
            _ => self.put(&key::wanted(round, name), &key::lane(round, name))?,
        }
        self.update(&key::round(round), |record: &mut RoundRecord| {
            record.unsettled =
                record.unsettled + u64::from(lane.missing_groups()) - u64::from(before);
        })?;
        Ok(answer)
    }

    /// The lanes that still want groups, under `prefix` of [`key::WANTED`], lowest step first for
    /// each environment.
    pub(super) fn wanting_lanes(&self, prefix: &str, limit: usize) -> Result<Vec<Lane>, Error> {
        self.first::<String>(prefix, limit)?.iter().map(|key| self.require(key)).collect()
    }

    /// Brings the open work into line with how the environments stand now.
    pub(super) fn replan(&mut self) -> Result<(), Error> {
        let Some(mut run) = self.run()? else { return Ok(()) };
        let standings = self.standings(Some(&run))?;
        if run.puller.is_some() {
            return self.replenish(&run, &standings);
        }
        // With nobody to take over, the work waits.
        if standings.iter().any(Standing::gives_groups) {
            let mut lanes = self.wanting_lanes(key::WANTED, usize::MAX)?;
            lanes.sort_by_key(|lane| lane.round.step);
            let mut freed: Vec<(Round, u32)> = Vec::new();
            for lane in lanes {
                if let Some(why) = self.why_abandoned(&lane, &standings)? {
                    self.abandon(&lane, &format!("`{}` {why}", lane.name))?;
                    match freed.last_mut() {
                        _ if lane.round.work() != Work::Training => {}
                        Some((round, sequences)) if *round == lane.round => {
                            *sequences += lane.missing
                        }
                        _ => freed.push((lane.round, lane.missing)),
                    }
                }
            }
            for (round, sequences) in freed {
                let portions = self.divide(sequences, &standings)?;
                self.deal(&mut run, &round, &portions)?;
            }
        }
        self.save(run)
    }

    fn why_abandoned(
        &self,
        lane: &Lane,
        standings: &[Standing],
    ) -> Result<Option<&'static str>, Error> {
        let Some(standing) = standings.iter().find(|standing| standing.name == lane.name) else {
            return Ok(Some("was unregistered"));
        };
        let shape = |profile: Profile| (profile.group_size, profile.max_group_bytes);
        let is_ticketed = !lane.outside && lane.round.work() == Work::Training;
        Ok(match standing.state {
            State::Paused => Some("was paused"),
            State::Failed => Some("could not be loaded again"),
            State::Loading if self.is_heard(&lane.name)? => None,
            State::Running
                if is_ticketed && standing.profile.map(shape) != Some(shape(lane.profile)) =>
            {
                Some("was registered again with other options")
            }
            State::Running => None,
            _ => Some("fell silent"),
        })
    }

    pub(super) fn cancel_evaluations(&mut self, name: &str, why: &str) -> Result<(), Error> {
        for lane in self.wanting_lanes(&key::wanted_from(name), usize::MAX)? {
            if lane.round.work() == Work::Evaluation {
                self.abandon(&lane, &format!("`{name}` {why}"))?;
            }
        }
        Ok(())
    }

    fn abandon(&mut self, lane: &Lane, reason: &str) -> Result<(), Error> {
        self.change_lane(&lane.round, &lane.name, |lane| lane.replacements_left = 0)?;
        for ticket in self.all::<TicketRecord>(&key::lane_tickets(&lane.round, &lane.name))? {
            if ticket.settled.is_none() {
                self.cancel(ticket, reason)?;
            }
        }
        self.change_lane(&lane.round, &lane.name, |lane| lane.missing = 0)
    }

    /// Deletes a round with its tickets and results, and counts its groups as trained.
    pub(super) fn free(&mut self, run: &mut RunRecord, record: &RoundRecord) -> Result<(), Error> {
        for TicketRecord { id, settled, .. } in self.all(&key::tickets(&record.round))? {
            self.records.delete(&key::ticket(&id))?;
            match settled {
                Some(body) => self.release_body(&body.key)?,
                None => self.withdraw(&id)?,
            }
        }
        for lane in self.all::<Lane>(&key::lanes(&record.round))? {
            self.records.delete(&key::lane(&lane.round, &lane.name))?;
            self.records.delete(&key::wanted(&lane.round, &lane.name))?;
        }
        self.count(|counts| {
            counts.leased -= record.groups;
            counts.trained += record.groups;
        })?;
        run.reserved_bytes -= record.reserved_bytes;
        self.forget_feedback(&record.round)?;
        self.records.delete(&key::errand(&record.round))?;
        self.records.delete(&key::round(&record.round))
    }
}
