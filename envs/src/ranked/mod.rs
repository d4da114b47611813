//! A judge compares a group's replies with each other, a few at a time.

#[cfg(test)]
mod tests;

use std::path::Path;
use std::sync::Arc;

use futures::future::join_all;
use rollcage_proto::FrozenModel;
use rollcage_proto::conversation::as_text;
use rollcage_proto::judge::{Card, MARK_OPENING, MAX_CHOICES, THINKING_PROMPT, Tournament};
use rollcage_proto::thinking::after_thinking;
use rollcage_proto::v1::prompt::Kind;
use tokio::sync::OnceCell;

use crate::LoadError;
use crate::data::{DataOptions, Purpose, Row};
use crate::judge::{Judge, JudgeOptions, Manner};
use crate::metrics::mean;
use crate::options::{OptionsError, Reader, section};
use crate::policy::Policy;
use crate::tasks::{Attempt, Grade, Reward, RewardOptions};

section! {
    struct Own {
        /// The folder of a run that trained a judge, or its export. With judge_url or judge_worker, it only says how to ask
        judge: Option<String> = None,
        /// Replies shown at a time; as in the judge's training, or else 4
        num_choices: Option<usize> = None,
        /// Replaces the instructions, for a judge that was not trained here. `{choices}` and `{marks}` are filled in
        judge_prompt: Option<String> = None,
        /// Such a judge thinks before its verdict
        judge_thinking_mode: bool = false,
    }
}

#[derive(Clone, Debug)]
struct Options {
    own: Own,
    judge: JudgeOptions,
}

pub(crate) fn read(reader: &mut Reader) -> Result<Arc<dyn RewardOptions>, OptionsError> {
    let own: Own = reader.read()?;
    let mut judge = JudgeOptions::read(reader)?;
    let is_count = own.num_choices.is_none_or(|count| (2..=MAX_CHOICES).contains(&count));
    reader.require("num_choices", is_count, "be from 2 to 26");
    let can_think = !(own.judge_thinking_mode && judge.judge_verdict_only);
    reader.require("judge_verdict_only", can_think, "be false when judge_thinking_mode is true");
    if let Some(folder) = own.judge.as_ref().filter(|_| !judge.has_address()) {
        reader.require("judge_model", !judge.has_model(), "be left out when judge is set");
        judge = judge.with_model(folder);
    }
    Ok(Arc::new(Options { own, judge }))
}

/// A run keeps it with its adapter.
fn card_in(folder: &Path) -> Result<Option<Card>, LoadError> {
    let places = [folder.to_owned(), folder.join("adapter")];
    places.iter().find_map(|place| Card::read(place).transpose()).transpose().map_err(LoadError)
}

fn no_judge(folder: &str) -> String {
    format!(
        "{folder} holds no judge; give the folder of a run of type pairwise_judgement, or its export. For any other model, set judge_model"
    )
}

impl RewardOptions for Options {
    fn load(&self) -> Result<Box<dyn Reward>, LoadError> {
        let folder = self.own.judge.as_ref().filter(|_| self.judge.has_address());
        let card = folder
            .map(|folder| card_in(folder.as_ref())?.ok_or_else(|| LoadError(no_judge(folder))));
        let manner = card.transpose()?.map(|card| self.trained_manner(card));
        Ok(Box::new(Ranked {
            options: self.clone(),
            judge: self.judge.load()?,
            manner: OnceCell::new_with(manner),
        }))
    }

    fn columns(&self) -> Option<&[&str]> {
        Some(&["reference"])
    }
}

impl Options {
    fn trained_manner(&self, card: Card) -> Manner {
        for (option, is_overruled) in [
            ("judge_prompt", self.own.judge_prompt.is_some()),
            ("judge_thinking_mode", self.own.judge_thinking_mode && !card.thinking_mode),
            ("judge_verdict_only", self.judge.judge_verdict_only && !card.verdict_only),
        ] {
            if is_overruled {
                tracing::warn!("{option} is not used, since this judge is asked as it was trained");
            }
        }
        Manner { card, is_own: true }
    }

    fn untrained_manner(&self) -> Manner {
        let usual = Card::default();
        let verdict_only = self.judge.judge_verdict_only;
        let card = Card {
            opening: self.own.judge_thinking_mode.then(|| THINKING_PROMPT.into()),
            instructions: self.own.judge_prompt.clone().or(usual.instructions),
            thinking_mode: self.own.judge_thinking_mode,
            verdict_only,
            reply_prefix: if verdict_only { MARK_OPENING.into() } else { String::new() },
            max_tokens: self.judge.judge_max_tokens.get(),
            eval_num_choices: 2,
            ..usual
        };
        Manner { card, is_own: false }
    }
}

struct Ranked {
    options: Options,
    judge: Judge,
    /// Learnt from the judge's server, once that is there.
    manner: OnceCell<Manner>,
}

/// What a row's `reference` says, be it text or messages.
fn reference(row: &Row) -> Result<Option<String>, LoadError> {
    match DataOptions::default().conversation(row)?.messages("reference")? {
        Some(messages) => Ok(messages.last().map(|last| last.content.clone())),
        None => row.text(&["reference"]),
    }
}

