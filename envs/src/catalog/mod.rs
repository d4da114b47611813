//! The types of environment, and the options that all of them have.

mod loaded;
mod measuring;
mod offline;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use rollcage_proto::judge::Card;
use rollcage_proto::v1::{self, Profile, TicketResult};
use rollcage_proto::{Coverage, FrozenModel};
use serde_json::{Map, Value};

use self::loaded::Loaded;
use self::offline::first_items;
use crate::context::Context;
use crate::data::{BUILT_IN, DataOptions, HeldOut, Purpose};
use crate::environment::{Blueprint, Environment};
use crate::metrics::mean;
use crate::options::{OptionHelp, OptionsError, Reader, section};
use crate::program::CommandLine;
use crate::records::RecordOptions;
use crate::tasks::{self, ReadReward};
use crate::teacher::Teacher;
use crate::{
    LoadError, agent, code, command, distill, dpo, golf, math, pairwise_judgement, proof, python,
    ranked, refine, rubric, sft, synthetic,
};

/// A type of environment.
#[derive(Clone, Copy, Debug)]
pub struct EnvironmentType {
    pub name: &'static str,
    pub summary: &'static str,
    read: Read,
}

#[derive(Clone, Copy, Debug)]
enum Read {
    Whole(fn(&mut Reader) -> Result<Arc<dyn Blueprint>, OptionsError>),
    /// Prompts from a data set, scored by this.
    Reward(ReadReward),
}

const TYPES: [EnvironmentType; 19] = [
    EnvironmentType {
        name: "pairwise_judgement",
        summary: "The policy picks the best of several answers",
        read: Read::Whole(pairwise_judgement::read),
    },
    EnvironmentType {
        name: "math",
        summary: "The final answer is checked, with Python as an optional tool",
        read: Read::Reward(math::read),
    },
    EnvironmentType {
        name: "code",
        summary: "The reply's program is tested in a sandbox",
        read: Read::Reward(code::read),
    },
    EnvironmentType {
        name: "rubric",
        summary: "A judge model scores the reply against a rubric",
        read: Read::Reward(rubric::read),
    },
    EnvironmentType {
        name: "ranked",
        summary: "A judge model compares a group's replies with each other",
        read: Read::Reward(ranked::read),
    },
    EnvironmentType {
        name: "python",
        summary: "Your reward functions score the group, as in TRL",
        read: Read::Reward(python::read),
    },
    EnvironmentType {
        name: "command",
        summary: "Your own program scores the reply",
        read: Read::Reward(command::read),
    },
    EnvironmentType {
        name: "agent",
        summary: "Your own agent plays each episode, through an OpenAI client",
        read: Read::Whole(agent::read),
    },
    EnvironmentType {
        name: "reasoning_gym",
        summary: "A task of reasoning-gym",
        read: Read::Reward(python::reasoning_gym::read),
    },
    EnvironmentType {
        name: "textarena",
        summary: "A game of TextArena, with self-play",
        read: Read::Whole(agent::read_textarena),
    },
    EnvironmentType {
        name: "verifiers",
        summary: "An environment of verifiers",
        read: Read::Whole(agent::read_verifiers),
    },
    EnvironmentType {
        name: "sft",
        summary: "Conversations to imitate",
        read: Read::Whole(sft::read),
    },
    EnvironmentType {
        name: "dpo",
        summary: "Pairs of a chosen and a rejected reply",
        read: Read::Whole(dpo::read),
    },
    EnvironmentType {
        name: "distill",
        summary: "A teacher rates each token of the policy's replies",
        read: Read::Whole(distill::read),
    },
    EnvironmentType {
        name: "prompt_golf",
        summary: "The policy writes the shortest prompt that steers a frozen model",
        read: Read::Whole(golf::read),
    },
    EnvironmentType {
        name: "refine",
        summary: "Tasks scored by type, with documents and revisions to distil",
        read: Read::Reward(refine::read),
    },
    EnvironmentType {
        name: "proof",
        summary: "Coq or Dafny checks the reply's proof",
        read: Read::Reward(proof::read_reward),
    },
    EnvironmentType {
        name: "proof_search",
        summary: "A tree search grows a proof, and each step is rewarded",
        read: Read::Whole(proof::read_search),
    },
    EnvironmentType {
        name: "synthetic",
        summary: "Random rewards, for measuring speed",
        read: Read::Whole(synthetic::read),
    },
];

