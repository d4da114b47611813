//! Loading a recipe, applying `--set`, and saying clearly what is wrong with it.

mod checks;
mod foreign_keys;
mod lone_environment;
mod outline;
mod phases;
mod schema;
mod text;
mod unknown_key;

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Result, anyhow};
use rollcage_envs::{EnvironmentOptions, OptionsError};
use rollcage_inference_worker::WorkerSettings;
use rollcage_model::{LoraSettings, ModelSettings};
use rollcage_proto::OUTSIDE_KIND;
use rollcage_proto::v1::OutsideSource;
use rollcage_rollout_server::{OutsideSettings, QueueSettings};
use rollcage_run_folder::ORIGIN;
use rollcage_trainer::{
    Course, DpoSettings, GateSettings, GrpoSettings, OptimizerSettings, PpoSettings,
    RefineSettings, TrainSettings,
};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use toml::{Table, Value};

pub(crate) use self::lone_environment::{demonstration, environment, trains_on_built_in_items};
use self::unknown_key::UnknownKey;

const BUILT_IN: [(&str, &str); 33] = [
    ("quickstart", include_str!("../../recipes/quickstart.toml")),
    ("quickstart-free", include_str!("../../recipes/quickstart-free.toml")),
    ("quickstart-full", include_str!("../../recipes/quickstart-full.toml")),
    ("math", include_str!("../../recipes/math.toml")),
    ("math-tool", include_str!("../../recipes/math-tool.toml")),
    ("code", include_str!("../../recipes/code.toml")),
    ("rubric", include_str!("../../recipes/rubric.toml")),
    ("command", include_str!("../../recipes/command.toml")),
    ("judge", include_str!("../../recipes/judge.toml")),
    ("ranked", include_str!("../../recipes/ranked.toml")),
    ("base-model", include_str!("../../recipes/base-model.toml")),
    ("aiw", include_str!("../../recipes/aiw.toml")),
    ("reasoning-gym", include_str!("../../recipes/reasoning-gym.toml")),
    ("textarena", include_str!("../../recipes/textarena.toml")),
    ("verifiers", include_str!("../../recipes/verifiers.toml")),
    ("mixed", include_str!("../../recipes/mixed.toml")),
    ("sft", include_str!("../../recipes/sft.toml")),
    ("sft-then-grpo", include_str!("../../recipes/sft-then-grpo.toml")),
    ("dpo", include_str!("../../recipes/dpo.toml")),
    ("distill", include_str!("../../recipes/distill.toml")),
    ("prompt-golf", include_str!("../../recipes/prompt-golf.toml")),
    ("prompt-golf-mock", include_str!("../../recipes/prompt-golf-mock.toml")),
    ("quickstart-ppo", include_str!("../../recipes/quickstart-ppo.toml")),
    ("refine", include_str!("../../recipes/refine.toml")),
    ("proof", include_str!("../../recipes/proof.toml")),
    ("proof-search", include_str!("../../recipes/proof-search.toml")),
    ("qwen-judge", include_str!("../../recipes/qwen-judge.toml")),
    ("qwen-math", include_str!("../../recipes/qwen-math.toml")),
    ("qwen-code", include_str!("../../recipes/qwen-code.toml")),
    ("qwen-8b-full", include_str!("../../recipes/qwen-8b-full.toml")),
    ("qwen-30b-full", include_str!("../../recipes/qwen-30b-full.toml")),
    ("bench-judge", include_str!("../../recipes/bench-judge.toml")),
    ("bench-reason", include_str!("../../recipes/bench-reason.toml")),
];

