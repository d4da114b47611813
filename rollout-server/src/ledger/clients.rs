//! Atropos environments: their registrations, and the numbers that they throttle themselves by.

use std::collections::BTreeMap;

use rollcage_proto::GroupLimits;
use rollcage_proto::v1::{OutsideSource, Stage};
use serde::Serialize;

use super::Ledger;
use super::records::{Backlog, Client, Lane, Puller, RoundRecord, RunRecord, SourceRecord, key};
use super::registry::Standing;
use crate::{Error, planner};

const MAX_CLIENTS: usize = 16_384;
/// Atropos's default `max_batches_offpolicy`: with this many batches queued, an environment pauses.
const PAUSING_BATCHES: u64 = 3;
const LEAST_WEIGHT: f64 = 0.01;

pub(crate) enum Admission {
    /// With the number of earlier environments of its name.
    Admitted {
        id: u64,
        namesakes: usize,
        run: Puller,
    },
    Early,
    /// With the reason, which the environment logs as it keeps asking.
    Unwanted(String),
}

/// The answer to `/status-env`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub(crate) struct Throttle {
    pub(crate) current_step: u64,
    pub(crate) queue_size: u64,
    pub(crate) self_queue_size: u64,
    pub(crate) max_group_size: u64,
    pub(crate) env_weight: f64,
    pub(crate) unallocated_fraction: f64,
}

/// What the door needs to know of a run that our trainer has.
pub(crate) struct OwnRun {
    pub(crate) limits: GroupLimits,
    pub(crate) sources: Vec<OutsideSource>,
}

/// All that the Atropos routes read, as it was at one moment.
pub(crate) struct Outlook {
    /// The batch size, and the run as an Atropos trainer would have registered it.
    pub(crate) run: Option<(u32, Puller)>,
    pub(crate) own: Option<OwnRun>,
    pub(crate) queued_groups: u64,
    pub(crate) clients: BTreeMap<u64, (Client, Throttle)>,
    /// For an `env_id` that nobody has.
    pub(crate) stranger: Throttle,
}

impl Client {
    /// Atropos's default for "no preference" is a negative weight.
    pub(super) fn share_weight(&self) -> f64 {
        if self.weight > 0.0 { self.weight } else { 1.0 }
    }

    fn demand(&self) -> f64 {
        self.max_token_length.max(0) as f64 * self.weight.max(0.0)
    }
}

impl RunRecord {
    fn as_registered(&self) -> Puller {
        self.puller.clone().unwrap_or_else(|| Puller {
            wandb_group: self.id.clone(),
            wandb_project: "rollcage".into(),
            checkpoint_dir: String::new(),
            checkpoint_interval: 0,
            max_token_len: self.context_length.into(),
            num_steps: self.stage_end.try_into().unwrap_or(i64::MAX),
            step: self.head.as_ref().map_or(0, |head| head.step),
            started: self.head.is_some(),
        })
    }
}

impl OwnRun {
    /// The source of that name, or else the only one.
    pub(crate) fn source_for(&self, name: &str) -> Result<&OutsideSource, String> {
        match (self.sources.iter().find(|source| source.name == name), &self.sources[..]) {
            (Some(source), _) | (None, [source]) => Ok(source),
            (None, []) => Err(
                "the trainer's recipe takes nothing from outside; add an [envs.atropos] section"
                    .into(),
            ),
            (None, sources) => Err(format!(
                "the trainer's recipe has no source `{name}`; set --env.wandb_name to one of: {}",
                Vec::from_iter(sources.iter().map(|source| source.name.as_str())).join(", ")
            )),
        }
    }
}

