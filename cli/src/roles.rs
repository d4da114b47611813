//! Building the roles from a recipe.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Error, Result, bail, ensure};
use rollcage_envs::{EnvironmentOptions, HeldOut, Inspection};
use rollcage_inference_worker::{InferenceWorker, WorkerSettings};
use rollcage_model::whole::Handover;
use rollcage_model::{Adapter, ModelFiles, Pointer, Tokenizer};
use rollcage_proto::FrozenModel;
use rollcage_proto::client::Server;
use rollcage_proto::judge::Card;
use rollcage_proto::v1::{Environment, Plan};
use rollcage_trainer::{EnvironmentEntry, Split};
use tokio::task::block_in_place;

use crate::adapters;
use crate::devices::Model;
use crate::recipe::Recipe;
use crate::served::Served;
use crate::terminal::Terminal;

pub(crate) fn fetch(name: &str, terminal: &Terminal) -> Result<ModelFiles> {
    let files = block_in_place(|| ModelFiles::fetch(name, terminal));
    terminal.end_progress();
    Ok(files?)
}

/// All that a worker needs besides the weights. It is quick to build, so its faults show first.
pub(crate) struct WorkerParts {
    pub(crate) tokenizer: Tokenizer,
    pub(crate) adapter: Option<Adapter>,
    /// See [`InferenceWorker::taking_from`].
    pub(crate) handover: Option<Handover>,
    judge: Option<Card>,
}

impl WorkerParts {
    pub(crate) fn new(files: &ModelFiles, served: &Served) -> Result<Self> {
        let adapter = served.lora().map(|folder| adapters::load(folder, files)).transpose()?;
        let tokenizer = served.tokenizer(files)?;
        if !tokenizer.has_template() && served.chat_template.is_none() {
            tracing::warn!(
                "this model has no chat template, so its prompts are plain text. If it is no base model, give its template in model.chat_template or --chat-template"
            );
        }
        Ok(Self { tokenizer, adapter, handover: None, judge: served.judge()? })
    }

    pub(crate) fn build(self, model: Model, server: Option<Server>) -> Result<InferenceWorker> {
        Ok(model
            .worker(self.tokenizer, self.adapter, server)?
            .judging_by(self.judge)
            .taking_from(self.handover))
    }
}

/// The worker of a model that an environment needs beside the policy, before its weights load.
pub(crate) struct FrozenParts {
    pub(crate) pool: String,
    pub(crate) served: Served,
    pub(crate) files: ModelFiles,
    pub(crate) worker: WorkerParts,
}

impl FrozenParts {
    /// `open` gets a model's files by its name.
    pub(crate) fn all(
        recipe: &Recipe,
        inspections: &[(&str, Inspection)],
        open: impl Fn(&str) -> Result<ModelFiles>,
    ) -> Result<Vec<Self>> {
        let judges = Vec::from_iter(
            recipe.environments.values().flat_map(EnvironmentOptions::trained_judges),
        );
        let parts = |model: &FrozenModel| {
            let served = Served::named(&model.name, model.adapter.as_deref())?;
            if judges.contains(&&model.name[..]) {
                require_judge(&model.name, &served)?;
            }
            let files = served.prepare(open(&served.base)?)?;
            let worker = WorkerParts::new(&files, &served)?;
            Ok(Self { pool: model.pool(), served, files, worker })
        };
        let models = BTreeSet::from_iter(
            inspections.iter().flat_map(|(_, inspection)| &inspection.frozen_models),
        );
        models.into_iter().map(parts).collect()
    }
}

fn require_judge(name: &str, served: &Served) -> Result<()> {
    ensure!(
        Path::new(name).is_dir(),
        "the judge {name} is not a folder; train one first, as with `rollcage run judge`, or name any other model in judge_model"
    );
    ensure!(
        served.judge()?.is_some(),
        "{name} was not trained as a judge; give a run of the type pairwise_judgement or its export, or name any other model in judge_model"
    );
    Ok(())
}