/// A checked recipe. It serialises with every default written out.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Recipe {
    /// Drives the adapter's start, the order of items and all sampling.
    #[serde(default)]
    pub(crate) seed: u64,
    /// The model that is trained.
    pub(crate) model: ModelSettings,
    /// The adapter's shape, unless `train.tuning` is `full`.
    #[serde(default)]
    pub(crate) lora: LoraSettings,
    /// The steps and their batches.
    #[serde(default)]
    pub(crate) train: TrainSettings,
    /// AdamW, after clipping by the global norm.
    #[serde(default)]
    optimizer: OptimizerSettings,
    /// The `grpo` objective and its variants.
    #[serde(default)]
    grpo: GrpoSettings,
    /// The `ppo` objective.
    #[serde(default)]
    ppo: PpoSettings,
    /// The `dpo` objective.
    #[serde(default)]
    dpo: DpoSettings,
    /// With this section, new weights are kept only if they hold up on the held-out items.
    gate: Option<GateSettings>,
    /// With this section, each round also learns from documents and from revised answers.
    refine: Option<RefineSettings>,
    /// Parts of the run, by name, in the order in which they run. Each may change the sections that
    /// it names.
    #[serde(default, skip_serializing_if = "Table::is_empty")]
    #[schemars(with = "BTreeMap<String, phases::Settings>")]
    phases: Table,
    /// Sampling, under `rollcage run` and `rollcage eval`.
    #[serde(default)]
    pub(crate) worker: WorkerSettings,
    /// The queue, under `rollcage run`.
    #[serde(default)]
    pub(crate) queue: QueueSettings,
    /// The environments, by name. The name is also the `type`, unless that is set.
    #[serde(default)]
    #[schemars(schema_with = "schema::environments")]
    envs: BTreeMap<String, Table>,
    #[serde(skip)]
    pub(crate) environments: BTreeMap<String, EnvironmentOptions>,
    #[serde(skip)]
    pub(crate) outside: Vec<OutsideSource>,
    #[serde(skip)]
    pub(crate) course: Course,
}

impl Recipe {
    /// `source` is a file or a built-in recipe's name; `overrides` are `KEY=VALUE`.
    pub(crate) fn load(source: &str, overrides: &[String]) -> Result<Self> {
        let mut table = text::table(source, &recipe_text(source)?)?;
        for assignment in overrides {
            phases::give_way(&mut table, assignment);
            text::set(&mut table, assignment)?;
        }
        parse::<Self>("", table.clone())?.resolve(&table)
    }

    /// `written` is the recipe with no default filled in.
    fn resolve(mut self, written: &Table) -> Result<Self> {
        self.lora
            .validate()
            .and(self.queue.validate())
            .and(self.gate.as_ref().map_or(Ok(()), GateSettings::validate))
            .and(self.refine.as_ref().map_or(Ok(()), RefineSettings::validate))
            .map_err(anyhow::Error::msg)?;
        for (name, table) in &mut self.envs {
            if kind(name, table) == OUTSIDE_KIND {
                self.outside.push(resolve_outside(name, table)?);
            } else {
                self.environments.insert(name.clone(), resolve_environment(name, table)?);
            }
        }
        self.resolve_course(written)?;
        Ok(self)
    }