/// The types that can be part of a sum of rewards.
fn rewards() -> impl Iterator<Item = (&'static str, ReadReward)> {
    TYPES.into_iter().filter_map(|kind| match kind.read {
        // A library can score only its own items.
        Read::Reward(read) if kind.name != "reasoning_gym" => Some((kind.name, read)),
        _ => None,
    })
}

section! {
    struct Share {
        /// Batches are shared among environments in proportion to this
        weight: f64 = 1.0,
        /// The least share of each batch that this environment gets, from 0 to 1
        min_batch_allocation: f64 = 0.0,
    }
}

impl EnvironmentType {
    pub fn all() -> &'static [Self] {
        &TYPES
    }

    pub fn named(name: &str) -> Result<Self, OptionsError> {
        let found = TYPES.into_iter().find(|kind| kind.name == name.replace('-', "_"));
        found.ok_or_else(|| OptionsError::UnknownKind {
            name: name.into(),
            known: TYPES.map(|kind| kind.name).join(", "),
        })
    }

    pub fn options(self) -> Vec<OptionHelp> {
        self.read_defaults().into_help()
    }

    /// The option that `key` is another name for, if it is.
    pub fn option_behind(self, key: &str) -> Option<String> {
        self.read_defaults().aliases.remove(key)
    }

    fn read_defaults(self) -> Reader {
        let mut reader = Reader::default();
        self.read(&mut reader).expect("the defaults are well formed");
        reader
    }

    fn read(self, reader: &mut Reader) -> Result<EnvironmentOptions, OptionsError> {
        let blueprint = match self.read {
            Read::Whole(read) => read(reader)?,
            Read::Reward(read) => tasks::read(self.name, read, &Vec::from_iter(rewards()), reader)?,
        };
        // Atropos's name for the weight, and its default for this type.
        reader.accept_alias("inference_weight", "weight");
        let min_batch_allocation = if self.name == "pairwise_judgement" { 0.1 } else { 0.0 };
        let share = reader.read_over(Share { min_batch_allocation, ..Share::default() })?;
        reader.require("weight", share.weight > 0.0, "be above 0");
        let is_share = (0.0..=1.0).contains(&share.min_batch_allocation);
        reader.require("min_batch_allocation", is_share, "be from 0 to 1");
        reader.refuse("total_steps", "set train.steps for the whole run");
        reader.refuse("batch_size", "set train.batch_size for the whole run");
        let rests = blueprint.replies().is_some_and(|replies| replies.max_rest_epochs > Some(0));
        let is_endless = blueprint.data().is_none_or(|data| data.epochs == 0);
        let rule = "be left out with `epochs`, which counts resting items too; set train.steps";
        reader.require("max_rest_epochs", !rests || is_endless, rule);
        let records = reader.read()?;
        let teacher = Teacher::read(reader, &*blueprint, self.name == "distill")?;
        Ok(EnvironmentOptions {
            kind: self.name,
            blueprint,
            share,
            records,
            teacher,
            resolved: Map::new(),
            names: Vec::new(),
        })
    }
}

/// An environment's checked options. Holding them loads no data.
#[derive(Clone, Debug)]
pub struct EnvironmentOptions {
    kind: &'static str,
    pub(crate) blueprint: Arc<dyn Blueprint>,
    share: Share,
    records: RecordOptions,
    teacher: Option<Teacher>,
    resolved: Map<String, Value>,
    /// Of all its options, set or not.
    names: Vec<&'static str>,
}

impl EnvironmentOptions {
    pub fn parse(kind: &str, options: &Value) -> Result<Self, OptionsError> {
        let mut reader = Reader::new(options)?;
        let options = EnvironmentType::named(kind)?.read(&mut reader)?;
        Ok(Self { names: reader.names(), resolved: reader.finish()?, ..options })
    }

    /// The registration of an environment called `name`, with every default written out.
    pub fn registration(&self, name: &str) -> v1::Environment {
        let options_json = Value::Object(self.resolved.clone()).to_string();
        v1::Environment { name: name.into(), kind: self.kind.into(), options_json }
    }

    /// `None` when there are no held-out items.
    pub fn steps_per_eval(&self) -> Option<u64> {
        self.blueprint.steps_per_eval()
    }

    /// As in a profile.
    fn eval_samples(&self) -> u32 {
        self.blueprint.replies().and_then(|replies| replies.eval_samples).unwrap_or(0)
    }

    fn max_rest_epochs(&self) -> u32 {
        self.blueprint.replies().and_then(|replies| replies.max_rest_epochs).unwrap_or(0)
    }