impl Recipe {
    /// Reads each environment's data, so that a fault in it shows before any model loads.
    pub(crate) fn inspect(
        &self,
        context_length: u32,
        held_out: &HeldOut,
    ) -> Result<Vec<(&str, Inspection)>> {
        self.environments
            .iter()
            .map(|(name, options)| {
                Ok((name.as_str(), options.inspect(self.seed, context_length, held_out)?))
            })
            .collect()
    }

    pub(crate) fn worker_settings(&self) -> WorkerSettings {
        let uses_untrained =
            self.environments.values().any(EnvironmentOptions::uses_untrained_model);
        let keeps_untrained =
            self.course.is_full() && self.worker.keep_untrained.unwrap_or(uses_untrained);
        WorkerSettings {
            device: self.worker.device.or(Some(self.model.device)),
            keep_untrained: keeps_untrained.then_some(true),
            ..self.worker
        }
    }

    /// The weights that training starts from, if they are not new ones.
    pub(crate) fn start(&self, files: &ModelFiles) -> Result<Option<Adapter>> {
        if let Some(folder) = self.model.adapter.as_deref().filter(|folder| Pointer::is_in(folder))
        {
            bail!(
                "{} holds a whole model's weights, and no adapter; fork its run with --from, or make a model of them with `rollcage export`, and give that as model.name",
                folder.display()
            );
        }
        if self.model.adapter.is_none() && !self.course.is_full() {
            self.lora.check_against(&files.architecture).map_err(Error::msg)?;
        }
        self.model.adapter.as_deref().map(|folder| adapters::load(folder, files)).transpose()
    }

    pub(crate) fn plan(&self, model: &Model, tokenizer: &Tokenizer) -> Plan {
        Plan {
            model: model.fingerprint().to_string(),
            vocab_size: model.architecture().vocab_size as u32,
            context_length: model.architecture().context_length as u32,
            route_bytes: model.architecture().routing.map_or(0, |it| it.encoded_len() as u32),
            chat_template: tokenizer.chosen_template_digest(),
            ..self.plan_for_any_model()
        }
    }

    pub(crate) fn plan_for_any_model(&self) -> Plan {
        Plan {
            seed: self.seed,
            batch_size: self.train.batch_size,
            max_staleness: self.train.max_staleness,
            environments: self.environments.keys().cloned().collect(),
            template_kwargs_json: serde_json::json!(self.model.chat_template_kwargs).to_string(),
            outside: self.outside.clone(),
            ..Default::default()
        }
    }

    pub(crate) fn registrations(&self) -> Vec<Environment> {
        self.environments.iter().map(|(name, options)| options.registration(name)).collect()
    }
}

/// An environment of a type that this build does not know has only what its host declares.
pub(crate) fn describe(model_name: &str, environment: Environment) -> EnvironmentEntry {
    let model_name = model_name.to_owned();
    let options = serde_json::from_str(&environment.options_json).unwrap_or_default();
    let options = EnvironmentOptions::parse(&environment.kind, &options).ok();
    let scorer = options.clone();
    EnvironmentEntry {
        environment,
        steps_per_eval: options.as_ref().and_then(EnvironmentOptions::steps_per_eval),
        is_split: options.as_ref().is_some_and(EnvironmentOptions::has_eval_split),
        gathers_pairs: options.as_ref().is_some_and(EnvironmentOptions::gathers_pairs),
        logged_groups: options.as_ref().map_or(usize::MAX, EnvironmentOptions::logged_groups),
        judge: options.as_ref().and_then(EnvironmentOptions::judge_card),
        measuring: options.as_ref().map(EnvironmentOptions::measuring).unwrap_or_default(),
        item_scores: Box::new(move |result| {
            scorer.as_ref().map(|options| options.item_scores(result)).unwrap_or_default()
        }),
        summarise: Box::new(move |split, results| match (&options, split) {
            (Some(options), Split::Train) => options.training_metrics(results),
            (Some(options), Split::Eval) => options.record_evaluation(&model_name, results),
            (None, _) => Default::default(),
        }),
    }
}