/// The row's question as a judge's training shows it: without any system message of the recipe's.
fn question(attempt: &Attempt) -> String {
    let data = DataOptions::default();
    let posed =
        attempt.sampled.as_ref().map_or(attempt.messages, |sampled| &sampled.opening.messages);
    let of_row =
        data.conversation(attempt.row).and_then(|reader| reader.prompt(Ok)).unwrap_or_default();
    let has_own_system = of_row.messages.first().is_some_and(|first| Some(first) == posed.first());
    let skipped =
        posed.iter().take_while(|message| message.role == "system" && !has_own_system).count();
    let question = as_text(&posed[skipped..], "user");
    match of_row.variables.get("tools") {
        Some(tools) => format!("tools: {tools}\n\n{question}"),
        None => question,
    }
}

/// What a held-out reply, or one that is scored alone, is judged against.
async fn rival(attempt: &Attempt<'_>) -> Result<String, String> {
    if let Some(reference) = reference(attempt.row).map_err(|error| error.0)? {
        return Ok(reference);
    }
    let (Some(sampled), Some(policy)) = (&attempt.sampled, &attempt.policy) else {
        return Err(
            "outside a run, a reply is judged against the row's `reference`; add that column"
                .into(),
        );
    };
    let answer =
        policy.untrained().generate(Kind::Chat(sampled.opening.clone()), sampled.sampling, 1).await;
    let mut response = answer
        .map_err(|status| format!("the untrained model gave no reply: {}", status.message()))?;
    Ok(after_thinking(&response.completions.pop().unwrap_or_default().text).into())
}

impl Ranked {
    async fn manner(&self, policy: Option<&Policy>) -> Result<&Manner, String> {
        let learn = || async {
            match (self.judge.served_card(policy).await?, &self.options.own.judge) {
                (Some(card), _) => Ok(self.options.trained_manner(card)),
                (None, Some(folder)) => Err(no_judge(folder)),
                (None, None) => Ok(self.options.untrained_manner()),
            }
        };
        self.manner.get_or_try_init(learn).await
    }

    /// How often each of `replies` wins, from 0 to 1.
    async fn rank(
        &self,
        attempt: &Attempt<'_>,
        replies: &[&str],
    ) -> Result<Vec<Result<f64, String>>, String> {
        let policy = attempt.policy.as_ref();
        let manner = self.manner(policy).await?;
        let choices =
            self.options.own.num_choices.unwrap_or(manner.card.choices_for(replies.len()));
        let tournament = Tournament::new(replies.len(), choices);
        if replies.iter().all(|reply| *reply == replies[0]) {
            return Ok(vec![Ok(tournament.chance()); replies.len()]);
        }
        let question = &question(attempt);
        let verdicts = join_all(tournament.showings().map(|shown| async move {
            let answers = Vec::from_iter(shown.iter().map(|&candidate| replies[candidate]));
            self.judge.compare(manner, question, &answers, policy).await
        }));
        let verdicts = verdicts.await;
        let scores = Vec::from_iter(
            (0..replies.len()).map(|candidate| tournament.score(candidate, &verdicts)),
        );
        // Replies that are the same differ only in the rivals that they met.
        let shared = |candidate: usize| {
            scores[candidate].map_err(String::clone)?;
            let same = (0..replies.len()).filter(|&other| replies[other] == replies[candidate]);
            Ok(mean(same.flat_map(|other| scores[other])))
        };
        Ok((0..replies.len()).map(shared).collect())
    }
}

#[tonic::async_trait]
impl Reward for Ranked {
    fn check(&self, row: &Row) -> Result<(), LoadError> {
        reference(row).map(drop)
    }

    fn frozen_model(&self) -> Option<FrozenModel> {
        self.judge.frozen_model()
    }

    async fn grade(&self, attempt: &Attempt<'_>) -> Result<Grade, String> {
        let rival = rival(attempt).await?;
        let chance =
            self.rank(attempt, &[after_thinking(attempt.reply), &rival]).await?.remove(0)?;
        let is_tie = (chance - 0.5).abs() < 1e-9;
        Ok(Grade::new(chance).with("win_rate", if is_tie { 0.5 } else { f64::from(chance > 0.5) }))
    }

    async fn grade_group(&self, attempts: &[Attempt<'_>]) -> Vec<Result<Grade, String>> {
        let is_training = |attempt: &Attempt| {
            attempt.sampled.as_ref().is_some_and(|it| it.purpose == Purpose::Training)
        };
        if attempts.len() < 2 || !is_training(&attempts[0]) {
            return join_all(attempts.iter().map(|attempt| self.grade(attempt))).await;
        }
        let replies = Vec::from_iter(attempts.iter().map(|attempt| after_thinking(attempt.reply)));
        match self.rank(&attempts[0], &replies).await {
            Ok(scores) => scores.into_iter().map(|score| score.map(Grade::new)).collect(),
            Err(why) => vec![Err(why); attempts.len()],
        }
    }
}
