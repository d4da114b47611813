//! An Atropos trainer, which pulls exact batches and acknowledges nothing. Every group waits in an
//! inbox, our own environments' too, and their tickets belong to no step.

use std::collections::BTreeSet;

use rollcage_proto::v1::environment_status::State;
use rollcage_proto::v1::{Plan, Profile, Round, TicketId, TicketResult};

use super::Ledger;
use super::inbox::{Arrival, Payload};
use super::records::{
    Backlog, Client, Lane, Puller, RunRecord, SourceRecord, TicketRecord, Waiting, key,
};
use super::registry::{Standing, UNKNOWN_CONTEXT_LENGTH};
use super::rounds::Portion;
use crate::atropos_format::Group;
use crate::{Error, planner};

/// Stands for all Atropos environments together, when a batch is shared with our own.
const CLIENTS: &str = "#clients";
/// Our environments sample this many batches ahead.
const BATCHES_AHEAD: u32 = 2;
/// How far past one batch's worth of groups to look for sizes that add up.
const SEARCH_GROUPS: usize = 4096;

#[derive(Debug)]
pub(crate) enum Pulled {
    /// Each group as JSON.
    Batch(Vec<Vec<u8>>),
    /// With what is awaited, and whether enough is queued for that to be a stall.
    Nothing(String, bool),
    Refused(&'static str),
}

pub(super) struct Choice {
    groups: Vec<Waiting>,
    portions: Vec<Portion>,
}

/// A choice, or what is awaited in words.
type Chosen<T> = Result<Result<T, String>, Error>;

impl Ledger<'_> {
    /// The first registration makes the run, with `id`; later ones change nothing.
    pub(crate) fn register_puller(
        &mut self,
        batch_size: u32,
        puller: &Puller,
        id: &str,
    ) -> Result<(), Error> {
        if self.run()?.is_some() {
            return Ok(());
        }
        let limit = u32::try_from(puller.max_token_len).ok().filter(|&limit| limit > 1);
        // Atropos keeps only sequences that are shorter than the limit.
        let context_length = limit.map_or(UNKNOWN_CONTEXT_LENGTH, |limit| limit - 1);
        let vocab_size = u32::MAX;
        self.replace_plan(Some(&Plan {
            batch_size,
            context_length,
            vocab_size,
            wants_conversations: true,
            ..Default::default()
        }))?;
        let (id, puller) = (id.to_owned(), Some(puller.clone()));
        self.put(
            key::RUN,
            &RunRecord { id, puller, batch_size, context_length, vocab_size, ..Default::default() },
        )
    }

    /// Cuts a batch and counts it as trained, at once.
    pub(crate) fn pull(&mut self) -> Result<Pulled, Error> {
        let Some(mut run) = self.run()? else {
            return Ok(Pulled::Refused("no trainer has registered; POST /register first"));
        };
        let Some(puller) = run.puller.clone() else {
            return Ok(Pulled::Refused("a Rollcage trainer has this run, and takes every batch"));
        };
        let (pulled, steps) = match self.choose_batch(&run)? {
            Ok(choice) => (Pulled::Batch(self.serve(choice)?), 1),
            Err(awaited) => {
                let queued = self.get_or_default::<Backlog>(key::BACKLOG)?.sequences();
                (Pulled::Nothing(awaited, queued >= 2 * u64::from(run.batch_size)), 0)
            }
        };
        run.puller = Some(Puller { started: true, step: puller.step + steps, ..puller });
        self.put(key::RUN, &run)?;
        if steps > 0 {
            self.replan()?;
        }
        Ok(pulled)
    }

    fn serve(&mut self, Choice { groups, portions }: Choice) -> Result<Vec<Vec<u8>>, Error> {
        portions.iter().try_for_each(|portion| self.keep_credit(portion))?;
        self.count(|counts| {
            counts.queued -= groups.len() as u64;
            counts.trained += groups.len() as u64;
        })?;
        let serve = |waiting: &Waiting| {
            let key = &waiting.body.key;
            let body = self
                .records
                .body(key)?
                .ok_or_else(|| Error::storage(format!("{key} is missing")))?;
            self.dequeue(waiting)?;
            self.release_body(key).map(|()| body)
        };
        groups.iter().map(serve).collect()
    }

