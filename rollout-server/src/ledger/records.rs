//! The stored format: what is kept under which key. Records are JSON. A body is a protobuf
//! `TicketResult`, or a group as Atropos's JSON when no Rollcage trainer has the run.

use std::collections::BTreeMap;

use rollcage_proto::v1::{
    Activity, Checkpoint, Environment, Profile, Question, Round, TicketId, Version, Worker,
};
use serde::{Deserialize, Serialize};

use crate::store::Millis;

/// Numbers are padded, so that keys sort as the numbers do.
pub(super) mod key {
    use rollcage_proto::Work;

    use super::{Round, TicketId};

    pub(crate) const FORMAT: &str = "format";
    /// Names the folder of weights that belongs to this store.
    pub(crate) const WEIGHT_STORE: &str = "weight-store";
    /// Where that folder was when a server last opened the store.
    pub(crate) const WEIGHT_PLACE: &str = "weight-place";
    /// Present once the run's removal has begun.
    pub(crate) const REMOVED: &str = "removed";
    pub(crate) const CLOCK: &str = "clock";
    /// Present from a write that found the store full until the next commit.
    pub(crate) const FULL: &str = "full";
    pub(crate) const RUN: &str = "run";
    pub(crate) const PLAN: &str = "plan";
    pub(crate) const STAGE: &str = "stage";
    pub(crate) const COUNTS: &str = "counts";
    pub(crate) const REVISION: &str = "revision";
    pub(crate) const BACKLOG: &str = "backlog";
    pub(crate) const ENVIRONMENTS: &str = "environment/";
    /// The recipe's environments, as its trainer last gave them.
    pub(crate) const OFFERED: &str = "offered";
    /// The latest changes in what hosts are told, and the number of the last.
    pub(crate) const EDITIONS: &str = "edition/";
    pub(crate) const LAST_EDITION: &str = "last-edition";
    pub(crate) const TRAINERS: &str = "trainer/";
    pub(crate) const ODD_HOSTS: &str = "odd-host/";
    pub(crate) const FAILING_HOSTS: &str = "failing-host/";
    pub(crate) const HOST_REPORTS: &str = "host-report/";
    /// Evaluations that somebody has asked for, and what came of the last of each.
    pub(crate) const WISHES: &str = "wish/";
    pub(crate) const GRANTED: &str = "granted/";
    pub(crate) const UNANSWERED: &str = "unanswered/";
    pub(crate) const PAUSED: &str = "paused/";
    pub(crate) const SEEN: &str = "seen/";
    pub(crate) const CURSORS: &str = "cursor/";
    pub(crate) const RESTS: &str = "rest/";
    pub(crate) const HOSTS: &str = "host/";
    pub(crate) const WORKERS: &str = "worker/";
    pub(crate) const CLIENTS: &str = "client/";
    pub(crate) const ROUNDS: &str = "round/";
    pub(crate) const LANES: &str = "lane/";
    pub(crate) const WANTED: &str = "wanted/";
    pub(crate) const TICKETS: &str = "ticket/";
    pub(crate) const OPEN: &str = "open/";
    pub(crate) const HOLDS: &str = "hold/";
    pub(crate) const SOURCES: &str = "source/";
    pub(crate) const INBOXES: &str = "inbox/";
    pub(crate) const ARRIVALS: &str = "arrival/";
    pub(crate) const LISTENERS: &str = "listener/";
    pub(crate) const QUESTIONS: &str = "question/";
    pub(crate) const REPLIES: &str = "reply/";
    pub(crate) const USED_KEYS: &str = "used-key/";
    pub(crate) const KEY_EXPIRIES: &str = "key-expiry/";

    /// The record of an environment or source, under one of the prefixes above.
    pub(crate) fn of(prefix: &str, name: &str) -> String {
        format!("{prefix}{name}")
    }

    /// For a name that may hold any text.
    pub(crate) fn hashed(prefix: &str, text: &str) -> String {
        of(prefix, &blake3::hash(text.as_bytes()).to_hex()[..32])
    }

    pub(crate) fn numbered(prefix: &str, number: u64) -> String {
        format!("{prefix}{number:020}")
    }

    /// What tells a round from the others of its step.
    pub(crate) fn digest_of(round: &Round) -> &str {
        round.evaluated_digest.as_deref().unwrap_or("train")
    }

    fn round_name(round: &Round) -> String {
        format!("{:020}/{}", round.step, digest_of(round))
    }

    fn ticket_name(id: &TicketId) -> String {
        let round = id.round.clone().unwrap_or_default();
        format!("{}/{}/{:020}", round_name(&round), id.environment, id.number)
    }

    pub(crate) fn round(round: &Round) -> String {
        of(ROUNDS, &round_name(round))
    }

    pub(crate) fn errand(round: &Round) -> String {
        of("errand/", &round_name(round))
    }

    /// A round's questions or replies.
    pub(crate) fn feedback_of(prefix: &str, round: &Round) -> String {
        format!("{prefix}{}/", round_name(round))
    }

