//! The `proof_search` environment: each ticket is one search, and each rewarded piece a sample for PPO.

use std::collections::BTreeMap;
use std::sync::Arc;

use rollcage_proto::v1::prompt::Kind;
use rollcage_proto::v1::{
    Profile, Question, Report, Sampling, Scored, ScoredDataGroup, TicketResult, Tokens, Trajectory,
};
use rollcage_proto::{MAX_KEPT_TOKENS, derive_seed};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tonic::Code;

use super::problem::{self, Problem};
use super::search::{
    Author, Counts, Ending, Feedback, Mode, Piece, Rewarded, Search, SearchOptions,
};
use super::verifier::{VerifierOptions, Verifiers};
use crate::LoadError;
use crate::context::Context;
use crate::data::{BUILT_IN, DataOptions, HeldOut, Items, Purpose, Row};
use crate::environment::{Blueprint, Environment, Scorer};
use crate::error::RolloutError;
use crate::metrics::{Metrics, Seen, mean, named};
use crate::options::{OptionsError, Reader, section};
use crate::policy::Policy;

section! {
    struct Own {
        /// Searches of each problem in an evaluation, and in training unless `epochs` is set
        n_iter: u64 = 10,
        /// The temperature of replies, in evaluation too
        rollout_temperature: f32 = 0.8,
        /// Sample from this many of the likeliest tokens, at most 1024
        rollout_top_k: Option<u32> = None,
        /// Sample from the likeliest tokens that have this much probability
        rollout_top_p: Option<f32> = None,
        /// The problem and all that the model writes; its context wins if that is shorter
        max_token_length: u32 = 16384,
        /// A question to a person counts as an empty reply after this long
        feedback_timeout_seconds: u32 = 300,
        /// Report the share of searches that succeed within each of these numbers of tokens
        pass_at: Vec<u32> = vec![500, 5000],
    }
}

#[derive(Clone, Debug)]
struct Options {
    own: Own,
    search: SearchOptions,
    verifiers: VerifierOptions,
    data: DataOptions,
}

pub(crate) fn read_search(reader: &mut Reader) -> Result<Arc<dyn Blueprint>, OptionsError> {
    let (own, search) = (reader.read::<Own>()?, reader.read::<SearchOptions>()?);
    for (option, holds, rule) in [
        ("n_iter", (1..=100_000).contains(&own.n_iter), "be from 1 to 100000"),
        (
            "rollout_temperature",
            (1e-3..=100.0).contains(&own.rollout_temperature),
            "be from 0.001 to 100",
        ),
        (
            "rollout_top_k",
            own.rollout_top_k.is_none_or(|k| (1..=MAX_KEPT_TOKENS).contains(&k)),
            "be from 1 to 1024",
        ),
        (
            "rollout_top_p",
            own.rollout_top_p.is_none_or(|p| p > 0.0 && p <= 1.0),
            "be above 0 and at most 1",
        ),
        ("max_generations", (1..=10_000).contains(&search.max_generations), "be from 1 to 10000"),
        ("max_completion_depth", search.max_completion_depth > 0, "be at least 1"),
        ("max_new_tokens", search.max_new_tokens > 0, "be at least 1"),
        ("max_program_tokens", search.max_program_tokens > 0, "be at least 1"),
    ] {
        reader.require(option, holds, rule);
    }
    let data = DataOptions::read_with(reader, Some(&problem::COLUMNS), |defaults| {
        defaults.epochs = own.n_iter
    })?;
    Ok(Arc::new(Options { verifiers: VerifierOptions::read(reader)?, own, search, data }))
}

#[derive(Serialize, Deserialize)]
struct Observation {
    is_solved: bool,
    counts: Counts,
}

impl Blueprint for Options {
    fn load(
        &self,
        context: Context,
        held_out: &HeldOut,
    ) -> Result<Box<dyn Environment>, LoadError> {
        let verifiers = self.verifiers.load()?;
        let available = verifiers.clone();
        let read = move |row: Row| {
            let problem = Problem::new(&row)?;
            available.job(problem.language).map_err(LoadError)?;
            Ok((problem, row.to_item()))
        };
        let problems =
            Items::load(&self.data, context, held_out, &[(BUILT_IN, &problem::built_in)], read)?;
        Ok(Box::new(Searching { options: self.clone(), context, verifiers, problems }))
    }

    fn data(&self) -> Option<&DataOptions> {
        Some(&self.data)
    }