    /// The ways to share the next batch, best first: with groups from outside, and, if no Atropos
    /// environment is alive to send more, without.
    fn divisions(
        &self,
        run: &RunRecord,
        own: &[Standing],
        clients: &[Client],
    ) -> Result<Vec<Vec<Portion>>, Error> {
        let copy = |s: &Standing| Standing {
            name: s.name.clone(),
            problem: None,
            odd_hosts: Vec::new(),
            ..*s
        };
        let mut standings = Vec::from_iter(own.iter().filter(|s| s.gives_groups()).map(copy));
        if standings.is_empty() {
            return Ok(vec![Vec::new()]);
        }
        let alone = self.divide(run.batch_size, &standings)?;
        let backlog: Backlog = self.get_or_default(key::BACKLOG)?;
        let sizes = clients.iter().map(|client| client.group_size);
        let group_size = sizes.max().or(backlog.groups_by_size.into_keys().max()).unwrap_or(1);
        let weight: f64 = clients.iter().map(Client::share_weight).sum();
        let profile = Some(Profile {
            group_size,
            weight: if clients.is_empty() { 1.0 } else { weight },
            min_batch_allocation: clients
                .iter()
                .map(|client| client.min_batch_allocation)
                .sum::<f64>()
                .min(1.0),
            ..Default::default()
        });
        standings.push(Standing {
            resting: false,
            name: CLIENTS.into(),
            state: State::Running,
            profile,
            problem: None,
            outside: true,
            odd_hosts: Vec::new(),
        });
        let shared = self.divide(run.batch_size, &standings)?;
        Ok(if clients.is_empty() { vec![shared, alone] } else { vec![shared] })
    }

    pub(super) fn choose_batch(&self, run: &RunRecord) -> Chosen<Choice> {
        let queued = self.get_or_default::<Backlog>(key::BACKLOG)?.sequences();
        if queued < u64::from(run.batch_size) {
            return Ok(Err(format!(
                "groups: {queued} of a batch's {} sequences are queued",
                run.batch_size
            )));
        }
        let (clients, mut awaited) = (self.live_clients()?, String::new());
        for portions in self.divisions(run, &self.standings(Some(run))?, &clients)? {
            match self.choose_groups(run.batch_size, &portions, &clients)? {
                Ok(groups) => return Ok(Ok(Choice { groups, portions })),
                Err(what) => awaited = what,
            }
        }
        Ok(Err(awaited))
    }

    /// Our environments' quotas, then each minimum share, then the oldest that make the batch exact.
    fn choose_groups(
        &self,
        batch_size: u32,
        portions: &[Portion],
        clients: &[Client],
    ) -> Chosen<Vec<Waiting>> {
        let own = portions.iter().filter(|portion| !portion.outside);
        let mut chosen: Vec<Waiting> = Vec::new();
        for Portion { name, groups, .. } in own.clone() {
            let oldest = self.first::<Waiting>(&key::inbox(name), *groups as usize)?;
            if oldest.len() < *groups as usize {
                return Ok(Err(format!("groups from {name}")));
            }
            chosen.extend(oldest);
        }
        // An environment that was registered again may have left groups of a larger size.
        let mut room = batch_size;
        chosen.retain(|group| {
            let fits = group.sequences <= room;
            room -= if fits { group.sequences } else { 0 };
            fits
        });
        let is_reshaped = portions.iter().any(|portion| {
            chosen.iter().any(|g| {
                g.source == portion.name && g.sequences != portion.claim.profile.group_size
            })
        });
        let minimums = Vec::from_iter(clients.iter().map(|client| client.min_batch_allocation));
        for (client, minimum) in
            clients.iter().zip(planner::minimum_sequences(batch_size, &minimums))
        {
            let oldest = self.first::<Waiting>(&key::inbox(&client.source), minimum as usize)?;
            if minimum > 0 && oldest.is_empty() {
                return Ok(Err(format!(
                    "groups from {}, which has a min_batch_allocation",
                    client.name
                )));
            }
            let mut given = 0;
            for group in oldest {
                if given < minimum && group.sequences <= room {
                    (given, room) = (given + group.sequences, room - group.sequences);
                    chosen.push(group);
                }
            }
        }

        let taken = BTreeSet::from_iter(chosen.iter().map(|group| group.number));
        let own = BTreeSet::from_iter(own.map(|portion| &portion.name));
        let is_free = |group: &Waiting| {
            !taken.contains(&group.number) && (is_reshaped || !own.contains(&group.source))
        };

        let mut window = taken.len() + 64;
        loop {
            let mut candidates = self.first::<Waiting>(key::ARRIVALS, window)?;
            let is_last =
                candidates.len() < window || window > 3 * batch_size as usize + SEARCH_GROUPS;
            candidates.retain(is_free);
            let sizes = Vec::from_iter(candidates.iter().map(|group| group.sequences));
            if let Some(fill) = planner::exact_fill(&sizes, room) {
                chosen.extend(fill.into_iter().map(|index| candidates[index].clone()));
                chosen.sort_by_key(|group| group.number);
                return Ok(Ok(chosen));
            } else if is_last && sizes.iter().sum::<u32>() < room {
                return Ok(Err("groups from the Atropos environments".into()));
            } else if is_last {
                return Ok(Err(format!(
                    "groups that add up to {room} sequences, which sizes {:?} do not; use group sizes \
                     that divide the batch size of {batch_size}",
                    BTreeSet::from_iter(sizes)
                )));
            }
            window *= 2;
        }
    }

