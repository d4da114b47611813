//! `/v1/completions`, and the form of reply that it shares with chat.

use axum::extract::State;
use futures::{StreamExt, stream};
use rollcage_proto::v1::Tokens;
use rollcage_proto::v1::prompt::Kind;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::generation::{Generation, Piece};
use super::options::{Options, check_ranks};
use super::{Api, Fields, Reply, Shared, envelope, events, reply, usage};
use crate::request::require;

const DEFAULT_MAX_TOKENS: u32 = 16;
const MAX_PROMPTS: usize = 256;

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected text or token ids, or a list of either")]
pub(super) enum Prompts {
    Text(String),
    Texts(Vec<String>),
    Ids(Vec<u32>),
    IdLists(Vec<Vec<u32>>),
}

#[derive(Deserialize)]
struct Request {
    prompt: Prompts,
    logprobs: Option<usize>,
}

impl Api {
    /// One generation for all of `prompts`. Its choices are in their order, and its prompt is all
    /// of theirs, end to end.
    pub(super) async fn generate_all(
        &self,
        prompts: Prompts,
        options: &Options,
        ranks: usize,
    ) -> Result<Generation, tonic::Status> {
        let ids = |ids| Kind::Tokens(Tokens { ids });
        let prompts = match prompts {
            Prompts::Text(text) => vec![Kind::Text(text)],
            Prompts::Texts(texts) => texts.into_iter().map(Kind::Text).collect(),
            Prompts::Ids(list) => vec![ids(list)],
            Prompts::IdLists(lists) => lists.into_iter().map(ids).collect(),
        };
        require(
            (1..=MAX_PROMPTS).contains(&prompts.len()),
            format!("`prompt` must hold 1 to {MAX_PROMPTS} prompts"),
        )?;
        let (mut all, mut choices, mut streams) = (Vec::new(), 0, Vec::new());
        for prompt in prompts {
            let generation = self.generate(options.request(prompt), ranks).await?;
            let renumber = move |piece: Piece| Piece { choice: choices + piece.choice, ..piece };
            streams.push(generation.pieces.map(move |piece| piece.map(renumber)));
            all.extend(generation.prompt);
            choices += generation.choices;
        }
        Ok(Generation { prompt: all, choices, pieces: stream::select_all(streams).boxed() })
    }
}

/// The whole reply, or a chunk for each piece. `choice` writes either.
pub(super) async fn answer(
    mut generation: Generation,
    options: &Options,
    mut envelope: Value,
    mut choice: impl FnMut(Piece) -> Value + Send + 'static,
) -> Reply {
    let prompt_tokens = generation.prompt.len();
    if !options.streams() {
        let choices = generation.whole().await?;
        envelope["usage"] =
            usage(prompt_tokens, choices.iter().map(|choice| choice.tokens.len()).sum());
        envelope["choices"] = choices.into_iter().map(choice).collect();
        return Ok(reply(envelope));
    }
    let (mut sampled, end) = (0, stream::iter(options.streams_usage().then_some(None)));
    Ok(events(generation.pieces.map(Some).chain(end).map(move |piece| {
        let mut chunk = envelope.clone();
        match piece.transpose()? {
            Some(piece) => {
                sampled += piece.tokens.len();
                chunk["choices"] = json!([choice(piece)]);
            }
            None => chunk["usage"] = usage(prompt_tokens, sampled),
        }
        Ok(chunk)
    })))
}

pub(super) async fn complete(State(api): Shared, fields: Fields) -> Reply {
    let (Request { prompt, logprobs }, mut options) =
        (fields.read()?, Options::read(&fields, &api)?);
    options.max_tokens.get_or_insert(DEFAULT_MAX_TOKENS);
    let generation = api.generate_all(prompt, &options, check_ranks(logprobs, "logprobs")?).await?;
    let envelope = envelope("cmpl", "text_completion", options.model.take(), &api);
    let mut offsets = vec![0; generation.choices];
    let choice = move |piece: Piece| {
        let logprobs = logprobs.map(|_| describe(&api, &piece, &mut offsets[piece.choice]));
        json!({"index": piece.choice, "text": piece.text, "finish_reason": piece.finish_reason, "logprobs": logprobs})
    };
    answer(generation, &options, envelope, choice).await
}

fn describe(api: &Api, piece: &Piece, offset: &mut usize) -> Value {
    let (mut tokens, mut logprobs, mut best, mut offsets) = (vec![], vec![], vec![], vec![]);
    for token in &piece.tokens {
        let text = api.spell(token.id);
        let mut likeliest = Map::new();
        for &(id, logprob) in token.ranking.best.iter().chain([&(token.id, token.ranking.logprob)])
        {
            likeliest.entry(api.spell(id)).or_insert(logprob.into());
        }
        offsets.push(*offset);
        *offset += text.chars().count();
        tokens.push(text);
        logprobs.push(token.ranking.logprob);
        best.push(likeliest);
    }
    json!({"tokens": tokens, "token_logprobs": logprobs, "top_logprobs": best, "text_offset": offsets})
}
