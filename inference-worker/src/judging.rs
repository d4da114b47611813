//! The model as a judge of one showing of answers.

use std::sync::Arc;

use rollcage_proto::judge::{self, Card, MAX_CHOICES, letters};
use rollcage_proto::v1::prompt::Kind;
use rollcage_proto::v1::{Comparison, GenerateRequest, Prompt, Sampling, ScoreRequest, Tokens};
use tokio::task::block_in_place;
use tonic::Status;

use crate::InferenceWorker;
use crate::ending::TextOptions;
use crate::request::{Sampled, completion, invalid, require};
use crate::weights::Lease;

/// A greedy judge that gave no verdict would give none again.
const TEMPERATURES: [f32; 3] = [0.0, 0.7, 0.7];

pub(crate) struct Showing<'a> {
    pub(crate) card: &'a Card,
    pub(crate) question: &'a str,
    pub(crate) answers: &'a [&'a str],
    pub(crate) weights: &'a Arc<Lease>,
}

impl InferenceWorker {
    pub(crate) async fn insist_on_verdict(
        &self,
        showing: &Showing<'_>,
    ) -> Result<Vec<f64>, Status> {
        for (seed, temperature) in (0..).zip(TEMPERATURES) {
            let Comparison { probabilities, .. } =
                self.ask_judge(showing, temperature, seed).await?;
            if !probabilities.is_empty() {
                return Ok(probabilities);
            }
        }
        Err(Status::internal("the judge gave no verdict in three tries; it needs more training"))
    }

    pub(crate) async fn ask_judge(
        &self,
        showing: &Showing<'_>,
        temperature: f32,
        seed: u64,
    ) -> Result<Comparison, Status> {
        let Showing { card, question, answers, .. } = showing;
        require(
            (2..=MAX_CHOICES).contains(&answers.len()),
            format!("`answers` must hold 2 to {MAX_CHOICES} texts"),
        )?;
        let prompt = Prompt { kind: Some(Kind::Chat(card.chat(question, answers))) };
        if card.verdict_only {
            let probabilities = self.next_letter(showing, prompt).await?;
            return Ok(Comparison { probabilities, is_cut: false });
        }
        let request = GenerateRequest {
            prompt: Some(prompt),
            sampling: Some(Sampling {
                temperature,
                max_new_tokens: card.max_tokens,
                ..Default::default()
            }),
            completions: 1,
            seed,
            ..Default::default()
        };
        self.reasoned_verdict(showing, &request).await
    }

    /// The judge writes its reply. The probabilities are those at the place where it gave its letter.
    async fn reasoned_verdict(
        &self,
        showing: &Showing<'_>,
        request: &GenerateRequest,
    ) -> Result<Comparison, Status> {
        let (card, choices) = (showing.card, showing.answers.len());
        let Sampled { job, prompt_text, ending } =
            block_in_place(|| self.reader.generation(request, TextOptions::default()))?;
        let prompt = job.prompt.clone();
        let sampled = self.engine.submit(vec![job], showing.weights.clone())?.await?.remove(0);
        let is_cut = sampled.is_truncated();
        let tokens = sampled.tokens.clone();
        let format = self.reader.format;
        let thinks_unasked = format.may_think_unasked(&prompt_text);
        let opening = format.reply_start(&prompt_text, &card.reply_prefix);
        let whole = |sampled: &str| format.to_usual(&format!("{opening}{sampled}"), &[]);
        let reply = whole(&completion(sampled, &ending)?.text);
        let Some(letter) = card.verdict(thinks_unasked, &reply, choices) else {
            return Ok(Comparison { probabilities: Vec::new(), is_cut });
        };

        let tokenizer = &self.reader.tokenizer;
        let id = tokenizer.single_token(&letter.to_string());
        let decides = |&at: &usize| {
            let start = tokenizer.decode_verbatim(&tokens[..at]).unwrap_or_default();
            card.decides(thinks_unasked, &whole(&start), letter, choices)
        };
        let probabilities =
            match (0..tokens.len()).filter(|&at| Some(tokens[at]) == id).find(decides) {
                Some(at) => {
                    let ids = [&prompt, &tokens[..at]].concat();
                    self.next_letter(showing, Prompt { kind: Some(Kind::Tokens(Tokens { ids })) })
                        .await?
                }
                // The letter shares its token with a bracket.
                None => judge::certain(letter, choices),
            };
        Ok(Comparison { probabilities, is_cut })
    }

    /// How likely each answer's letter is after `prompt`.
    async fn next_letter(&self, showing: &Showing<'_>, prompt: Prompt) -> Result<Vec<f64>, Status> {
        let ids = letters(showing.answers.len()).map(|letter| {
            let id = self.reader.tokenizer.single_token(&letter.to_string());
            id.ok_or_else(|| invalid(format!("the letter {letter} is not one token of this model")))
        });
        let ids = ids.collect::<Result<Vec<_>, _>>()?;
        let request = ScoreRequest {
            prompt: Some(prompt),
            continuations: ids.iter().map(|&id| Tokens { ids: vec![id] }).collect(),
            allowed_ids: ids,
            ..Default::default()
        };
        let job = block_in_place(|| self.reader.scoring(&request))?;
        let scored = self.engine.submit(vec![job], showing.weights.clone())?.await?;
        let logprobs = scored.iter().flat_map(|letter| &letter.logprobs);
        Ok(judge::normalised(&Vec::from_iter(logprobs.map(|&logprob| f64::from(logprob)))))
    }
}