    /// The text is part of it: a rollout that is run again may have other things to ask.
    pub(crate) fn feedback(prefix: &str, question: &super::Question) -> String {
        let ticket = ticket_name(&question.ticket.clone().unwrap_or_default());
        let place = format!("{prefix}{ticket}/{:010}/", question.number);
        hashed(&place, &format!("{}{}", question.context, question.step))
    }

    pub(crate) fn lanes(round: &Round) -> String {
        format!("{LANES}{}/", round_name(round))
    }

    pub(crate) fn lane(round: &Round, name: &str) -> String {
        of(&lanes(round), name)
    }

    pub(crate) fn wanted_from(name: &str) -> String {
        format!("{WANTED}{name}/")
    }

    pub(crate) fn wanted(round: &Round, name: &str) -> String {
        of(&wanted_from(name), &round_name(round))
    }

    pub(crate) fn tickets(round: &Round) -> String {
        format!("{TICKETS}{}/", round_name(round))
    }

    pub(crate) fn lane_tickets(round: &Round, name: &str) -> String {
        format!("{}{name}/", tickets(round))
    }

    pub(crate) fn ticket(id: &TicketId) -> String {
        of(TICKETS, &ticket_name(id))
    }

    pub(crate) fn hold(id: &TicketId) -> String {
        of(HOLDS, &ticket_name(id))
    }

    /// Sorts in the order in which tickets are taken.
    pub(crate) fn open(id: &TicketId) -> String {
        format!("{OPEN}{}/{}", u8::from(id.work() == Work::Training), ticket_name(id))
    }

    /// From the key of an open ticket or of a hold.
    pub(crate) fn environment_of(key: &str) -> &str {
        key.rsplit('/').nth(1).unwrap_or_default()
    }

    /// From the key of an open ticket, all that comes before its environment.
    pub(crate) fn round_prefix_of(key: &str) -> &str {
        let slash = key.rmatch_indices('/').nth(1);
        slash.map_or(key, |(at, _)| &key[..=at])
    }

    /// `place` is the item's among the environment's.
    pub(crate) fn rest(name: &str, place: u64) -> String {
        numbered(&format!("{RESTS}{name}/"), place)
    }

    pub(crate) fn inbox(source: &str) -> String {
        format!("{INBOXES}{source}/")
    }

    pub(crate) fn result_body(id: &TicketId) -> String {
        of("result/", &ticket_name(id))
    }

    pub(crate) fn group_body(number: u64) -> String {
        numbered("group/", number)
    }
}

/// Read by almost every operation, so nothing in it grows with the number of environments.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct RunRecord {
    pub(super) id: String,
    pub(super) token: String,
    /// Present when the trainer pulls its batches over the Atropos routes.
    pub(super) puller: Option<Puller>,
    /// Its fingerprint, if that is known.
    pub(super) model: Option<String>,
    pub(super) vocab_size: u32,
    pub(super) context_length: u32,
    pub(super) batch_size: u32,
    pub(super) max_staleness: u64,
    pub(super) head: Option<Version>,
    pub(super) committed: Option<Checkpoint>,
    pub(super) stage_end: u64,
    /// Where the trainer expects the run to end. 0 if it has not said.
    #[serde(default)]
    pub(super) last_step: u64,
    pub(super) last_opened_step: u64,
    /// The largest possible size of all uncommitted batches.
    pub(super) reserved_bytes: u64,
}

/// What an Atropos trainer registered, and how far it has come.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Puller {
    pub(crate) wandb_group: String,
    pub(crate) wandb_project: String,
    pub(crate) checkpoint_dir: String,
    pub(crate) checkpoint_interval: i64,
    pub(crate) max_token_len: i64,
    pub(crate) num_steps: i64,
    pub(crate) step: u64,
    /// Whether it has asked for a batch.
    pub(crate) started: bool,
}

/// Silence is not held against anyone for the time that no server was listening.
#[derive(Serialize, Deserialize)]
pub(super) struct Clock {
    pub(super) ticked: Millis,
    pub(super) listening_since: Millis,
    /// A server that is alive ticks again well within this time.
    pub(super) patience: Option<Millis>,
}

/// How far an environment has come.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Cursor {
    pub(super) next_number: u64,
    /// The sequences that it is owed.
    pub(super) credit: f64,
}

#[derive(Serialize, Deserialize)]
pub(super) struct EnvironmentRecord {
    pub(super) environment: Environment,
    pub(super) revision: u64,
    /// What a host made of it.
    pub(super) loaded: Option<Result<Profile, String>>,
    /// Of the data of the first host that loaded it.
    #[serde(default)]
    pub(super) data_digest: String,
    /// It has been registered or offered again, and no host with that data has been heard since.
    #[serde(default)]
    pub(super) may_change_data: bool,
    pub(super) proposal: Option<Proposal>,
}