    /// Keeps each of our environments supplied with tickets for the next batches.
    pub(super) fn replenish(
        &mut self,
        run: &RunRecord,
        standings: &[Standing],
    ) -> Result<(), Error> {
        if !standings.iter().any(Standing::gives_groups) {
            return Ok(());
        }
        let round = Round::training(0);
        for portion in self.divisions(run, standings, &self.live_clients()?)?.iter().flatten() {
            let (name, profile) = (&portion.name, portion.claim.profile);
            if portion.outside {
                continue;
            }
            self.put(&key::lane(&round, name), &Lane { profile, ..Default::default() })?;
            let wanted = (BATCHES_AHEAD * portion.groups) as usize;
            let issued = self.records.keys(&key::lane_tickets(&round, name), wanted)?.len();
            let inbox: SourceRecord = self.get_or_default(&key::of(key::SOURCES, name))?;
            let queued = (inbox.sequences / u64::from(profile.group_size)) as usize;
            for _ in issued + queued..wanted {
                self.issue_next(run, &round, name)?;
            }
        }
        Ok(())
    }

    /// A batch has to be exact, so a ticket that gives no whole group is always replaced.
    pub(super) fn settle_for_puller(
        &mut self,
        run: &RunRecord,
        id: &TicketId,
        result: TicketResult,
    ) -> Result<(), Error> {
        self.records.delete(&key::ticket(id))?;
        let (outcome, round, source) =
            (result.outcome(), Round::training(0), id.environment.clone());
        let Lane { profile, .. } = self.require(&key::lane(&round, &source))?;
        let conversations = result.report().and_then(|report| report.conversations.as_ref());
        let group = result.scored.as_ref().and_then(|scored| scored.group.as_ref());
        match group.map(|group| Group::from_own(group).with_messages(group, conversations)) {
            Some(group) if group.sequences() == profile.group_size => {
                let payload = Payload::Atropos(group.to_json());
                let arrival =
                    Arrival { source, sequences: profile.group_size, payload, weights_step: None };
                return self.enqueue(&arrival, 0);
            }
            Some(_) => self.count_arrival().and_then(|()| self.count_drop("incomplete"))?,
            None => self.count_outcome(outcome)?,
        }
        self.issue_next(run, &round, &source)
    }

    /// Forgets an Atropos trainer, its environments and their groups.
    pub(crate) fn reset(&mut self) -> Result<(), Error> {
        if self.run()?.is_some_and(|run| run.puller.is_none()) {
            let problem =
                "a Rollcage trainer has this run; use another --data or --namespace for a new one";
            return Err(Error::Unworkable(problem.into()));
        }
        let latest = self.get_or_default::<Backlog>(key::BACKLOG)?.latest;
        let waiting = self.all::<Waiting>(key::ARRIVALS)?.into_iter().map(|group| group.body.key);
        waiting.chain(latest).try_for_each(|body| self.records.delete_body(&body))?;
        for TicketRecord { id, .. } in self.all(key::TICKETS)? {
            self.withdraw(&id)?;
        }
        for record in [key::RUN, key::COUNTS, key::BACKLOG] {
            self.records.delete(record)?;
        }
        let queues = [key::ARRIVALS, key::INBOXES, key::SOURCES, key::USED_KEYS, key::KEY_EXPIRIES];
        for prefix in
            [key::CLIENTS, key::SEEN, key::CURSORS, key::LANES, key::TICKETS].iter().chain(&queues)
        {
            self.delete_all(prefix)?;
        }
        self.replace_plan(None)
    }
}