    fn objective(&self) -> Option<&'static str> {
        Some("ppo")
    }

    fn metrics(&self, purpose: Purpose, results: &[TicketResult]) -> Metrics {
        let seen = Seen::<Observation>::new(results).observations;
        let of = |value: &dyn Fn(&Observation) -> f64| mean(seen.iter().map(value));
        let mut metrics = vec![
            ("percent_correct".to_owned(), of(&|one| one.is_solved.into())),
            ("pieces".into(), of(&|one| one.counts.pieces.into())),
            ("search_tokens".into(), of(&|one| one.counts.tokens.into())),
            ("verifier_calls".into(), of(&|one| one.counts.verifier_calls.into())),
        ];
        let within = |&limit: &u32| {
            (
                format!("pass_at_{limit}"),
                of(&|one| (one.is_solved && one.counts.tokens <= limit).into()),
            )
        };
        metrics.extend(self.own.pass_at.iter().map(within));
        named(if purpose == Purpose::Training { "train" } else { "eval" }, metrics)
    }

    fn scorer(&self) -> Result<Box<dyn Scorer>, LoadError> {
        Ok(Box::new(self.verifiers.load()?))
    }
}

/// The verdict on a completion that goes on from the preamble.
#[tonic::async_trait]
impl Scorer for Arc<Verifiers> {
    async fn score(&self, item: &Row, completion: &str) -> Result<Value, LoadError> {
        Ok(
            match self
                .verdict(&Problem::new(item)?, completion.split("```").next().unwrap_or_default())
                .await
            {
                Ok(verdict) => {
                    json!({"reward": f64::from(verdict.is_solution()), "verdict": verdict.to_string()})
                }
                Err(why) => json!({"reward": null, "error": why}),
            },
        )
    }
}

/// The policy as a search's author. Ids are only ever added to, so branches share the workers' caches.
struct Model {
    policy: Policy,
    opening: String,
    /// The opening's ids, and their text as the worker decodes them, from the first piece on.
    prompt: Option<(Vec<u32>, String)>,
    sampling: Sampling,
    question: Question,
}

#[tonic::async_trait]
impl Author for Model {
    async fn write(
        &mut self,
        ids: &[u32],
        stops: &[&str],
        max_new_tokens: u32,
    ) -> Result<Piece, RolloutError> {
        let stop_strings = stops.iter().map(|&stop| stop.into()).collect();
        let sampling = Sampling { max_new_tokens, stop_strings, ..self.sampling.clone() };
        let prompt = match &self.prompt {
            Some((prompt, _)) => Kind::Tokens(Tokens { ids: [prompt, ids].concat() }),
            None => Kind::Text(self.opening.clone()),
        };
        let mut response = match self.policy.generate(prompt, &sampling, 1).await {
            Err(status) if status.code() == Code::OutOfRange && !ids.is_empty() => {
                return Ok(Piece { is_last: true, ..Default::default() });
            }
            answer => answer?,
        };
        if self.prompt.is_none() {
            self.prompt =
                Some((response.prompt.clone(), self.policy.decode(&response.prompt).await?));
        }
        let completion = response.completions.pop().unwrap_or_default();
        let (sampled, is_last) =
            (completion.trajectory.unwrap_or_default(), completion.has_stop_token);
        // Alone, a piece's first token may decode without its space.
        let whole = self
            .policy
            .decode(
                &[&response.prompt, &sampled.tokens[..sampled.tokens.len() - usize::from(is_last)]]
                    .concat(),
            )
            .await?;
        let written = self.prompt.as_ref().and_then(|(_, text)| whole.strip_prefix(text));
        let written = written
            .ok_or_else(|| RolloutError::Failed("the problem's text decodes in two ways".into()))?;
        Ok(Piece { sampled, written: written.into(), is_last })
    }

    async fn ask(&mut self, context: String, step: String) -> Result<String, RolloutError> {
        self.question.number += 1;
        Ok(self.policy.ask(Question { context, step, ..self.question.clone() }).await?)
    }
}

struct Searching {
    options: Options,
    context: Context,
    verifiers: Arc<Verifiers>,
    problems: Items<(Problem, Value)>,
}

/// The text before the piece is its query, and carries no loss.
fn sample(Rewarded { before, sampled, reward, .. }: Rewarded) -> Trajectory {
    let mut trajectory = Trajectory { score: Some(reward), ..Default::default() };
    trajectory.append(&before, sampled);
    trajectory
}

impl Searching {
    fn sampling(&self) -> Sampling {
        let Own {
            rollout_temperature: temperature,
            rollout_top_k: top_k,
            rollout_top_p,
            max_token_length,
            ..
        } = self.options.own;
        Sampling {
            temperature,
            top_k,
            top_p: rollout_top_p.filter(|&p| p < 1.0),
            max_total_tokens: max_token_length,
            ..Default::default()
        }
    }

    /// With the number of searches of it that came before.
    fn problem(&self, purpose: Purpose, number: u64) -> Option<((Problem, Value), u64)> {
        let count = self.problems.counts()[usize::from(purpose == Purpose::Evaluation)] as u64;
        let index =
            if purpose == Purpose::Training { number } else { number.checked_rem(count)? };
        Some((self.problems.get(purpose, index)?, number / count))
    }

