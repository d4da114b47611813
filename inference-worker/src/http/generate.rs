//! `/generate` as vLLM, SGLang and TRL speak it. These give token ids.

use axum::extract::State;
use axum::response::IntoResponse;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::completions::Prompts;
use super::generation::{Piece, Token};
use super::options::{Options, check_ranks};
use super::{Api, Fields, Reply, Shared, reply};
use crate::request::{invalid, require};

pub(super) async fn generate(State(api): Shared, fields: Fields) -> Reply {
    require(fields.0["stream"] != true, "`stream` is not supported here; use /v1/completions")?;
    match fields.0.get("prompt") {
        Some(_) => vllm(&api, &fields).await,
        None => sglang(&api, &fields).await,
    }
}

/// By id, the token's own first.
fn logprobs_by_id(Token { id, ranking }: &Token) -> Map<String, Value> {
    let own = [(*id, ranking.logprob)];
    own.iter().chain(&ranking.best).map(|&(id, logprob)| (id.to_string(), logprob.into())).collect()
}

async fn vllm(api: &Api, fields: &Fields) -> Reply {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected text, or an object with `prompt_token_ids`")]
    enum Prompt {
        Text(String),
        Ids { prompt_token_ids: Vec<u32> },
    }
    #[derive(Deserialize)]
    struct Request {
        prompt: Prompt,
        logprobs: Option<usize>,
        prompt_logprobs: Option<usize>,
    }
    let Request { prompt, logprobs, prompt_logprobs } = fields.read()?;
    let prompt = match prompt {
        Prompt::Text(text) => Prompts::Text(text),
        Prompt::Ids { prompt_token_ids } => Prompts::Ids(prompt_token_ids),
    };
    let prompt_ranks = check_ranks(prompt_logprobs, "prompt_logprobs")?;
    let options = Options::read(fields, api)?;
    let mut generation =
        api.generate_all(prompt, &options, check_ranks(logprobs, "logprobs")?).await?;
    let choices = generation.whole().await?;
    let each = |part: fn(&Piece) -> Value| Value::from_iter(choices.iter().map(part));
    let mut answer = json!({
        "text": each(|choice| json!(choice.text)),
        "prompt": api.worker.reader.tokenizer.decode_verbatim(&generation.prompt).map_err(invalid)?,
        "prompt_token_ids": generation.prompt,
        "token_ids": each(|choice| json!(choice.ids())),
        "finish_reasons": each(|choice| json!(choice.finish_reason)),
        "logprobs": each(|choice| choice.tokens.iter().map(|token| json!([logprobs_by_id(token)])).collect()),
    });
    if prompt_logprobs.is_some() {
        let ranked =
            api.rank_prompt(&generation.prompt, prompt_ranks, options.weights.as_ref()).await?;
        answer["prompt_logprobs"] = [Value::Null]
            .into_iter()
            .chain(ranked.iter().map(|t| logprobs_by_id(t).into()))
            .collect();
    }
    Ok(reply(answer))
}

async fn sglang(api: &Api, fields: &Fields) -> Reply {
    const DEFAULT_MAX_TOKENS: u32 = 128;
    #[derive(Deserialize)]
    struct Request {
        input_ids: Option<Vec<u32>>,
        text: Option<String>,
        #[serde(default)]
        sampling_params: Map<String, Value>,
        #[serde(default)]
        return_text_in_logprobs: bool,
    }
    let request: Request = fields.read()?;
    let prompt = request.input_ids.map(Prompts::Ids).or(request.text.map(Prompts::Text));
    let prompt = prompt.ok_or_else(|| {
        invalid("give `prompt`, as to vLLM, or `input_ids` or `text`, as to SGLang")
    })?;
    let mut options = Options::read(&Fields(request.sampling_params.into()), api)?;
    options.max_tokens.get_or_insert(DEFAULT_MAX_TOKENS);
    let mut generation = api.generate_all(prompt, &options, 0).await?;
    let choices = generation.whole().await?;
    let entry = |Token { id, ranking }: &Token| {
        json!([ranking.logprob, id, request.return_text_in_logprobs.then(|| api.spell(*id))])
    };
    let choice = |choice: &Piece| {
        let meta_info = json!({
            "output_token_logprobs": Value::from_iter(choice.tokens.iter().map(entry)),
            "finish_reason": {"type": choice.finish_reason},
            "prompt_tokens": generation.prompt.len(),
            "completion_tokens": choice.tokens.len(),
        });
        json!({"text": choice.text, "output_ids": choice.ids(), "meta_info": meta_info})
    };
    Ok(reply(choices.iter().map(choice).collect()))
}

pub(super) async fn trl(State(api): Shared, fields: Fields) -> Reply {
    #[derive(Deserialize)]
    struct Request {
        prompts: Prompts,
    }
    let Request { prompts } = fields.read()?;
    let choices =
        api.generate_all(prompts, &Options::read(&fields, &api)?, 0).await?.whole().await?;
    Ok(reply(json!({"completion_ids": Vec::from_iter(choices.iter().map(Piece::ids))})))
}

pub(super) async fn health(State(api): Shared) -> Reply {
    let options = Options::read(&Fields(json!({"max_tokens": 1})), &api)?;
    api.generate_all(Prompts::Ids(vec![0]), &options, 0).await?.whole().await?;
    Ok(().into_response())
}
