//! Preference pairs for DPO. A group is the chosen reply and the rejected one, after one prompt.

use std::sync::Arc;

use futures::future::try_join;
use rollcage_proto::v1::{Profile, Report, Sampling, Scored, ScoredDataGroup, TicketResult};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::context::Context;
use crate::data::{
    BUILT_IN, BuiltIn, Conversation, DataOptions, HeldOut, Items, Purpose, Row, shared_turns,
};
use crate::environment::{Blueprint, Environment};
use crate::error::RolloutError;
use crate::messages::messages_json;
use crate::metrics::{Metrics, Seen, mean, named};
use crate::options::{OptionsError, Reader, section};
use crate::policy::Policy;
use crate::{LoadError, sft};

/// A margin of fewer nats is rounding.
const TIE: f64 = 1e-3;

section! {
    struct Own {
        /// A pair with more tokens, its prompt counted once, is skipped and counted
        max_token_length: u32 = 16384,
        /// Replaces the whole system message
        custom_system_prompt: Option<String> = None,
    }
}

#[derive(Clone, Debug)]
struct Options {
    own: Own,
    data: DataOptions,
}

pub(crate) fn read(reader: &mut Reader) -> Result<Arc<dyn Blueprint>, OptionsError> {
    let columns = ["prompt", "chosen", "rejected"];
    let data = DataOptions::read_with(reader, Some(&columns), |defaults| defaults.epochs = 1)?;
    Ok(Arc::new(Options { own: reader.read()?, data }))
}

/// How much more training has raised the chosen reply's log-probability than the rejected one's.
#[derive(Serialize, Deserialize)]
struct Observation {
    margin: f64,
}

impl Observation {
    fn score(&self) -> f64 {
        if self.margin.abs() < TIE { 0.5 } else { (self.margin > 0.0).into() }
    }
}

impl Blueprint for Options {
    fn load(
        &self,
        context: Context,
        held_out: &HeldOut,
    ) -> Result<Box<dyn Environment>, LoadError> {
        let options = self.clone();
        let read = move |row| options.item(&row);
        let items = Items::load(&self.data, context, held_out, &[(BUILT_IN, &built_in)], read)?;
        Ok(Box::new(Pairs { max_tokens: self.own.max_token_length, context, items }))
    }

    fn data(&self) -> Option<&DataOptions> {
        Some(&self.data)
    }

    fn objective(&self) -> Option<&'static str> {
        Some("dpo")
    }

    fn metrics(&self, purpose: Purpose, results: &[TicketResult]) -> Metrics {
        let Seen { observations, skipped, .. } = Seen::<Observation>::new(results);
        if purpose == Purpose::Training {
            return named("train", [("skipped_items", skipped)]);
        }
        let right: f64 = observations.iter().map(Observation::score).sum();
        named(
            "eval",
            [
                ("percent_correct", right / results.len() as f64),
                ("margin", mean(observations.iter().map(|seen| seen.margin))),
                ("skipped_items", skipped),
            ],
        )
    }
}

impl Options {
    fn item(&self, row: &Row) -> Result<[Conversation; 2], LoadError> {
        let system = self.own.custom_system_prompt.as_deref();
        Ok(self.data.conversation(row)?.preference()?.map(|side| side.with_system(system, None)))
    }
}

/// A helpful reply is preferred to a curt one.
fn built_in() -> BuiltIn {
    let BuiltIn { mut rows, held_out } = crate::tasks::questions();
    for row in &mut rows {
        let asked = row["prompt"].as_str().unwrap_or_default().to_owned();
        row["chosen"] = format!("You asked: \"{asked}\" I will look it up.").into();
        row["rejected"] = format!("You asked: \"{asked}\" Look it up yourself.").into();
    }
    BuiltIn { rows, held_out }
}

/// Two groups of one as one group. What their prompts do not share joins the replies, with no loss.
fn joined(sides: [ScoredDataGroup; 2]) -> ScoredDataGroup {
    let shared = sides[0].prompt.iter().zip(&sides[1].prompt).take_while(|(a, b)| a == b).count();
    let prompt = sides[0].prompt[..shared].to_vec();
    let mut trajectories = Vec::new();
    for (side, score) in sides.into_iter().zip([1.0, 0.0]) {
        let rest = &side.prompt[shared..];
        for mut reply in side.trajectories {
            let trained = (0..reply.tokens.len()).map(|at| reply.is_trained(at));
            reply.mask = rest.iter().map(|_| false).chain(trained).collect();
            reply.tokens.splice(..0, rest.iter().copied());
            reply.score = Some(score);
            trajectories.push(reply);
        }
    }
    ScoredDataGroup { prompt, trajectories, temperature: 1.0, ..Default::default() }
}

/// The chosen reply's log-probability, less the rejected one's.
async fn preference(pair: &ScoredDataGroup, policy: &Policy) -> Result<f64, RolloutError> {
    let mut difference = 0.0;
    let replies = pair.trajectories.iter().zip(policy.score(pair).await?);
    for ((reply, logprobs), sign) in replies.zip([1.0, -1.0]) {
        let trained = logprobs.into_iter().enumerate().filter(|(at, _)| reply.is_trained(*at));
        difference += sign * trained.map(|(_, logprob)| f64::from(logprob)).sum::<f64>();
    }
    Ok(difference)
}

struct Pairs {
    max_tokens: u32,
    context: Context,
    items: Items<[Conversation; 2]>,
}

impl Pairs {
    fn item(&self, purpose: Purpose, number: u64) -> Result<[Conversation; 2], RolloutError> {
        self.items.get(purpose, number).ok_or_else(RolloutError::missing_item)
    }

