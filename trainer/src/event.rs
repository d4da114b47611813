//! What a trainer tells of a run, as it goes and at its end.

use rollcage_telemetry::Metrics;

use crate::{Best, Decision, Evaluation};

#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// Training starts or resumes after this step.
    Started {
        step: u64,
    },
    Waiting(&'a str),
    /// A part of a round begins or resumes. Round 0 is the gate's first look.
    Began {
        round: u64,
        part: &'a str,
    },
    #[non_exhaustive]
    Stepped {
        step: u64,
        /// As far as it can be known.
        last_step: u64,
        metrics: &'a Metrics,
    },
    Evaluated(&'a Evaluation),
    Decided(&'a Decision),
}

/// Where a run stood at its last checkpoint.
#[derive(Clone, Debug, Default, serde::Serialize)]
#[non_exhaustive]
pub struct Summary {
    pub step: u64,
    pub updates: u64,
    pub interrupted: bool,
    pub first_evaluation: Option<Evaluation>,
    pub last_evaluation: Option<Evaluation>,
    pub best: Option<Best>,
    pub final_policy: Option<FinalPolicy>,
}

/// The best weights that the gate has kept.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct FinalPolicy {
    pub adapter: String,
    pub round: u64,
    pub score: f64,
    pub base_score: f64,
}
