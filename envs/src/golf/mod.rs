//! Prompt Golf: the policy writes a system prompt for a frozen target, and is rewarded for the
//! target's score on hidden inputs, less the prompt's length and any hidden text in it.
//!
//! - `task` reads a row, and `bank` has the built-in ones; `episode` plays one.
//! - `target` runs a prompt, on a model or the `mock`; `scorers` mark the outputs; `reward` sums up.

mod bank;
mod episode;
mod metrics;
mod mock;
mod options;
mod reward;
mod scorers;
mod target;
mod task;
#[cfg(test)]
mod tests;

use std::collections::HashSet;
use std::sync::Arc;

use futures::future::try_join_all;
use rollcage_proto::v1::prompt::Kind;
use rollcage_proto::v1::{Chat, Completion, Profile, Report, Sampling, Scored, TicketResult};
use rollcage_proto::{FrozenModel, derive_seed};
use serde_json::{Value, json};

use self::episode::Game;
use self::metrics::Observation;
use self::options::Options;
use self::target::Target;
use self::task::{Draw, Task};
use crate::LoadError;
use crate::context::Context;
use crate::data::{BUILT_IN, DataOptions, HeldOut, Items, Purpose, Row};
use crate::environment::{Blueprint, Environment, Scorer};
use crate::error::RolloutError;
use crate::messages::messages_json;
use crate::metrics::Metrics;
use crate::options::{OptionsError, Reader};
use crate::policy::Policy;
use crate::sampling::SamplingOptions;

pub(crate) fn read(reader: &mut Reader) -> Result<Arc<dyn Blueprint>, OptionsError> {
    Ok(Arc::new(Options::read(reader)?))
}

impl Blueprint for Options {
    fn load(
        &self,
        context: Context,
        held_out: &HeldOut,
    ) -> Result<Box<dyn Environment>, LoadError> {
        self.warn_of_mock();
        let rules = self.rules.clone();
        let task = move |row: Row| Task::new(&row, &rules);
        let tasks = Items::load(
            &self.data,
            context,
            held_out,
            &[(bank::NAME, &bank::tasks), (BUILT_IN, &bank::for_the_mock)],
            task,
        )?;
        let mut ids = HashSet::new();
        for list in [&tasks.training, &tasks.held_out] {
            for (row, Task { id, .. }) in list.rows.iter().zip(list.iter()) {
                if !ids.insert(id.clone()) {
                    return Err(row.error(format!(
                        "the task `{id}` is there twice; rename one, or hold out other tasks"
                    )));
                }
            }
        }
        Ok(Box::new(Golf { target: Target::new(self), options: self.clone(), context, tasks }))
    }

    fn data(&self) -> Option<&DataOptions> {
        Some(&self.data)
    }

    fn steps_per_eval(&self) -> Option<u64> {
        self.data
            .steps_per_eval()
            .or(self.rules.eval_trained_tasks.then_some(self.data.steps_per_eval.get()))
    }

    fn replies(&self) -> Option<&SamplingOptions> {
        Some(&self.replies)
    }

    fn metrics(&self, purpose: Purpose, results: &[TicketResult]) -> Metrics {
        metrics::metrics(purpose, results)
    }

    fn scorer(&self) -> Result<Box<dyn Scorer>, LoadError> {
        self.warn_of_mock();
        Ok(Box::new(self.clone()))
    }
}

/// An item is a task, with the `seed` that draws its examples.
#[tonic::async_trait]
impl Scorer for Options {
    async fn score(&self, item: &Row, completion: &str) -> Result<Value, LoadError> {
        let seed = item
            .text(&["seed"])?
            .map_or(Ok(0), |seed| seed.parse())
            .map_err(|_| item.error("`seed` must be a whole number"))?;
        let (task, target) = (Task::new(item, &self.rules)?, Target::new(self));
        let scored = async {
            let game = Game::new(task.draw(&self.rules, seed), self, &target, None).await?;
            game.settle(&format!(
                "{}{completion}",
                self.replies.reply_prefix.as_deref().unwrap_or_default()
            ))
            .await
        };
        Ok(scored.await.map_or_else(
            |why| json!({"reward": null, "error": why}),
            |played| json!(played.outcome),
        ))
    }
}

struct Golf {
    options: Options,
    context: Context,
    target: Target,
    tasks: Items<Task>,
}

impl Golf {
    fn evaluated_tasks(&self) -> usize {
        let [trained, held_out] = self.tasks.counts();
        held_out + if self.options.rules.eval_trained_tasks { trained } else { 0 }
    }

    /// The task, the seed of its examples, and whether it is held out.
    fn item(&self, purpose: Purpose, number: u64) -> Option<(Task, u64, bool)> {
        let (run_seed, rules, tasks) =
            (self.options.data.seed(self.context), &self.options.rules, &self.tasks);
        let (task, draw, is_held_out) = match purpose {
            Purpose::Training => (
                tasks.get(purpose, number)?,
                number / tasks.training.len() as u64 % rules.seeds_per_task,
                false,
            ),
            Purpose::Evaluation => {
                let at = (number / rules.eval_seeds_per_task) as usize;
                let task = match at.checked_sub(tasks.held_out.len()) {
                    Some(trained) => tasks.training.get(trained)?,
                    None => tasks.held_out.get(at)?,
                };
                (task, number % rules.eval_seeds_per_task, at < tasks.held_out.len())
            }
        };
        // JSON readers keep only 53 bits of a number.
        Some((task, derive_seed(purpose.adjective(), &[run_seed, draw]) >> 11, is_held_out))
    }

