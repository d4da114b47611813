//! Any type's environment, with the options that all types have applied to it.

use std::sync::OnceLock;

use rollcage_proto::errand::FINGERPRINT;
use rollcage_proto::fit_routes;
use rollcage_proto::v1::{Errand, Profile, Report, Scored};
use rollcage_proto::{FrozenModel, derive_seed, weights};
use serde_json::Value;

use super::Share;
use crate::context::Context;
use crate::data::{Purpose, normalised};
use crate::environment::{Environment, held_out_digest};
use crate::error::RolloutError;
use crate::policy::Policy;
use crate::records::{self, Records};
use crate::{EnvironmentOptions, LoadError};

pub(super) struct Loaded {
    pub(super) inner: Box<dyn Environment>,
    pub(super) options: EnvironmentOptions,
    pub(super) records: Records,
    pub(super) context: Context,
    pub(super) held_out_digest: OnceLock<String>,
    pub(super) code_digest: String,
}

impl Loaded {
    fn logged(&self, policy: &Policy, purpose: Purpose, number: u64) -> Policy {
        let name = || format!("{} {} item {number}", self.options.kind, purpose.adjective());
        policy.clone().logged_as(self.options.records.full_debug.then(name))
    }
}

#[tonic::async_trait]
impl Environment for Loaded {
    fn profile(&self) -> Profile {
        let (Share { weight, min_batch_allocation }, own) =
            (&self.options.share, self.inner.profile());
        let epochs = self.options.blueprint.data().map_or(0, |data| data.epochs);
        let is_taught = self.options.teacher.is_some();
        Profile {
            weight: *weight,
            min_batch_allocation: *min_batch_allocation,
            max_groups: own.training_items.saturating_mul(epochs),
            // Each token's advantage takes less room than all else about it.
            max_group_bytes: own.max_group_bytes * if is_taught { 2 } else { 1 }
                + self.context.routes_bytes(&own),
            drop_flat_groups: own.drop_flat_groups && !is_taught,
            steps_per_eval: self.options.steps_per_eval().unwrap_or(0),
            eval_samples: self.options.eval_samples(),
            max_rest_epochs: self.options.max_rest_epochs(),
            ..own
        }
    }

    fn notes(&self) -> &[String] {
        self.inner.notes()
    }

    fn preview(&self, purpose: Purpose, number: u64) -> Option<Value> {
        self.inner.preview(purpose, number)
    }

    fn frozen_models(&self) -> Vec<FrozenModel> {
        let teacher = self.options.teacher.iter().map(|teacher| teacher.model.clone());
        teacher.chain(self.inner.frozen_models()).collect()
    }

    async fn start(&self) -> Result<(), LoadError> {
        self.inner.start().await
    }

    async fn try_reward(&self, reply: &str, ids: &[u32]) -> Result<Option<f64>, String> {
        self.inner.try_reward(reply, ids).await
    }

    async fn check(&self, policy: &Policy) -> Result<(), LoadError> {
        let longest = self.options.blueprint.longest_sequence().min(self.context.context_length);
        match &self.options.teacher {
            Some(teacher) => teacher.check(policy, longest).await,
            None => Ok(()),
        }
    }

    async fn train(&self, number: u64, policy: Policy) -> Result<Scored, RolloutError> {
        let mut scored =
            self.inner.train(number, self.logged(&policy, Purpose::Training, number)).await?;
        if let Some(teacher) = &self.options.teacher {
            teacher.mark(&mut scored, &policy).await?;
        }
        if let Some(group) = &mut scored.group {
            fit_routes(&mut group.trajectories, self.context.routes_bytes(&self.inner.profile()));
        }
        let is_dropped =
            self.profile().drop_flat_groups && scored.report.iter().all(Report::is_flat);
        if let Some(group) = scored.group.as_ref().filter(|_| !is_dropped)
            && let Err(error) = self.records.save_group(number, group)
        {
            tracing::warn!("cannot write to data_path_to_save_groups: {error}");
        }
        Ok(scored)
    }

    async fn evaluate(&self, number: u64, policy: Policy) -> Result<Report, RolloutError> {
        let item = number / u64::from(self.options.eval_samples().max(1));
        let (start, logged) = (records::now(), self.logged(&policy, Purpose::Evaluation, item));
        let mut scored = self.inner.evaluate_with_ids(item, logged).await?;
        // A greedy reply is no sample, so it says nothing of the divergence.
        let is_sampled = scored.group.as_ref().is_some_and(|group| group.temperature > 0.0);
        if let Some(teacher) = self.options.teacher.as_ref().filter(|_| is_sampled) {
            teacher.mark(&mut scored, &policy).await?;
        }
        let mut report = scored.report.unwrap_or_default();
        let digest = self.held_out_digest.get_or_init(|| held_out_digest(&*self.inner));
        report.held_out_digest.clone_from(digest);
        report.code_digest.clone_from(&self.code_digest);
        let prompt = self.inner.held_out_prompt(item);
        report.prompt_key = prompt.map(|prompt| derive_seed(&normalised(&prompt), &[]));
        self.records.note_time(&mut report, start);
        Ok(report)
    }

    async fn errand(
        &self,
        errand: &Errand,
        number: u64,
        policy: Policy,
    ) -> Result<Value, RolloutError> {
        if errand.name != FINGERPRINT {
            return self.inner.errand(errand, number, policy).await;
        }
        let items = (0..self.profile().evaluation_items)
            .map(|item| self.preview(Purpose::Evaluation, item));
        let digests =
            items.map(|item| weights::digest(item.unwrap_or_default().to_string().as_bytes()));
        Ok(weights::digest(String::from_iter(digests).as_bytes()).into())
    }
}
