//! The environments that take part in a run. They come and go while it lasts.

use std::collections::{BTreeMap, BTreeSet};

use rollcage_proto::judge::Card;
use rollcage_proto::v1::environment_status::State;
use rollcage_proto::v1::{EnvironmentStatus, Profile};

use crate::{EnvironmentEntry, TrainerConfig};

#[derive(Default)]
pub(crate) struct Roster {
    pub(crate) entries: Vec<EnvironmentEntry>,
    pub(crate) profiles: BTreeMap<String, Profile>,
    /// Those that somebody has asked to have evaluated.
    pub(crate) requested: Vec<String>,
    /// Environments, each with a host that has been reported to have other data for it.
    reported_hosts: BTreeSet<(String, String)>,
}

/// `None` if the environment takes no part yet.
fn entry(config: &TrainerConfig, status: EnvironmentStatus) -> Option<EnvironmentEntry> {
    let is_own = config.plan.environments.iter().any(|name| name == status.name());
    let is_outside = config.plan.outside.iter().any(|source| source.name == status.name());
    if !is_own && !is_outside && status.profile.is_none() {
        return None;
    }
    let can_answer = match status.state() {
        State::Running => true,
        State::Loading | State::Silent => is_own,
        _ => false,
    };
    let mut entry = (config.describe)(&config.base.name, status.environment?);
    let with_items = status.profile.filter(|profile| profile.evaluation_items > 0);
    let declared = with_items.map(|profile| profile.steps_per_eval).filter(|&steps| steps > 0);
    entry.steps_per_eval = entry.steps_per_eval.or(declared).filter(|_| can_answer);
    Some(entry)
}

impl Roster {
    /// `listed` is all that the rollout server knows.
    pub(crate) fn update(&mut self, config: &TrainerConfig, listed: Vec<EnvironmentStatus>) {
        for status in &listed {
            let name = status.name();
            for host in &status.hosts_with_other_data {
                if self.reported_hosts.insert((name.into(), host.clone())) {
                    tracing::warn!(
                        "{host} has other data for `{name}` than the run, and gets no tickets"
                    );
                }
            }
        }
        let requested = listed.iter().filter(|status| status.is_evaluation_requested);
        self.requested = requested.map(|status| status.name().into()).collect();
        let profile =
            |status: &EnvironmentStatus| Some((status.name().to_owned(), status.profile?));
        self.profiles = listed.iter().filter_map(profile).collect();
        self.entries = listed.into_iter().filter_map(|status| entry(config, status)).collect();
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.entries.iter().any(|entry| entry.environment.name == name)
    }

    /// How the weights are asked as a judge. Of several ways, it is the recipe's first.
    pub(crate) fn judge(&self, config: &TrainerConfig) -> Option<Card> {
        let own = config.environments.iter().find_map(|environment| {
            let current =
                self.entries.iter().find(|entry| entry.environment.name == environment.name);
            current.map_or_else(
                || (config.describe)(&config.base.name, environment.clone()).judge,
                |entry| entry.judge.clone(),
            )
        });
        let card = own.or_else(|| self.entries.iter().find_map(|entry| entry.judge.clone()))?;
        let chat_template_kwargs =
            serde_json::from_str(&config.plan.template_kwargs_json).unwrap_or_default();
        Some(Card { chat_template_kwargs, ..card })
    }

    /// The environments that can be evaluated, each with its steps between evaluations.
    pub(crate) fn evaluated(&self) -> Vec<(String, u64)> {
        let interval = |entry: &EnvironmentEntry| {
            Some((entry.environment.name.clone(), entry.steps_per_eval?))
        };
        self.entries.iter().filter_map(interval).collect()
    }
}