    /// The first key that differs from `other` and that a run's queue or checkpoints depend on.
    pub(crate) fn first_conflict(&self, other: &Self) -> Result<Option<String>> {
        const FIXED: [&str; 11] = [
            "seed",
            "model.name",
            "model.adapter",
            "model.chat_template",
            "model.quantize",
            "gate.every",
            "lora.",
            "train.tuning",
            "train.batch_size",
            "train.max_staleness",
            "envs.",
        ];
        // These options of an environment change no ticket's item.
        const FREE: [&str; 7] = [
            ".steps_per_eval",
            ".max_prompt_tokens",
            ".eval_all_rotations",
            ".python",
            ".processes",
            ".max_episodes",
            ".timeout_seconds",
        ];
        let (mut ours, mut theirs) = (BTreeMap::new(), BTreeMap::new());
        flatten("", Value::try_from(self)?, &mut ours);
        flatten("", Value::try_from(other)?, &mut theirs);
        // These say what an unset key does. A stored recipe may list the modules of its model so.
        let usual = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"];
        let spelt_out = [
            ("lora.target_modules", Value::from(usual.to_vec())),
            ("model.quantize", "none".into()),
        ];
        for (key, value) in &spelt_out {
            for settings in [&mut ours, &mut theirs] {
                settings.retain(|own_key, own| (own_key.as_str(), &*own) != (*key, value));
            }
        }
        // A fork's first weights move with its folder.
        let is_origin = |settings: &BTreeMap<String, Value>, key: &str| {
            let path = settings.get(key).and_then(Value::as_str);
            key.starts_with("model.") && path.is_some_and(|path| Path::new(path).ends_with(ORIGIN))
        };
        // A run that held out its own training items can go on only without them.
        let ends_evaluation =
            |key: &String| key.ends_with(".eval_dataset") && !ours.contains_key(key);
        let conflicts = |key: &&String| {
            FIXED.iter().any(|fixed| key.starts_with(fixed))
                && !FREE.iter().any(|free| key.ends_with(free))
                && !ends_evaluation(key)
                && ![&ours, &theirs].into_iter().all(|settings| is_origin(settings, key))
                && ours.get(*key) != theirs.get(*key)
        };
        let conflict = ours.keys().chain(theirs.keys()).find(conflicts).cloned();
        Ok(conflict.or_else(|| phases::first_conflict(&self.course, &other.course)))
    }
}

fn recipe_text(source: &str) -> Result<String> {
    if let Some((_, text)) = BUILT_IN.iter().find(|(name, _)| *name == source)
        && !Path::new(source).is_file()
    {
        return Ok((*text).to_owned());
    }
    text::read(source).map_err(|error| {
        let problem = format!("cannot read the recipe `{source}`: {error}");
        if !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::IsADirectory) {
            return anyhow!(problem);
        }
        let names = BUILT_IN.map(|(name, _)| name).join(", ");
        anyhow!("{problem}; give a TOML file, or one of: {names}")
    })
}

/// `place` is where `table` is in the recipe, up to its last dot.
fn parse<T: DeserializeOwned>(place: &str, table: Table) -> Result<T> {
    serde_path_to_error::deserialize(table.clone()).map_err(|error| {
        let path = error.path().to_string();
        explain(&format!("{place}{path}"), error.inner().message(), inner_key(&table, &path))
    })
}

/// The first key with a value inside the section at `path`, if that is a section.
fn inner_key<'a>(table: &'a Table, path: &str) -> Option<&'a str> {
    let mut section = path.split('.').try_fold(table, |table, name| table.get(name)?.as_table())?;
    loop {
        match section.iter().next()? {
            (_, Value::Table(inner)) => section = inner,
            (name, _) => return Some(name),
        }
    }
}

fn kind(name: &str, table: &Table) -> String {
    table
        .get("type")
        .map_or(name.to_owned(), |kind| kind.as_str().map_or(kind.to_string(), Into::into))
}

fn resolve_outside(name: &str, table: &mut Table) -> Result<OutsideSource> {
    table.remove("type");
    let settings: OutsideSettings = parse(&format!("envs.{name}."), table.clone())?;
    *table = Table::from_iter([("type".to_owned(), OUTSIDE_KIND.into())]);
    table.extend(Table::try_from(settings)?);
    settings.source(name).map_err(|problem| anyhow!("envs.{name}.{problem}"))
}

/// Checks an `[envs.NAME]` section, and writes its defaults into it.
fn resolve_environment(name: &str, table: &mut Table) -> Result<EnvironmentOptions> {
    let kind = kind(name, table);
    table.remove("type");
    let options =
        EnvironmentOptions::parse(&kind, &serde_json::to_value(&table)?).map_err(|error| {
            match error {
                OptionsError::Malformed { key, problem } => {
                    explain(&format!("envs.{name}.{key}"), &problem, None)
                }
                OptionsError::Invalid(problem) => anyhow!("envs.{name}.{problem}"),
                OptionsError::UnknownKind { .. } => anyhow!("envs.{name}: {error}"),
            }
        })?;
    *table = Table::from_iter([("type".to_owned(), options.kind().into())]);
    table.extend(serde_json::from_str::<Table>(&options.registration(name).options_json)?);
    Ok(options)
}

