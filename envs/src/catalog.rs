//! The types of environment, and their options.

use std::collections::BTreeMap;
use std::sync::Arc;

use rollcage_proto::v1::{self, Profile, TicketResult};
use serde_json::{Value, json};

use crate::environment::{Context, Environment};
use crate::{LoadError, pairwise_judgement, synthetic};

const KINDS: [&str; 2] = ["pairwise_judgement", "synthetic"];

#[derive(Debug, thiserror::Error)]
pub enum OptionsError {
    #[error("there is no environment type `{0}`; the types are {kinds}", kinds = KINDS.join(", "))]
    UnknownKind(String),
    #[error("{0}")]
    Malformed(#[from] serde_path_to_error::Error<serde_json::Error>),
    /// Starts with the option's name.
    #[error("{0}")]
    Invalid(String),
}

/// An environment's checked options. Holding them loads no data.
#[derive(Clone, Debug)]
pub struct EnvironmentOptions(Kind);

#[derive(Clone, Debug)]
enum Kind {
    PairwiseJudgement(Box<pairwise_judgement::Options>),
    Synthetic(synthetic::Options),
}

impl EnvironmentOptions {
    pub fn parse(kind: &str, options: &Value) -> Result<Self, OptionsError> {
        let kind = match kind {
            "pairwise_judgement" => {
                Kind::PairwiseJudgement(serde_path_to_error::deserialize(options)?)
            }
            "synthetic" => Kind::Synthetic(serde_path_to_error::deserialize(options)?),
            other => return Err(OptionsError::UnknownKind(other.into())),
        };
        let checked = match &kind {
            Kind::PairwiseJudgement(options) => options.validate(),
            Kind::Synthetic(options) => options.validate(),
        };
        checked.map(|()| Self(kind)).map_err(OptionsError::Invalid)
    }

    /// The registration of an environment called `name`, with every default written out.
    pub fn registration(&self, name: &str) -> v1::Environment {
        let (kind, mut options) = match &self.0 {
            Kind::PairwiseJudgement(options) => (KINDS[0], json!(options)),
            Kind::Synthetic(options) => (KINDS[1], json!(options)),
        };
        if let Value::Object(options) = &mut options {
            options.retain(|_, value| !value.is_null());
        }
        v1::Environment { name: name.into(), kind: kind.into(), options_json: options.to_string() }
    }

    /// `None` when there are no held-out items.
    pub fn steps_per_eval(&self) -> Option<u64> {
        match &self.0 {
            Kind::PairwiseJudgement(options) => options.steps_per_eval(),
            Kind::Synthetic(_) => None,
        }
    }

    /// The environment's own metrics for its results in one batch.
    pub fn training_metrics(&self, results: &[TicketResult]) -> BTreeMap<String, f64> {
        match &self.0 {
            Kind::PairwiseJudgement(options) => {
                pairwise_judgement::training_metrics(options, results)
            }
            Kind::Synthetic(_) => BTreeMap::new(),
        }
    }

    /// The environment's own metrics for its results in one evaluation.
    pub fn evaluation_metrics(&self, results: &[TicketResult]) -> BTreeMap<String, f64> {
        match &self.0 {
            Kind::PairwiseJudgement(options) => {
                pairwise_judgement::evaluation_metrics(options, results)
            }
            Kind::Synthetic(_) => BTreeMap::new(),
        }
    }

    /// Loads the data, to find its faults before anything slow starts.
    pub fn profile(&self, context_length: u32) -> Result<Profile, LoadError> {
        Ok(self.load(Context { seed: 0, context_length })?.profile())
    }

    pub(crate) fn load(&self, context: Context) -> Result<Arc<dyn Environment>, LoadError> {
        Ok(match self.0.clone() {
            Kind::PairwiseJudgement(options) => {
                Arc::new(pairwise_judgement::Judging::load(*options, context)?)
            }
            Kind::Synthetic(options) => Arc::new(synthetic::Synthetic { options, context }),
        })
    }
}
