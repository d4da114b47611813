//! The protocol between Rollcage's roles.
//!
//! - [`v1`] is generated from the `.proto` files, which document each message.
//! - [`ValidGroup`] is a group that passed the checks at the server's door. A [`Branch`] is part of an episode.
//! - [`Coverage`] says whether an evaluation scored enough of its items to have a score; [`statistics`] says how sure that is.
//! - [`conversation`] reads chat messages, as data sets and clients write them; [`thinking`] has the think tags.
//! - [`format`](mod@format) knows each model's way of writing its thinking and its tool calls.
//! - [`openai`] reads OpenAI's requests; [`judge`] says how a judge is asked.
//! - [`errand`] is what the trainer and an environment say to each other outside batches.
//! - [`client`] calls the two services, [`weights`] moves weights, and [`Downloads`] fetches them.

pub mod client;
pub mod conversation;
mod coverage;
mod downloads;
mod episode;
pub mod errand;
pub mod format;
mod group;
mod heartbeat;
pub mod judge;
pub mod openai;
mod routes;
pub mod statistics;
pub mod thinking;
pub mod weights;

#[allow(clippy::all, unreachable_pub, reason = "generated code")]
pub mod v1 {
    tonic::include_proto!("rollcage.v1");
}

pub use coverage::{Coverage, floor_of};
pub use downloads::Downloads;
pub use episode::Branch;
pub use group::{GroupLimits, InvalidGroup, ValidGroup};
pub use routes::{MAX_PROMPT_ROUTES, MAX_ROUTES_BYTES, RouteRoom, fit_routes};

/// The `.proto` files, compiled, for gRPC reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// The largest gRPC message that any role sends or accepts.
pub const MAX_MESSAGE_BYTES: usize = 256 << 20;

/// The most tokens that a top-k or top-p cut keeps. The kept set travels to the trainer with
/// every sampled token, so it has to be bounded.
pub const MAX_KEPT_TOKENS: u32 = 1024;

/// A step replaces an environment's flat and failed tickets until it has issued this many times its quota.
pub const MAX_QUOTA_MULTIPLE: u32 = 4;

/// The type of an environment that runs outside Rollcage.
pub const OUTSIDE_KIND: &str = "atropos";

/// In place of a digest, names the model with no adapter.
pub const BASE_WEIGHTS: &str = "base";

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// A model that is served beside the policy and never trained.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FrozenModel {
    /// A hub name, or the folder of a model, an adapter or a run.
    pub name: String,
    /// A PEFT folder.
    pub adapter: Option<std::path::PathBuf>,
}

impl FrozenModel {
    /// The name under which its workers join.
    pub fn pool(&self) -> String {
        match &self.adapter {
            Some(adapter) => format!("{}+{}", self.name, adapter.display()),
            None => self.name.clone(),
        }
    }
}

/// A 64-bit seed that depends on every one of `parts`, the same on all machines and releases.
pub fn derive_seed(label: &str, parts: &[u64]) -> u64 {
    let mut hasher = blake3::Hasher::new();
    for part in parts {
        hasher.update(&part.to_le_bytes());
    }
    let mut seed = [0; 8];
    hasher.update(label.as_bytes()).finalize_xof().fill(&mut seed);
    u64::from_le_bytes(seed)
}

impl v1::Checkpoint {
    pub fn step(&self) -> u64 {
        self.weights.as_ref().map_or(0, |weights| weights.step)
    }
}

impl v1::TicketResult {
    /// Absent when the ticket failed or was skipped.
    pub fn report(&self) -> Option<&v1::Report> {
        self.scored.as_ref()?.report.as_ref()
    }
}

/// The results of an evaluation, an item at a time.
pub fn by_item(results: &[v1::TicketResult]) -> impl Iterator<Item = &[v1::TicketResult]> + Clone {
    results.chunk_by(|a, b| a.number == b.number && a.environment == b.environment)
}

impl v1::Report {
    /// With nothing in it but the scores of those trajectories that have one.
    pub fn of_scores(trajectories: &[v1::Trajectory]) -> Self {
        let scored = trajectories.iter().filter_map(|t| Some((t.score?, t.score_remainder)));
        let (scores, mut score_remainders): (Vec<_>, Vec<_>) = scored.unzip();
        if score_remainders.iter().all(|&remainder| remainder == 0.0) {
            score_remainders.clear();
        }
        Self { scores, score_remainders, ..Default::default() }
    }

    /// The scores in full precision.
    pub fn rewards(&self) -> impl Iterator<Item = f64> + Clone {
        let remainders = self.score_remainders.iter().chain(std::iter::repeat(&0.0));
        self.scores.iter().zip(remainders).map(|(&score, remainder)| f64::from(score) + remainder)
    }

    pub fn is_flat(&self) -> bool {
        self.teacher.is_none() && group::are_equal(self.rewards())
    }
}

impl v1::Mark {
    /// `None` for a token so likely that its log-probability is much the same at any temperature.
    pub fn new(token: u32, logprob: f32) -> Option<Self> {
        (logprob < -1e-3).then_some(Self { token, logprob })
    }
}

impl v1::EnvironmentStatus {
    pub fn name(&self) -> &str {
        self.environment.as_ref().map_or("", |environment| &environment.name)
    }
}

/// What a round's tickets are for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    Training,
    Evaluation,
    Errand,
}

impl v1::Round {
    pub fn training(step: u64) -> Self {
        Self { step, ..Default::default() }
    }

    pub fn work(&self) -> Work {
        match self.evaluated_digest {
            None => Work::Training,
            Some(_) if self.is_errand => Work::Errand,
            Some(_) => Work::Evaluation,
        }
    }
}

impl v1::TicketId {
    pub fn work(&self) -> Work {
        self.round.as_ref().map_or(Work::Training, v1::Round::work)
    }
}