impl EnvironmentRecord {
    pub(super) fn new(environment: Environment, revision: u64) -> Self {
        Self {
            environment,
            revision,
            loaded: None,
            data_digest: String::new(),
            may_change_data: false,
            proposal: None,
        }
    }
}

/// New options for an environment that is running.
#[derive(Serialize, Deserialize)]
pub(super) struct Proposal {
    pub(super) environment: Environment,
    pub(super) revision: u64,
    pub(super) problem: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Presence<T> {
    pub(super) who: T,
    pub(super) seen: Millis,
}

pub(super) type HostRecord = Presence<String>;
pub(super) type WorkerRecord = Presence<Worker>;

/// One change in what hosts are told.
#[derive(Serialize, Deserialize)]
pub(super) struct Edition {
    pub(super) subject: Subject,
    /// Tells it from another of the same number, made after the store went back to an old copy.
    pub(super) stamp: String,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Subject {
    /// By name.
    Environment(String),
    /// By URL.
    Worker(String),
    Everything,
}

/// What a host last said of itself.
#[derive(Serialize, Deserialize)]
pub(super) struct HostReport {
    pub(super) name: String,
    /// It has heard of the registrations up to this one. Absent if it does not load them all.
    pub(super) revision: Option<u64>,
    /// The revisions that it is loading.
    pub(super) loading: Vec<u64>,
    pub(super) capacity: u32,
    pub(super) activities: Vec<Activity>,
}

/// A host that cannot load one revision of an environment.
#[derive(PartialEq, Serialize, Deserialize)]
pub(super) struct LoadFailure {
    pub(super) host: String,
    pub(super) revision: u64,
    pub(super) error: String,
}

/// An Atropos environment that has registered.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Client {
    pub(crate) id: u64,
    pub(crate) name: String,
    /// The inbox that its groups go to.
    pub(crate) source: String,
    pub(crate) group_size: u32,
    pub(crate) weight: f64,
    pub(crate) min_batch_allocation: f64,
    pub(crate) max_token_length: i64,
    pub(crate) disconnected: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct RoundRecord {
    pub(super) round: Round,
    /// The weights of an evaluation or an errand.
    pub(super) pinned: Option<Version>,
    /// The groups that its lanes still want.
    pub(super) unsettled: u64,
    pub(super) groups: u64,
    pub(super) reserved_bytes: u64,
    /// Set when the batch is cut, after which nothing in the round changes.
    pub(super) digest: Option<String>,
}

/// One environment's part in a round.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Lane {
    pub(super) round: Round,
    pub(super) name: String,
    pub(super) profile: Profile,
    /// Filled from an inbox, not through tickets.
    pub(super) outside: bool,
    /// In sequences, since groups from outside may be of any size.
    pub(super) missing: u32,
    pub(super) filled: u32,
    pub(super) replacements_left: u32,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct TicketRecord {
    pub(super) id: TicketId,
    /// Times taken, which numbers the holds.
    pub(super) holds: u32,
    pub(super) failures: u32,
    pub(super) settled: Option<Body>,
    /// The resting items that were passed over to reach its own.
    #[serde(default)]
    pub(super) passed_over: u32,
    /// Once it has a group from an environment whose items rest: whether that is flat.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) is_flat: Option<bool>,
}

/// An item whose last group was flat.
#[derive(Serialize, Deserialize)]
pub(super) struct Rest {
    pub(super) epochs: u32,
    /// The number at which it comes up again.
    pub(super) until: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Body {
    pub(super) key: String,
    pub(super) digest: String,
}

#[derive(Serialize, Deserialize)]
pub(super) struct HoldRecord {
    pub(super) id: TicketId,
    pub(super) number: u32,
    pub(super) renewed: Millis,
    pub(super) taken: Millis,
}

#[derive(Serialize, Deserialize)]
pub(super) struct OpenQuestion {
    pub(super) question: Question,
    pub(super) deadline: Millis,
}

/// A group in an inbox.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Waiting {
    /// In order of arrival, over all sources.
    pub(super) number: u64,
    pub(super) source: String,
    pub(super) sequences: u32,
    pub(super) bytes: u64,
    pub(super) weights_step: u64,
    pub(super) body: Body,
}

/// What one inbox holds.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct SourceRecord {
    pub(super) sequences: u64,
    pub(super) bytes: u64,
    /// The largest that it has announced or sent.
    pub(super) group_size: u32,
}

/// What all inboxes hold.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Backlog {
    pub(super) next_number: u64,
    pub(super) sources: u64,
    pub(super) bytes: u64,
    pub(super) groups_by_size: BTreeMap<u32, u64>,
    /// The body that arrived last, which is kept to be shown.
    pub(super) latest: Option<String>,
    /// Whether that is all that it is kept for.
    pub(super) latest_is_spent: bool,
}

impl Backlog {
    pub(super) fn sequences(&self) -> u64 {
        self.groups_by_size.iter().map(|(&size, groups)| u64::from(size) * groups).sum()
    }
}