impl Ledger<'_> {
    fn own_run(&self, run: &RunRecord) -> Result<Option<OwnRun>, Error> {
        let sources = self.plan()?.outside;
        Ok(run.puller.is_none().then(|| OwnRun { limits: run.limits(), sources }))
    }

    /// `client` needs no id or source.
    pub(crate) fn connect(&mut self, client: &Client) -> Result<Admission, Error> {
        let Some(run) = self.run()?.filter(|run| run.as_registered().started) else {
            return Ok(Admission::Early);
        };
        let earlier = self.all::<Client>(key::CLIENTS)?;
        if earlier.len() >= MAX_CLIENTS {
            return Err(Error::Invalid(format!(
                "{MAX_CLIENTS} environments have registered; start a new run"
            )));
        }
        let id = earlier.len() as u64;
        let source = match self.own_run(&run)?.as_ref().map(|own| own.source_for(&client.name)) {
            None => format!("#{id}"),
            Some(Ok(source)) => source.name.clone(),
            Some(Err(problem)) => return Ok(Admission::Unwanted(problem)),
        };
        // One that is too large for a batch finds that out from /info, and exits.
        if client.group_size <= run.batch_size {
            self.open_inbox(&source, client.group_size)?;
            self.mark_running(&source)?;
        }
        self.put(&key::numbered(key::CLIENTS, id), &Client { id, source, ..client.clone() })?;
        self.note_polls(&[id])?;
        self.replan()?;
        let namesakes = earlier.iter().filter(|other| other.name == client.name).count();
        let (mut run, Stage { goes_on, .. }) =
            (run.as_registered(), self.get_or_default(key::STAGE)?);
        // An environment may exit at this step, so the end of a stage must not pass for the run's.
        run.num_steps = if goes_on { i32::MAX.into() } else { run.num_steps };
        Ok(Admission::Admitted { id, namesakes, run })
    }

    /// Whether there is such an environment. Its queued groups stay.
    pub(crate) fn disconnect(&mut self, id: u64) -> Result<bool, Error> {
        let key = key::numbered(key::CLIENTS, id);
        let Some(client) = self.get::<Client>(&key)? else { return Ok(false) };
        self.put(&key, &Client { disconnected: true, ..client.clone() })?;
        if !self.live_clients()?.iter().any(|other| other.source == client.source) {
            self.records.delete(&key::of(key::SEEN, &client.source))?;
        }
        self.replan().map(|()| true)
    }

    /// These environments have polled, and so are alive.
    pub(crate) fn note_polls(&mut self, ids: &[u64]) -> Result<(), Error> {
        for &id in ids {
            let client = self.get::<Client>(&key::numbered(key::CLIENTS, id))?;
            if let Some(client) = client.filter(|client| !client.disconnected) {
                self.mark_running(&format!("#{id}"))?;
                self.mark_running(&client.source)?;
            }
        }
        Ok(())
    }

    pub(super) fn live_clients(&self) -> Result<Vec<Client>, Error> {
        let heard = self.records.keys(&key::of(key::SEEN, "#"), usize::MAX)?;
        let mut ids =
            Vec::from_iter(heard.iter().filter_map(|key| key.rsplit('#').next()?.parse().ok()));
        ids.sort_unstable();
        let clients =
            ids.into_iter().filter_map(|id| self.get(&key::numbered(key::CLIENTS, id)).transpose());
        let mut clients = clients.collect::<Result<Vec<Client>, _>>()?;
        clients.retain(|client| !client.disconnected);
        Ok(clients)
    }

    pub(crate) fn outlook(&self) -> Result<Outlook, Error> {
        let (run, backlog) = (self.run()?, self.get_or_default::<Backlog>(key::BACKLOG)?);
        let registered = run.as_ref().map(|run| (run.batch_size, run.as_registered()));
        let max_group_size = backlog.groups_by_size.keys().max().map_or(1, |&size| size.into());
        let stranger = Throttle {
            current_step: registered.as_ref().map_or(0, |(_, run)| run.step),
            queue_size: backlog.sequences() / max_group_size,
            self_queue_size: 0,
            max_group_size,
            env_weight: 1.0,
            unallocated_fraction: 1.0,
        };
        let (mut clients, mut own, mut queued_groups) = (BTreeMap::new(), None, 0);
        if let Some(run) = &run {
            own = self.own_run(run)?;
            queued_groups = self.get_or_default::<rollcage_proto::v1::Counts>(key::COUNTS)?.queued;
            let all = self.all::<Client>(key::CLIENTS)?;
            let throttles = match run.puller {
                Some(_) => self.throttles_for_puller(run, &all, stranger)?,
                None => self.throttles_by_quota(run, &all, stranger)?,
            };
            for (client, mut throttle) in all.into_iter().zip(throttles) {
                let inbox = self.inbox_of(&client)?;
                // Said a little early, so that what is in flight still finds room.
                let budget = self.settings.budget_bytes() / 10 * 9;
                if inbox.sequences >= u64::from(run.batch_size) && inbox.is_full(&backlog, budget) {
                    let pausing = (PAUSING_BATCHES * u64::from(run.batch_size))
                        .div_ceil(client.group_size.into());
                    throttle.queue_size = throttle.queue_size.max(pausing);
                    throttle.self_queue_size = throttle.self_queue_size.max(pausing);
                }
                clients.insert(client.id, (client, throttle));
            }
        }
        Ok(Outlook { run: registered, own, queued_groups, clients, stranger })
    }

    fn inbox_of(&self, client: &Client) -> Result<SourceRecord, Error> {
        self.get_or_default(&key::of(key::SOURCES, &client.source))
    }

    /// Atropos's own numbers, in which an environment sees the whole queue.
    fn throttles_for_puller(
        &self,
        run: &RunRecord,
        all: &[Client],
        common: Throttle,
    ) -> Result<Vec<Throttle>, Error> {
        let (live, largest) = (self.live_clients()?, common.max_group_size);
        let demand: f64 = live.iter().map(Client::demand).sum();
        let allocated: f64 = live.iter().map(|client| client.min_batch_allocation).sum();
        let inboxes =
            all.iter().map(|client| self.inbox_of(client)).collect::<Result<Vec<_>, _>>()?;
        let surplus = |(client, inbox): (&Client, &SourceRecord)| {
            let minimum = (client.min_batch_allocation * f64::from(run.batch_size)) as u64;
            let packed = inbox.sequences.next_multiple_of(largest);
            if largest > 1 { packed.saturating_sub(minimum) } else { 0 }
        };
        let surpluses: u64 = all.iter().zip(&inboxes).map(surplus).sum();
        let throttle = |(client, inbox): (&Client, &SourceRecord)| {
            let size = u64::from(inbox.group_size.max(client.group_size));
            let is_live = live.binary_search_by_key(&client.id, |client| client.id).is_ok();
            let demand = if is_live { demand } else { demand + client.demand() };
            Throttle {
                queue_size: (inbox.sequences + surpluses - surplus((client, inbox))) / size,
                self_queue_size: inbox.sequences / size,
                env_weight: if demand > 0.0 {
                    LEAST_WEIGHT.max(client.demand() / demand)
                } else {
                    1.0
                },
                unallocated_fraction: 1.0 - allocated.min(1.0),
                ..common
            }
        };
        Ok(all.iter().zip(&inboxes).map(throttle).collect())
    }

    /// Under our trainer a source sees only its own backlog, scaled up as if it were alone. With
    /// the others' in view, a quick source would pause the slow one that the batch is waiting for.
    fn throttles_by_quota(
        &self,
        run: &RunRecord,
        all: &[Client],
        common: Throttle,
    ) -> Result<Vec<Throttle>, Error> {
        let mut standings = self.standings(Some(run))?;
        standings.retain(Standing::gives_groups);
        let Stage { resting, .. } = self.get_or_default(key::STAGE)?;
        let shares = planner::shares(&Vec::from_iter(standings.iter().filter_map(|s| s.profile)));
        let mut uncut = self.all::<RoundRecord>(key::ROUNDS)?;
        uncut.retain(|record| record.pinned.is_none() && record.digest.is_none());
        let throttle = |client: &Client| {
            let lanes = uncut
                .iter()
                .map(|record| self.get_or_default(&key::lane(&record.round, &client.source)));
            let lanes = lanes.collect::<Result<Vec<Lane>, _>>()?;
            let placed: u64 = lanes.iter().map(|lane| u64::from(lane.filled)).sum();
            let (backlog, size) =
                (placed + self.inbox_of(client)?.sequences, u64::from(client.group_size));
            let share =
                standings.iter().position(|s| s.name == client.source).map_or(1.0, |at| shares[at]);
            let batch = u64::from(run.batch_size) / size;
            let mut queue_size = (backlog as f64 / share) as u64 / size;
            if resting.contains(&client.source) || self.is_paused(&client.source)? {
                queue_size =
                    queue_size.max(PAUSING_BATCHES * u64::from(run.batch_size).div_ceil(size));
            } else if let Some(wanting) = lanes.iter().position(|lane| lane.missing > 0) {
                // Rounding must never make a step that wants groups look full.
                queue_size = queue_size.min((batch * (wanting as u64 + 1)).saturating_sub(1));
            }
            let env_weight = share.max(LEAST_WEIGHT);
            Ok(Throttle {
                queue_size,
                self_queue_size: backlog / size,
                max_group_size: size,
                env_weight,
                ..common
            })
        };
        all.iter().map(throttle).collect()
    }
}