    async fn transcribe(
        &self,
        sides: &[Conversation; 2],
        policy: &Policy,
    ) -> Result<Scored, RolloutError> {
        let transcript = |side| policy.transcribe(policy.chat(side, None), Vec::new());
        let (chosen, rejected) = try_join(transcript(&sides[0]), transcript(&sides[1])).await?;
        sft::example(joined([chosen, rejected]), self.max_tokens)
    }
}

#[tonic::async_trait]
impl Environment for Pairs {
    fn profile(&self) -> Profile {
        let single = sft::profile(self.context, self.items.counts());
        Profile {
            group_size: 2 * single.group_size,
            max_group_bytes: self.context.max_group_bytes(&Sampling::default(), 2),
            ..single
        }
    }

    fn notes(&self) -> &[String] {
        &self.items.notes
    }

    fn preview(&self, purpose: Purpose, number: u64) -> Option<Value> {
        let [chosen, rejected] = self.items.get(purpose, number)?;
        let mut shown = chosen.preview();
        shown["rejected"] = messages_json(&rejected.messages);
        Some(shown)
    }

    fn held_out_item(&self, number: u64) -> Option<Value> {
        let sides = self.items.get(Purpose::Evaluation, number)?;
        Some(json!(sides.map(|side| side.with_system(Some(""), None).preview())))
    }

    fn held_out_prompt(&self, number: u64) -> Option<String> {
        let [chosen, rejected] = self.items.get(Purpose::Evaluation, number)?;
        Some(messages_json(shared_turns(&chosen.messages, &rejected.messages)).to_string())
    }

    async fn train(&self, number: u64, policy: Policy) -> Result<Scored, RolloutError> {
        self.transcribe(&self.item(Purpose::Training, number)?, &policy).await
    }

    async fn evaluate(&self, item: u64, policy: Policy) -> Result<Report, RolloutError> {
        let sides = self.item(Purpose::Evaluation, item)?;
        let Scored { group, report } = self.transcribe(&sides, &policy).await?;
        let pair = group.unwrap_or_default();
        let (now, before) =
            try_join(preference(&pair, &policy), preference(&pair, &policy.untrained())).await?;
        let seen = Observation { margin: now - before };
        let sample = json!({
            "question": sides[0].last_from("user"),
            "chosen": sides[0].last_from("assistant"),
            "rejected": sides[1].last_from("assistant"),
            "margin": seen.margin,
            "score": seen.score(),
        });
        Ok(Report {
            scores: vec![seen.score() as f32],
            observation_json: json!(seen).to_string(),
            samples_json: vec![sample.to_string()],
            ..report.unwrap_or_default()
        })
    }
}

#[cfg(test)]
mod tests {
    use rollcage_proto::v1::Trajectory;

    use super::*;
    use crate::EnvironmentOptions;
    use crate::testing::{file_of, load};

    #[test]
    fn every_common_shape_of_row_gives_the_same_pair() {
        let turns = |last: &str| {
            let roles = ["user", "assistant"].into_iter().cycle();
            let turn = |(text, role)| json!({"role": role, "content": text});
            Vec::from_iter(["q", "a", "r", last].into_iter().zip(roles).map(turn))
        };
        let (good, bad) = (turns("good"), turns("bad"));
        let told = |last| format!("\n\nHuman: q\n\nAssistant: a\n\nHuman: r\n\nAssistant: {last}");
        let file = file_of(json!([
            {"chosen": good, "rejected": bad},
            {"prompt": "q", "chosen": good, "rejected": bad},
            {"prompt": good[..3], "chosen": good[3..], "rejected": bad[3..]},
            {"prompt": good[..3], "chosen": "good", "rejected": ["bad", "worse"]},
            {"history": [["q", "a"]], "question": "r", "chosen": "good", "rejected": "bad"},
            {"chosen": told("good"), "rejected": told("bad")},
        ]));
        let (_, pairs) = load("dpo", json!({"train_dataset": file.path(), "shuffle": false}));
        let [mut good, mut bad] = [json!(good), json!(bad)];
        good[1]["weight"] = 0.into();
        bad[1]["weight"] = 0.into();
        assert_eq!(pairs.profile().max_groups, 6);
        for number in 0..6 {
            let shown = pairs.preview(Purpose::Training, number).unwrap();
            assert_eq!(shown, json!({"messages": good, "rejected": bad}), "row {number}");
        }
    }

    #[test]
    fn a_row_that_prefers_nothing_is_refused_with_its_place() {
        for (row, expected) in [
            (json!({"prompt": "q", "chosen": "a", "rejected": "a "}), "must differ"),
            (json!({"prompt": "q", "chosen": "a"}), "there is no `rejected`"),
            (json!({"chosen": "a", "rejected": "b"}), "there is no `prompt`"),
        ] {
            let file = file_of(json!([row]));
            let options = EnvironmentOptions::parse("dpo", &json!({"train_dataset": file.path()}));
            let error = options.unwrap().preview(1).unwrap_err().0;
            assert!(error.contains("item 1") && error.contains(expected), "{error}");
        }
    }

    #[test]
    fn what_the_prompts_do_not_share_carries_no_loss() {
        let side = |prompt: &[u32]| ScoredDataGroup {
            prompt: prompt.into(),
            trajectories: vec![Trajectory { tokens: vec![9], ..Default::default() }],
            ..Default::default()
        };
        let pair = joined([side(&[1, 2]), side(&[1, 3, 4])]);
        let rejected = &pair.trajectories[1];
        assert_eq!((&pair.prompt[..], &rejected.tokens[..]), (&[1][..], &[3, 4, 9][..]));
        assert_eq!((&rejected.mask[..], rejected.score), (&[false, false, true][..], Some(0.0)));
    }
}