    pub fn kind(&self) -> &'static str {
        self.kind
    }

    /// The one objective that can train on its groups, if they are not replies to compare.
    pub fn objective(&self) -> Option<&'static str> {
        self.blueprint.objective()
    }

    /// Whether it needs items, and none are named.
    pub fn lacks_data(&self) -> bool {
        self.blueprint.data().is_some_and(DataOptions::is_empty)
    }

    pub fn has_eval_split(&self) -> bool {
        self.resolved.contains_key("eval_split")
    }

    /// Whether it gathers pairs to distil when it is sent on those errands.
    pub fn gathers_pairs(&self) -> bool {
        self.kind == "refine"
    }

    /// Whether it puts questions to a person.
    pub fn asks_for_feedback(&self) -> bool {
        self.resolved.get("feedback").is_some_and(|feedback| feedback == "human")
    }

    /// The options of each of its `extra_rewards`.
    fn extras(&self) -> impl Iterator<Item = &Map<String, Value>> {
        let extras = self.resolved.get("extra_rewards").and_then(Value::as_object);
        extras.into_iter().flat_map(Map::values).filter_map(Value::as_object)
    }

    /// What its extra rewards, and then it itself, have for `option`.
    fn values_of(&self, option: &'static str) -> impl Iterator<Item = &Value> {
        self.extras().filter_map(move |extra| extra.get(option)).chain(self.resolved.get(option))
    }

    /// Whether its rewards all come from the user's own code, which costs nothing to try.
    fn is_scored_by_own_code(&self) -> bool {
        let extras = self
            .extras()
            .map(|extra| extra.get("type").and_then(Value::as_str).unwrap_or_default());
        extras.chain([self.kind]).all(|kind| matches!(kind, "command" | "python"))
    }

    /// The files of the user's functions, and of each command's program or script. Not what they import.
    pub fn code_files(&self) -> Vec<PathBuf> {
        let listed = self.values_of("reward_funcs").filter_map(Value::as_array).flatten();
        let functions = listed.chain(self.values_of("function")).filter_map(Value::as_str);
        let scripts = self.values_of("command").filter_map(|command| {
            let command: CommandLine = serde_json::from_value(command.clone()).ok()?;
            command.words().into_iter().map(PathBuf::from).find(|word| word.is_file())
        });
        functions.filter_map(crate::bridge::file_of).map(Into::into).chain(scripts).collect()
    }

    /// Whether a group of its is some replies to one prompt, with a reward for each.
    pub fn has_scored_replies(&self) -> bool {
        self.objective().is_none()
            && !matches!(self.kind, "distill" | "prompt_golf" | "proof_search" | "synthetic")
    }

    /// How the policy is asked, if it is trained as a judge.
    pub fn judge_card(&self) -> Option<Card> {
        self.blueprint.judge_card()
    }

    /// The models that its rewards name as a `judge`, which must have been trained as one.
    pub fn trained_judges(&self) -> Vec<&str> {
        self.values_of("judge").filter_map(Value::as_str).collect()
    }

    /// Whether it asks the run's untrained model: as a judge, a rival, an opponent or a reference.
    pub fn uses_untrained_model(&self) -> bool {
        let rewards = self.extras().map(|extra| (extra.get("type").and_then(Value::as_str), extra));
        let asks = |(kind, options): (Option<&str>, &Map<String, Value>)| {
            let is_set = |name: &str| options.get(name).is_some_and(|value| !value.is_null());
            let is_untrained = |name: &str| options.get(name).is_some_and(|it| it == "untrained");
            match kind.unwrap_or_default() {
                "rubric" | "refine" => {
                    !["judge_url", "judge_model", "judge_worker"].into_iter().any(is_set)
                }
                "ranked" | "verifiers" => true,
                "dpo" => is_set("eval_dataset") || is_set("eval_split"),
                _ => is_untrained("opponent") || is_untrained("eval_opponent"),
            }
        };
        rewards.chain([(Some(self.kind), &self.resolved)]).any(asks)
    }

    /// Whether a group of its holds one reply and nothing else to learn from, so that GRPO cannot use it.
    pub fn has_lone_replies(&self) -> bool {
        self.teacher.is_none()
            && self.blueprint.replies().is_some_and(|replies| replies.group_size == 1)
    }

    /// How many of a step's groups have their samples logged.
    pub fn logged_groups(&self) -> usize {
        self.blueprint.replies().map_or(usize::MAX, |replies| replies.num_rollouts_to_keep)
    }

    /// The environment's own metrics for its results in one batch.
    pub fn training_metrics(&self, results: &[TicketResult]) -> BTreeMap<String, f64> {
        self.blueprint.metrics(Purpose::Training, results)
    }

    /// For one held-out reply, those of its metrics that are means over the items.
    pub fn item_scores(&self, result: &TicketResult) -> BTreeMap<String, f64> {
        self.blueprint.item_scores(result)
    }

    /// With several replies to each item, the mean of as many evaluations with one.
    fn evaluation_metrics(&self, results: &[TicketResult]) -> BTreeMap<String, f64> {
        let mut values = BTreeMap::<_, Vec<_>>::new();
        let samples = self.eval_samples().max(1) as usize;
        for sample in 0..samples {
            let own = Vec::from_iter(results.iter().skip(sample).step_by(samples).cloned());
            for (name, value) in self.blueprint.metrics(Purpose::Evaluation, &own) {
                values.entry(name).or_default().push(value);
            }
        }
        values.into_iter().map(|(name, values)| (name, mean(values))).collect()
    }

    /// The environment's own metrics for its results in one evaluation of `model_name`. They are
    /// also saved with the samples, where the options ask for that.
    pub fn record_evaluation(
        &self,
        model_name: &str,
        results: &[TicketResult],
    ) -> BTreeMap<String, f64> {
        let mut metrics = self.evaluation_metrics(results);
        Coverage::new(results).correct(&mut metrics);
        let parameters = self.blueprint.generation_parameters();
        if let Err(error) = self.records.save_evaluation(model_name, parameters, &metrics, results)
        {
            tracing::warn!("cannot write to data_dir_to_save_evals: {error}");
        }
        metrics
    }

    /// The most tokens in a prompt and its reply, if the options say.
    pub fn longest_sequence(&self) -> Option<u32> {
        Some(self.blueprint.longest_sequence()).filter(|&tokens| tokens < u32::MAX)
    }

    /// Loads the data, to find its faults before anything slow starts.
    pub fn inspect(
        &self,
        seed: u64,
        context_length: u32,
        held_out: &HeldOut,
    ) -> Result<Inspection, LoadError> {
        let environment = self.load(Context::new(seed, context_length), held_out)?;
        Ok(Inspection {
            profile: environment.profile(),
            frozen_models: environment.frozen_models(),
            notes: environment.notes().into(),
            first_items: first_items(&*environment, Inspection::ITEMS),
            longest_sequence: self.blueprint.longest_sequence().min(context_length),
        })
    }

    pub(crate) fn load(
        &self,
        context: Context,
        held_out: &HeldOut,
    ) -> Result<Arc<dyn Environment>, LoadError> {
        if self.lacks_data() {
            return Err(LoadError(format!(
                "train_dataset must be set for `{}`: a file, a folder, hf://datasets/OWNER/NAME or \"{BUILT_IN}\"",
                self.kind
            )));
        }
        let context = context.resting(self.max_rest_epochs() > 0);
        let (inner, records) = (self.blueprint.load(context, held_out)?, self.records.open()?);
        Ok(Arc::new(Loaded {
            inner,
            options: self.clone(),
            records,
            context,
            held_out_digest: OnceLock::new(),
            code_digest: self.code_digest(),
        }))
    }
}

impl HeldOut {
    /// Data that cannot be read here adds nothing. Its own environment says what is wrong with it.
    pub fn of<'a>(
        environments: impl IntoIterator<Item = &'a EnvironmentOptions>,
        seed: u64,
    ) -> Self {
        Self::of_data(&data_of(environments), seed)
    }

    /// For an environment that joins a run in which these are at work.
    pub(crate) fn after(environments: &[EnvironmentOptions], seed: u64) -> Self {
        Self::after_data(&data_of(environments), seed)
    }
}

fn data_of<'a>(
    environments: impl IntoIterator<Item = &'a EnvironmentOptions>,
) -> Vec<&'a DataOptions> {
    environments.into_iter().filter_map(|options| options.blueprint.data()).collect()
}

/// What an environment will ask of a run.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Inspection {
    pub profile: Profile,
    pub frozen_models: Vec<FrozenModel>,
    /// What the user should know about the data.
    pub notes: Vec<String>,
    /// As [`EnvironmentOptions::preview`] gives them.
    pub first_items: Vec<Value>,
    /// The most tokens in a prompt and its reply.
    pub longest_sequence: u32,
}

impl Inspection {
    const ITEMS: u64 = 100;
}