    fn draw<'a>(&self, task: &'a Task, seed: u64) -> Draw<'a> {
        task.draw(&self.options.rules, seed)
    }

    async fn roll_out(
        &self,
        purpose: Purpose,
        number: u64,
        mut policy: Policy,
    ) -> Result<Scored, RolloutError> {
        let (task, seed, is_held_out) =
            self.item(purpose, number).ok_or_else(RolloutError::missing_item)?;
        let (replies, workers) = (&self.options.replies, policy.clone());
        let game = Game::new(self.draw(&task, seed), &self.options, &self.target, Some(&workers))
            .await
            .map_err(RolloutError::Failed)?;
        let (members, logged) = if purpose == Purpose::Training {
            (replies.group_size, replies.logged_replies())
        } else {
            (1, 1)
        };
        let opening = Chat {
            messages: episode::opening(
                &game.draw,
                &self.options,
                self.target.id(),
                Some(game.baseline),
            ),
            template_kwargs_json: policy.template_kwargs([]),
            reply_prefix: replies.reply_prefix.clone().unwrap_or_default(),
        };
        let sampling = replies.sampling(purpose);
        let mut response = policy.generate(Kind::Chat(opening.clone()), &sampling, members).await?;
        let firsts = std::mem::take(&mut response.completions).into_iter().enumerate();
        let episodes = firsts.map(|(member, first)| {
            game.play(&opening, &response.prompt, first, &sampling, policy.fork(member))
        });
        let episodes = try_join_all(Vec::from_iter(episodes)).await?;
        let reference = match purpose {
            Purpose::Training => Default::default(),
            Purpose::Evaluation => game.with_description().await.map_err(RolloutError::Failed)?,
        };

        let mut seen = Observation { task: task.id.clone(), is_held_out, episodes: Vec::new() };
        let (mut scores, mut samples_json, mut fault) = (Vec::new(), Vec::new(), String::new());
        for (trajectory, played) in episodes {
            scores.push(played.as_ref().ok().map(|played| played.outcome.reward as f32));
            let mut row = json!({"task": task.id, "held_out": is_held_out});
            match played {
                Ok(played) => {
                    let mut figures = played.figures(trajectory.is_truncated());
                    figures.extend(reference.clone());
                    figures.iter().for_each(|(name, value)| row[name] = value.clone());
                    (row["prompt"], row["sample_generations"]) =
                        (played.prompt.into(), played.generations.into());
                    seen.episodes.push(figures);
                }
                Err(why) if scores.len() == members as usize && seen.episodes.is_empty() => {
                    return Err(RolloutError::Failed(why));
                }
                Err(why) => (row["error"], fault) = (why.as_str().into(), why),
            }
            samples_json.extend((scores.len() <= logged).then(|| row.to_string()));
            response
                .completions
                .push(Completion { trajectory: Some(trajectory), ..Default::default() });
        }
        let (group, report) = self.context.scored(response, &sampling, &scores);
        Ok(Scored {
            group: Some(group),
            report: Some(Report {
                observation_json: json!(seen).to_string(),
                samples_json,
                fault,
                is_uncounted: purpose == Purpose::Evaluation && !is_held_out,
                ..report
            }),
        })
    }
}

#[tonic::async_trait]
impl Environment for Golf {
    fn profile(&self) -> Profile {
        let (Options { replies, rules, .. }, mut sampling) =
            (&self.options, self.options.replies.sampling(Purpose::Training));
        if rules.turn_limit > 1 {
            sampling = Sampling { max_new_tokens: 0, ..sampling };
        }
        let evaluated = self.evaluated_tasks() * rules.eval_seeds_per_task as usize;
        replies.profile(self.context, &sampling, [self.tasks.training.len(), evaluated])
    }

    fn notes(&self) -> &[String] {
        &self.tasks.notes
    }

    fn frozen_models(&self) -> Vec<FrozenModel> {
        self.target.frozen_models(
            self.tasks
                .training
                .iter()
                .chain(self.tasks.held_out.iter())
                .any(|task| task.scorer.needs_judge()),
        )
    }

    fn preview(&self, purpose: Purpose, number: u64) -> Option<Value> {
        let (task, seed, _) = self.item(purpose, number)?;
        let (messages, mut item) = (
            episode::opening(&self.draw(&task, seed), &self.options, self.target.id(), None),
            task.item.clone(),
        );
        item["seed"] = seed.into();
        Some(
            json!({"messages": messages_json(&messages), "reply_prefix": self.options.replies.reply_prefix, "item": item}),
        )
    }

    fn held_out_prompt(&self, number: u64) -> Option<String> {
        Some(self.item(Purpose::Evaluation, number)?.0.id)
    }

    async fn train(&self, number: u64, policy: Policy) -> Result<Scored, RolloutError> {
        self.roll_out(Purpose::Training, number, policy).await
    }

    async fn evaluate(&self, item: u64, policy: Policy) -> Result<Report, RolloutError> {
        Ok(self.roll_out(Purpose::Evaluation, item, policy).await?.report.unwrap_or_default())
    }
}
