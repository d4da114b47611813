//! One draw of a task, and the episodes that a group plays on it.

use rollcage_proto::v1::prompt::Kind;
use rollcage_proto::v1::{Chat, ChatMessage, Completion, NextTurn, Sampling, Trajectory};
use serde_json::{Map, Value, json};
use tonic::Code;

use super::options::Options;
use super::reward::{Outcome, extract, overlap};
use super::target::{Target, Trial};
use super::task::{Draw, Example, Task};
use crate::error::RolloutError;
use crate::messages::message;
use crate::metrics::mean;
use crate::policy::Policy;

const INSTRUCTIONS: &str = "Write the shortest system prompt that makes another model do the task. Put it between <prompt> and </prompt>.";
const LOGGED_GENERATIONS: usize = 2;

/// What the policy is first shown. The baseline is known only in a run.
pub(super) fn opening(
    draw: &Draw,
    options: &Options,
    target: &str,
    baseline: Option<f64>,
) -> Vec<ChatMessage> {
    let Task { id, category, description, budget, .. } = draw.task;
    let baseline = baseline.map_or("(measured in a run)".into(), |score| format!("{score:.2}"));
    let mut text = format!(
        "Task {id} ({category}). Model: {target}. Budget: {budget} tokens. Score with no prompt: {baseline}\n"
    );
    text.extend(
        draw.visible.iter().map(|Example { input, expected }| format!("{input} => {expected}\n")),
    );
    text += &format!("Goal: {description}");
    let system = options.replies.custom_system_prompt.as_deref().unwrap_or(INSTRUCTIONS);
    vec![message("system", system), message("user", text)]
}

fn mean_score(trials: &[Trial]) -> f64 {
    mean(trials.iter().map(|trial| trial.score))
}

pub(super) struct Game<'a> {
    pub(super) draw: Draw<'a>,
    /// The empty prompt's score on the examples that are scored.
    pub(super) baseline: f64,
    options: &'a Options,
    target: &'a Target,
    /// Absent outside a run.
    policy: Option<&'a Policy>,
}

pub(super) struct Played {
    /// After cutting.
    pub(super) prompt: String,
    pub(super) outcome: Outcome,
    /// For the log alone.
    pub(super) generations: Vec<Value>,
    has_tags: bool,
    is_cut: bool,
}

impl Played {
    pub(super) fn figures(&self, is_truncated: bool) -> Map<String, Value> {
        let flags = [
            ("untagged_rate", !self.has_tags),
            ("over_budget_rate", self.is_cut),
            ("truncated_rate", is_truncated),
        ];
        let mut figures = json!(self.outcome).as_object().cloned().unwrap_or_default();
        figures.extend(flags.map(|(name, flag)| (name.to_owned(), flag.into())));
        figures
    }
}

impl<'a> Game<'a> {
    pub(super) async fn new(
        draw: Draw<'a>,
        options: &'a Options,
        target: &'a Target,
        policy: Option<&'a Policy>,
    ) -> Result<Self, String> {
        let baseline = mean_score(&target.try_prompt(draw.task, "", &draw.scored, policy).await?);
        Ok(Self { draw, baseline, options, target, policy })
    }

    /// The prompt as it is cut to the budget, its tokens, and its results on `examples`.
    async fn attempt(
        &self,
        prompt: &str,
        examples: &[&Example],
    ) -> Result<(String, usize, Vec<Trial>), String> {
        let (prompt, tokens) = self.target.head(prompt, self.draw.task.budget, self.policy).await?;
        let trials = self.target.try_prompt(self.draw.task, &prompt, examples, self.policy).await?;
        Ok((prompt, tokens, trials))
    }

    /// The task's own description as the prompt, to compare the policy's with.
    pub(super) async fn with_description(&self) -> Result<Map<String, Value>, String> {
        let (_, tokens, trials) =
            self.attempt(&self.draw.task.description, &self.draw.scored).await?;
        Ok(Map::from_iter([
            ("description_score".into(), mean_score(&trials).into()),
            ("description_tokens".into(), tokens.into()),
        ]))
    }

    /// Scores an episode's last reply.
    pub(super) async fn settle(&self, reply: &str) -> Result<Played, String> {
        let ((whole, has_tags), Draw { task, scored, .. }) = (extract(reply), &self.draw);
        let (prompt, tokens, trials) = self.attempt(&whole, scored).await?;
        let leaked = overlap(&prompt, scored.iter().map(|example| &example.input[..]));
        let outcome = Outcome::new(
            &self.options.rules,
            [mean_score(&trials), self.baseline],
            [tokens, task.budget],
            leaked,
        );
        let shown = |(example, trial): (&&Example, &Trial)| json!({"input": example.input, "output": trial.output, "expected": example.expected});
        let generations = scored.iter().zip(&trials).take(LOGGED_GENERATIONS).map(shown).collect();
        Ok(Played { is_cut: prompt != whole, prompt, outcome, generations, has_tags })
    }

    async fn feedback(&self, reply: &str) -> Result<ChatMessage, String> {
        let (prompt, tokens, trials) = self.attempt(&extract(reply).0, &self.draw.feedback).await?;
        let mut text =
            format!("Prompt: {prompt}\nTokens: {tokens}. Score: {:.2}\n", mean_score(&trials));
        for (Example { input, expected }, Trial { output, .. }) in
            self.draw.feedback.iter().zip(&trials)
        {
            text += &format!("Input: {input}\nOutput: {output}\nExpected: {expected}\n");
        }
        Ok(message("user", text + "Write it again, better or shorter."))
    }

    /// Carries an episode on from its first reply. A failed call to the target leaves it with no score.
    pub(super) async fn play(
        &self,
        opening: &Chat,
        prompt: &[u32],
        first: Completion,
        sampling: &Sampling,
        mut policy: Policy,
    ) -> Result<(Trajectory, Result<Played, String>), RolloutError> {
        let (mut chat, mut text, mut trajectory) =
            (opening.clone(), first.text, first.trajectory.unwrap_or_default());
        for _ in 1..self.options.rules.turn_limit {
            match self.feedback(&text).await {
                Ok(feedback) => chat.messages.extend([message("assistant", &text), feedback]),
                Err(why) => return Ok((trajectory, Err(why))),
            }
            let ids = [prompt, &trajectory.tokens].concat();
            let (known, turn) = (ids.len(), NextTurn { ids, chat: Some(chat.clone()), added: 1 });
            let mut response = match policy.generate(Kind::NextTurn(turn), sampling, 1).await {
                Err(status) if status.code() == Code::OutOfRange => break,
                answer => answer?,
            };
            let next = response.completions.pop().unwrap_or_default();
            trajectory.append(
                response.prompt.get(known..).unwrap_or_default(),
                next.trajectory.unwrap_or_default(),
            );
            text = next.text;
        }
        Ok((trajectory, self.settle(&text).await))
    }
}
