//! The stored format: what is kept under which key. Records are JSON; results are protobuf.

use std::collections::BTreeMap;

use rollcage_proto::v1::{
    Checkpoint, Counts, Environment, Plan, Profile, Round, TicketId, Version, Worker,
};
use serde::{Deserialize, Serialize};

use crate::store::Millis;

pub(super) const FORMAT: u32 = 1;

pub(super) mod key {
    use super::{Round, TicketId};

    pub(in crate::ledger) const FORMAT: &str = "format";
    pub(in crate::ledger) const RUN: &str = "run";
    pub(in crate::ledger) const ENVIRONMENTS: &str = "environment/";
    pub(in crate::ledger) const HOSTS: &str = "host/";
    pub(in crate::ledger) const WORKERS: &str = "worker/";
    pub(in crate::ledger) const ROUNDS: &str = "round/";
    pub(in crate::ledger) const HOLDS: &str = "hold/";

    pub(in crate::ledger) fn environment(name: &str) -> String {
        format!("{ENVIRONMENTS}{name}")
    }

    /// Numbers are padded, so that keys sort as the numbers do.
    fn round_name(round: &Round) -> String {
        format!("{:020}/{}", round.step, round.evaluated_digest.as_deref().unwrap_or("train"))
    }

    fn ticket_name(id: &TicketId) -> String {
        let round = id.round.clone().unwrap_or_default();
        format!("{}/{}/{:020}", round_name(&round), id.environment, id.number)
    }

    pub(in crate::ledger) fn round(round: &Round) -> String {
        format!("{ROUNDS}{}", round_name(round))
    }

    pub(in crate::ledger) fn tickets(round: &Round) -> String {
        format!("ticket/{}/", round_name(round))
    }

    pub(in crate::ledger) fn ticket(id: &TicketId) -> String {
        format!("ticket/{}", ticket_name(id))
    }

    pub(in crate::ledger) fn results(round: &Round) -> String {
        format!("result/{}/", round_name(round))
    }

    pub(in crate::ledger) fn result(id: &TicketId) -> String {
        format!("result/{}", ticket_name(id))
    }

    pub(in crate::ledger) fn hold(id: &TicketId) -> String {
        format!("{HOLDS}{}", ticket_name(id))
    }

    pub(in crate::ledger) fn open_tickets(environment: &str) -> String {
        format!("open/{environment}/")
    }

    /// Sorts in the order in which tickets are taken.
    pub(in crate::ledger) fn open(id: &TicketId) -> String {
        format!(
            "{}{}/{}",
            open_tickets(&id.environment),
            u8::from(!id.is_evaluation()),
            ticket_name(id)
        )
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct RunRecord {
    pub(super) id: String,
    pub(super) plan: Plan,
    pub(super) token: String,
    pub(super) head: Option<Version>,
    pub(super) committed: Option<Checkpoint>,
    pub(super) stage_end: u64,
    pub(super) last_opened_step: u64,
    /// The largest possible size of all uncommitted batches.
    pub(super) reserved_bytes: u64,
    pub(super) cursors: BTreeMap<String, Cursor>,
    pub(super) counts: Counts,
}

/// How far an environment has come.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Cursor {
    pub(super) next_number: u64,
    pub(super) planned_sequences: u64,
}

#[derive(Serialize, Deserialize)]
pub(super) struct EnvironmentRecord {
    pub(super) environment: Environment,
    pub(super) revision: u64,
    /// What a host made of it.
    pub(super) loaded: Option<Result<Profile, String>>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Presence<T> {
    pub(super) who: T,
    pub(super) seen: Millis,
}

pub(super) type HostRecord = Presence<String>;
pub(super) type WorkerRecord = Presence<Worker>;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct RoundRecord {
    pub(super) round: Round,
    /// The weights under test, in an evaluation.
    pub(super) pinned: Option<Version>,
    pub(super) lanes: BTreeMap<String, Lane>,
    pub(super) unsettled: u64,
    pub(super) groups: u64,
    pub(super) reserved_bytes: u64,
    /// Set when the batch is cut, after which nothing in the round changes.
    pub(super) digest: Option<String>,
}

/// One environment's part in a step.
#[derive(Serialize, Deserialize)]
pub(super) struct Lane {
    pub(super) profile: Profile,
    pub(super) replacements_left: u32,
}

#[derive(Serialize, Deserialize)]
pub(super) struct TicketRecord {
    pub(super) id: TicketId,
    /// Times taken, which numbers the holds.
    pub(super) holds: u32,
    pub(super) failures: u32,
    /// The digest of its result, once settled.
    pub(super) settled: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct HoldRecord {
    pub(super) id: TicketId,
    pub(super) number: u32,
    pub(super) renewed: Millis,
    pub(super) taken: Millis,
}