    async fn search(
        &self,
        purpose: Purpose,
        number: u64,
        policy: Policy,
    ) -> Result<Scored, RolloutError> {
        let ((ref problem, _), iteration) =
            self.problem(purpose, number).ok_or_else(RolloutError::missing_item)?;
        if self.verifiers.is_broken(problem).await.map_err(RolloutError::Failed)? {
            return Err(RolloutError::Skipped(format!(
                "the preamble or the statement of `{}` does not verify; mend it",
                problem.id
            )));
        }
        let (options, sampling) = (&self.options, self.sampling());
        let question = Question {
            timeout_seconds: options.own.feedback_timeout_seconds,
            ..Default::default()
        };
        let mut model = Model {
            policy,
            opening: problem.opening(),
            prompt: None,
            sampling: sampling.clone(),
            question,
        };
        let feedback =
            if purpose == Purpose::Training { options.search.feedback } else { Feedback::None };
        let mut search = Search::new(&options.search, problem, &self.verifiers, feedback);
        let ending = search
            .run(
                &mut model,
                derive_seed(purpose.adjective(), &[options.data.seed(self.context), number]),
            )
            .await?;

        let stem = String::from_iter(
            problem.id.chars().take(100).map(|c| if c.is_ascii_alphanumeric() { c } else { '_' }),
        );
        let mut files = BTreeMap::from([(
            format!("{stem}_{number}.dot"),
            search.tree.graphviz(|step| &step.text),
        )]);
        let outcome = match &ending {
            Ending::Solved(file) => {
                files.insert(
                    format!("proof_{stem}_{number}.{}", problem.language.extension()),
                    file.clone(),
                );
                "solved"
            }
            Ending::Budget => "budget",
            Ending::GaveUp => "gave_up",
        };
        let ([nodes, depth, width], is_solved) = (search.tree.size(), outcome == "solved");
        let rewards = Vec::from_iter(
            search.rewarded.iter().map(|piece| json!({"text": piece.text, "reward": piece.reward})),
        );
        let mut row = json!({"problem": problem.id, "iteration": iteration, "outcome": outcome});
        let more = json!({"verifier_seconds": search.verifier_seconds, "nodes": nodes, "depth": depth, "width": width, "rewards": rewards});
        [json!(search.counts), more]
            .iter()
            .filter_map(Value::as_object)
            .flatten()
            .for_each(|(name, value)| row[name] = value.clone());

        let prompt = model.prompt.unwrap_or_default().0;
        let report = Report {
            scores: vec![is_solved.into()],
            completions: 1,
            prompt_tokens: prompt.len() as u64,
            completion_tokens: search.counts.tokens.into(),
            observation_json: json!(Observation { is_solved, counts: search.counts }).to_string(),
            samples_json: vec![row.to_string()],
            files,
            ..Default::default()
        };
        let trajectories = Vec::from_iter(search.rewarded.into_iter().map(sample));
        let group = ScoredDataGroup {
            prompt,
            trajectories,
            temperature: sampling.temperature,
            ..Default::default()
        };
        Ok(Scored {
            group: Some(group).filter(|group| !group.trajectories.is_empty()),
            report: Some(report),
        })
    }
}

#[tonic::async_trait]
impl Environment for Searching {
    fn profile(&self) -> Profile {
        let ([training, held_out], search) = (self.problems.counts(), &self.options.search);
        // A piece is rewarded for its step, and again if it is on the solution's path.
        let max_trajectories = 2 * search.max_generations;
        let max_new_tokens = if search.mode == Mode::Tree {
            search.max_new_tokens
        } else {
            search.max_program_tokens
        };
        let path = Sampling { top_k: None, top_p: None, ..self.sampling() };
        let sizes = [Sampling { max_new_tokens, ..self.sampling() }, path]
            .map(|part| self.context.max_group_bytes(&part, max_trajectories));
        Profile {
            group_size: u32::from(training > 0),
            max_group_bytes: sizes.iter().sum(),
            training_items: training as u64,
            evaluation_items: held_out as u64 * self.options.own.n_iter,
            max_trajectories,
            ..Default::default()
        }
    }

    fn notes(&self) -> &[String] {
        &self.problems.notes
    }

    fn preview(&self, purpose: Purpose, number: u64) -> Option<Value> {
        self.problem(purpose, number)
            .map(|((problem, item), _)| json!({"text": problem.opening(), "item": item}))
    }

    async fn train(&self, number: u64, policy: Policy) -> Result<Scored, RolloutError> {
        self.search(Purpose::Training, number, policy).await
    }

    async fn evaluate(&self, item: u64, policy: Policy) -> Result<Report, RolloutError> {
        Ok(self.search(Purpose::Evaluation, item, policy).await?.report.unwrap_or_default())
    }
}
