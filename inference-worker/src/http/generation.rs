//! A request's tokens as they are sampled. Dropping it cancels the work.

use futures::channel::mpsc;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt, TryStreamExt};
use rollcage_kernels::Ranking;
use rollcage_proto::v1::prompt::Kind;
use rollcage_proto::v1::{
    FinishReason, GenerateRequest, Mark, Prompt, ScoreRequest, Tokens, Version,
};
use tokio::task::block_in_place;
use tonic::Status;

use super::Api;
use super::text::GrowingText;
use crate::job::{Job, Settled};
use crate::request::ends_in_stop_token;

pub(super) struct Token {
    pub(super) id: u32,
    pub(super) ranking: Ranking,
}

/// A choice, or the next part of one.
#[derive(Default)]
pub(super) struct Piece {
    pub(super) choice: usize,
    pub(super) tokens: Vec<Token>,
    pub(super) text: String,
    /// `stop` or `length`, in the last part.
    pub(super) finish_reason: Option<&'static str>,
}

pub(super) struct Generation {
    pub(super) prompt: Vec<u32>,
    pub(super) choices: usize,
    pub(super) pieces: BoxStream<'static, Result<Piece, Status>>,
}

impl Piece {
    pub(super) fn ids(&self) -> Vec<u32> {
        self.tokens.iter().map(|token| token.id).collect()
    }
}

impl Generation {
    pub(super) async fn whole(&mut self) -> Result<Vec<Piece>, Status> {
        let mut choices =
            Vec::from_iter((0..self.choices).map(|choice| Piece { choice, ..Default::default() }));
        while let Some(Piece { choice, tokens, text, finish_reason }) =
            self.pieces.try_next().await?
        {
            choices[choice].tokens.extend(tokens);
            choices[choice].text += &text;
            choices[choice].finish_reason = finish_reason;
        }
        Ok(choices)
    }
}

impl Api {
    async fn watch(
        &self,
        mut job: Job,
        ranks: usize,
        weights: Option<&Version>,
    ) -> Result<BoxStream<'static, Result<Settled, Status>>, Status> {
        let (watcher, settled) = mpsc::unbounded();
        (job.watcher, job.distribution.ranks) = (Some(watcher), Some(ranks));
        let end = self.worker.engine.submit(job, self.worker.library.get(weights).await?)?;
        let failure = end.map(|outcome| stream::iter(outcome.err().map(Err))).flatten_stream();
        Ok(settled.map(Ok).chain(failure).boxed())
    }

    /// Each token comes with the `ranks` likeliest ones.
    pub(super) async fn generate(
        &self,
        request: GenerateRequest,
        ranks: usize,
    ) -> Result<Generation, Status> {
        let (job, _) = block_in_place(|| self.worker.reader.generation(&request))?;
        let (prompt, choices) = (job.prompt.clone(), job.members.len());
        let (tokenizer, sampling) =
            (self.worker.reader.tokenizer.clone(), request.sampling.unwrap_or_default());
        let mut texts = Vec::from_iter((0..choices).map(|_| GrowingText::default()));
        let (temperatures, mut is_marked) =
            (self.worker.temperatures.clone(), vec![false; choices]);
        let piece = move |settled: Result<Settled, Status>| {
            let Settled { member, token: id, ranking, finish_reason } = settled?;
            if let Some(mark) = Mark::new(id, ranking.logprob).filter(|_| !is_marked[member]) {
                temperatures.note(&mark, sampling.temperature);
                is_marked[member] = true;
            }
            let finish_reason = match finish_reason {
                FinishReason::Unspecified => None,
                FinishReason::Stop => Some("stop"),
                FinishReason::Length => Some("length"),
            };
            let shown = Some(id).filter(|&id| !ends_in_stop_token(&tokenizer, &sampling, &[id]));
            let text = texts[member].push(
                shown,
                finish_reason.is_some(),
                &sampling.stop_strings,
                &tokenizer,
            );
            let text = text.map_err(|error| Status::internal(error.to_string()))?;
            Ok(Piece { choice: member, tokens: vec![Token { id, ranking }], text, finish_reason })
        };
        let settled = self.watch(job, ranks, request.weights.as_ref()).await?;
        Ok(Generation { prompt, choices, pieces: settled.map(piece).boxed() })
    }

    /// Each token of `prompt` but the first, at temperature 1.
    pub(super) async fn rank_prompt(
        &self,
        prompt: &[u32],
        ranks: usize,
        weights: Option<&Version>,
    ) -> Result<Vec<Token>, Status> {
        let (first, rest) = prompt.split_at(1);
        let request = ScoreRequest {
            prompt: Some(Prompt { kind: Some(Kind::Tokens(Tokens { ids: first.into() })) }),
            continuations: vec![Tokens { ids: rest.into() }],
            ..Default::default()
        };
        let settled = self.watch(self.worker.reader.scoring(&request)?, ranks, weights).await?;
        settled
            .map_ok(|Settled { token: id, ranking, .. }| Token { id, ranking })
            .try_collect()
            .await
    }

    /// One token alone, special ones included.
    pub(super) fn spell(&self, id: u32) -> String {
        self.worker.reader.tokenizer.decode_verbatim(&[id]).unwrap_or_default()
    }
}