fn flatten(key: &str, value: Value, into: &mut BTreeMap<String, Value>) {
    match value {
        Value::Table(table) => table
            .into_iter()
            .for_each(|(name, value)| flatten(&format!("{key}.{name}"), value, into)),
        leaf => drop(into.insert(key.trim_start_matches('.').to_owned(), leaf)),
    }
}

/// `message` is serde's, which lists the known keys after an unknown one.
fn explain(path: &str, message: &str, inner: Option<&str>) -> anyhow::Error {
    let path = path.trim_end_matches('.');
    if let Some(rest) = message.strip_prefix("missing field `") {
        let missing = format!("{path}.{}", rest.trim_end_matches('`'));
        return anyhow!("the recipe has no `{}`; add it", missing.trim_start_matches('.'));
    }
    let unknown = message.strip_prefix("unknown field `");
    let Some((name, known)) = unknown.and_then(|rest| rest.rsplit_once("`, expected ")) else {
        return anyhow!("{path}: {message}");
    };
    let known = known.split('`').skip(1).step_by(2).collect();
    let advice = UnknownKey { path, name, known, inner }.advice();
    anyhow!("the recipe has an unknown key `{path:.200}`; {advice}")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn quickstart(overrides: &[&str]) -> Result<Recipe> {
        Recipe::load("quickstart", &Vec::from_iter(overrides.iter().map(|&set| set.to_owned())))
    }

    #[test]
    fn every_shipped_recipe_is_built_in_and_survives_being_written_out() {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../recipes");
        assert_eq!(std::fs::read_dir(folder).unwrap().count(), BUILT_IN.len());
        for (name, _) in BUILT_IN {
            let written = toml::to_string(&Recipe::load(name, &[]).unwrap()).unwrap();
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, &written).unwrap();
            assert_eq!(
                toml::to_string(&Recipe::load(file.path().to_str().unwrap(), &[]).unwrap())
                    .unwrap(),
                written
            );
        }
    }

    #[test]
    fn mistakes_name_the_key_and_the_fix() {
        for (set, expected) in [
            ("train.step=3", "unknown key `train.step`; did you mean `steps`?"),
            ("Optimizer.learning_rate=1", "unknown key `Optimizer`; did you mean `optimizer`?"),
            (
                "envs.pairwise_judgement.groupsize=2",
                "`envs.pairwise_judgement.groupsize`; did you mean `group_size`?",
            ),
            (
                "envs.pairwise_judgement.group_size=1",
                "envs.pairwise_judgement.group_size must be from 2",
            ),
            ("envs.judge.group_size=2", "no environment type `judge`"),
            ("train.steps=many", "train.steps: invalid type"),
            ("model.device=tpu", "`tpu` is no device"),
            ("model.name=", "the recipe has no `model.name`"),
            ("lora.rank=4096", "use at most 1024"),
            ("grpo.correction=token_mask", "unless grpo.anchor is \"trainer\""),
            ("optimizer.learning_rate=nan", "optimizer.learning_rate must be"),
            ("train.tuning=all", "expected `lora` or `full`"),
            ("seed.x=1", "`seed` is a value"),
        ] {
            let message = format!("{:#}", quickstart(&[set]).unwrap_err());
            assert!(message.contains(expected), "{message}");
        }
    }

    #[test]
    fn a_run_may_be_extended_and_tuned_but_not_reshaped() {
        let conflict =
            |set| quickstart(&[set]).unwrap().first_conflict(&quickstart(&[]).unwrap()).unwrap();
        assert_eq!(conflict("train.steps=99"), None);
        assert_eq!(conflict("optimizer.learning_rate=1"), None);
        assert_eq!(conflict("lora.rank=2").unwrap(), "lora.rank");
        assert_eq!(
            conflict("envs.pairwise_judgement.eval_dataset=other").unwrap(),
            "envs.pairwise_judgement.eval_dataset"
        );
    }
}
