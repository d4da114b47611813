//! Whose metrics go by bare names, such as `eval/percent_correct`. Each environment's always go by
//! `NAME/…` too. Environments come and go, and a bare name must mean one thing throughout a run.

use std::collections::BTreeSet;

use rollcage_proto::v1::Plan;
use rollcage_telemetry::Metrics;
use serde::{Deserialize, Serialize};

use crate::EnvironmentEntry;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Headline {
    /// The recipe's environments, or else the first that were registered.
    environments: BTreeSet<String>,
    /// Those of them in the first evaluation, over which `eval/reward` is the mean.
    evaluated: BTreeSet<String>,
}

impl Headline {
    /// Only the first call that finds an environment changes anything.
    pub(crate) fn settle(&mut self, plan: &Plan, entries: &[EnvironmentEntry]) {
        if self.environments.is_empty() {
            let outside = plan.outside.iter().map(|source| &source.name);
            self.environments = plan.environments.iter().chain(outside).cloned().collect();
        }
        if self.environments.is_empty() {
            self.environments =
                entries.iter().map(|entry| entry.environment.name.clone()).collect();
        }
    }

    /// Adds one environment's `own` metrics to `all`, under each of their names.
    pub(crate) fn add(&self, all: &mut Metrics, environment: &str, own: Metrics) {
        all.extend(own.iter().map(|(name, &value)| (format!("{environment}/{name}"), value)));
        if self.environments.iter().eq([environment]) {
            all.extend(own);
        }
    }

    /// The environments that the common held-out metrics cover, given those in an evaluation.
    pub(crate) fn evaluated<'a>(
        &mut self,
        present: impl Iterator<Item = &'a str>,
    ) -> &BTreeSet<String> {
        if self.evaluated.is_empty() {
            self.evaluated =
                present.filter(|name| self.environments.contains(*name)).map(Into::into).collect();
        }
        &self.evaluated
    }
}
