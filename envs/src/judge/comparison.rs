//! Asking a judge which of some answers is the best, as its card says.

use rollcage_proto::judge::{self, Card, MARK_OPENING, letters};
use rollcage_proto::thinking::after_thinking;
use rollcage_proto::v1::{CompareRequest, Comparison};
use serde_json::{Map, Value};

use super::{CUT_OFF, Judge, Try, Unreadable};
use crate::endpoint::{Failure, Request, Said};
use crate::messages::{message, messages_json};
use crate::policy::Policy;

/// How a judge is asked.
pub(crate) struct Manner {
    pub(crate) card: Card,
    /// The card came with the judge's weights. Its server then knows vLLM's fields, as ours does.
    pub(crate) is_own: bool,
}

impl Judge {
    /// The card that the judge's server has for it, if any.
    pub(crate) async fn served_card(
        &self,
        policy: Option<&Policy>,
    ) -> Result<Option<Card>, String> {
        let card = self.insist(policy, |this| async move {
            Ok(Ok(match &self.endpoint {
                Some(endpoint) => Some(&endpoint.listing().await?["judge"])
                    .filter(|card| card.is_object())
                    .map(Value::to_string),
                None => {
                    let description =
                        self.await_worker(self.worker(policy, this)?.describe(false)).await?;
                    Some(description.judge_json).filter(|card| !card.is_empty())
                }
            }))
        });
        let card = card.await?.map(|json| Card::parse(&json));
        card.transpose().map_err(|problem| format!("the judge's {}: {problem}", judge::FILE))
    }

    /// How likely each of `answers` is to be the best.
    pub(crate) async fn compare(
        &self,
        manner: &Manner,
        question: &str,
        answers: &[&str],
        policy: Option<&Policy>,
    ) -> Result<Vec<f64>, String> {
        self.insist(policy, |this| async move {
            let Comparison { probabilities, is_cut } =
                self.try_comparing(manner, question, answers, policy, this).await?;
            let unreadable: Unreadable =
                if is_cut { CUT_OFF } else { "the judge's reply held no single verdict" };
            Ok(if probabilities.len() == answers.len() {
                Ok(probabilities)
            } else {
                Err(unreadable)
            })
        })
        .await
    }

    async fn try_comparing(
        &self,
        manner: &Manner,
        question: &str,
        answers: &[&str],
        policy: Option<&Policy>,
        this: Try,
    ) -> Result<Comparison, Failure> {
        if let Some(endpoint) = &self.endpoint {
            let said =
                endpoint.complete(request(manner, question, answers, this.temperature)).await?;
            let probabilities =
                probabilities(&manner.card, &said, answers.len()).unwrap_or_default();
            return Ok(Comparison {
                probabilities,
                is_cut: said.is_cut && !manner.card.verdict_only,
            });
        }
        let request = CompareRequest {
            judge_json: manner.card.to_json(),
            question: question.into(),
            answers: answers.iter().map(|&answer| answer.into()).collect(),
            temperature: this.temperature,
            ..Default::default()
        };
        self.await_worker(self.worker(policy, this)?.compare(request)).await
    }
}

fn request(
    Manner { card, is_own }: &Manner,
    question: &str,
    answers: &[&str],
    temperature: f32,
) -> Request {
    let mut messages = card.messages(question, answers);
    let mut other_fields = Map::new();
    if *is_own {
        other_fields.insert("chat_template_kwargs".into(), card.template_variables().into());
    }
    if !card.reply_prefix.is_empty() {
        messages.push(message("assistant", &card.reply_prefix));
        other_fields.insert("continue_final_message".into(), true.into());
        other_fields.insert("add_generation_prompt".into(), false.into());
    }
    let max_tokens = if card.verdict_only { 1 } else { card.max_tokens };
    Request {
        messages: messages_json(&messages),
        temperature,
        max_tokens,
        wants_logprobs: true,
        other_fields,
    }
}

/// The letters' shares among the likeliest tokens at one place. `None` if no letter is among them.
fn among_alternatives(token: &Value, choices: usize) -> Option<Vec<f64>> {
    let alternatives = token["top_logprobs"].as_array()?;
    let logprob = |letter: char| {
        let found = alternatives.iter().find(|other| other["token"] == letter.to_string());
        found.and_then(|found| found["logprob"].as_f64()).unwrap_or(f64::NEG_INFINITY)
    };
    let logprobs = Vec::from_iter(letters(choices).map(logprob));
    logprobs.iter().any(|logprob| logprob.is_finite()).then(|| judge::normalised(&logprobs))
}

fn probabilities(card: &Card, said: &Said, choices: usize) -> Option<Vec<f64>> {
    let tokens = said.answer["choices"][0]["logprobs"]["content"].as_array();
    let tokens = tokens.map_or(&[][..], Vec::as_slice);
    let mut reply = format!("{}{}", card.reply_prefix, said.text);
    if card.verdict_only {
        if let Some(shares) = tokens.first().and_then(|first| among_alternatives(first, choices)) {
            return Some(shares);
        }
        reply += "]]";
    }
    // A server may have taken the thinking out of the reply, so none is required.
    let letter = judge::verdict(after_thinking(&reply), choices, false)?;
    let mut start = card.reply_prefix.clone();
    let deciding = tokens.iter().find(|token| {
        let text = token["token"].as_str().unwrap_or_default();
        let decides = text == letter.to_string() && after_thinking(&start).ends_with(MARK_OPENING);
        start += text;
        decides
    });
    let shares = deciding.and_then(|token| among_alternatives(token, choices));
    Some(shares.unwrap_or_else(|| judge::certain(letter, choices)))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_probabilities_are_those_of_the_verdict_and_not_of_a_draft() {
        let token = |text: &str, of_a: f64| {
            let top = [("A", of_a * 0.5), ("B", (1.0 - of_a) * 0.5), ("The", 0.5)];
            json!({"token": text, "top_logprobs": top.map(|(token, p)| json!({"token": token, "logprob": p.ln()}))})
        };
        let pieces =
            [("<think>[[", 0.5), ("B", 0.4), ("]]</think>[[", 0.5), ("B", 0.25), ("]]", 0.5)];
        let text = String::from_iter(pieces.map(|(text, _)| text));
        let answer = json!({"choices": [{"logprobs": {"content": pieces.map(|(text, of_a)| token(text, of_a))}}]});
        let mut said = Said { text, is_cut: false, answer };
        let shares = probabilities(&Card::default(), &said, 3).unwrap();
        assert!(
            shares
                .iter()
                .zip([0.25, 0.75, 0.0])
                .all(|(found, right)| (found - right).abs() < 1e-12),
            "{shares:?}"
        );

        said.answer = Value::Null;
        assert_eq!(probabilities(&Card::default(), &said, 3), Some(vec![0.0, 1.0, 0.0]));
        said.text = "[[A]] or [[B]]".into();
        assert_eq!(probabilities(&Card::default(), &said, 3), None);
    }
}
