//! `rollcage bench decode`: a worker alone, timed through its gRPC service.

use std::time::Instant;

use anyhow::{Result, anyhow};
use rollcage_inference_worker::HttpSettings;
use rollcage_model::{Adapter, AdapterShape, Architecture, ModelFiles, Tokenizer};
use rollcage_proto::client;
use rollcage_proto::v1::prompt::Kind;
use rollcage_proto::v1::{GenerateRequest, Prompt, Sampling, Tokens};
use rollcage_transport::server::Listeners;
use serde_json::json;

use super::yardstick::Yardstick;
use crate::devices::{Model, Place, Work};
use crate::recipe::Recipe;
use crate::terminal::Terminal;

/// Whole pages, so that a longer prompt finds all of them in the cache.
const PROMPT_TOKENS: u32 = 384;
const PASSES: u32 = 64;
const MOST_REPLIES: u32 = 64;
const REPLIES: [u32; 3] = [1, 16, MOST_REPLIES];

fn request(
    round: u32,
    vocabulary: u32,
    prompt_tokens: u32,
    completions: u32,
    max_new_tokens: u32,
) -> GenerateRequest {
    let ids = (0..prompt_tokens).map(|position| (round + position * 7919) % vocabulary).collect();
    GenerateRequest {
        prompt: Some(Prompt { kind: Some(Kind::Tokens(Tokens { ids })) }),
        sampling: Some(Sampling {
            temperature: 1.0,
            max_new_tokens,
            ignore_stop_tokens: true,
            ..Default::default()
        }),
        completions,
        ..Default::default()
    }
}

/// Tokens a second in each round but the first: of the prefill, and for each number of replies.
async fn measure(url: &str, vocabulary: u32, rounds: u32) -> Result<[Vec<f64>; 4]> {
    let (mut worker, mut rates) = (client::worker(url)?, <[Vec<f64>; 4]>::default());
    for round in 0..rounds {
        let prefill = (PROMPT_TOKENS, request(round, vocabulary, PROMPT_TOKENS, 1, 1));
        // The pass that gives every reply its first token is timed, but those tokens do not count.
        let replies = REPLIES.map(|count| {
            (count * PASSES, request(round, vocabulary, PROMPT_TOKENS + 1, count, PASSES + 1))
        });
        for (rates, (tokens, request)) in rates.iter_mut().zip([prefill].into_iter().chain(replies))
        {
            let start = Instant::now();
            worker.generate(request).await.map_err(|status| anyhow!("{}", status.message()))?;
            rates.extend((round > 0).then(|| f64::from(tokens) / start.elapsed().as_secs_f64()));
        }
    }
    Ok(rates)
}

/// What a step of the most replies has to read, on average: each weight, and the keys and values of
/// the prompt and of each reply.
fn step_bytes(model: &Architecture, place: &Place) -> f64 {
    let weights = model.matrix_parameters().iter().sum::<usize>() * place.weight_bytes(model);
    let cached = f64::from(PROMPT_TOKENS + 1) + f64::from(MOST_REPLIES * (PASSES + 1)) / 2.0;
    weights as f64 + cached * (model.kv_numbers_per_token() * place.stored_bytes) as f64
}

pub(super) async fn bench(
    recipe: &Recipe,
    files: &ModelFiles,
    place: &Place,
    with_adapter: bool,
    terminal: &Terminal,
) -> Result<()> {
    anyhow::ensure!(recipe.train.steps > 1, super::NEEDS_STEPS);
    let settings = recipe.worker_settings();
    let shape = AdapterShape::new(&files.architecture, &recipe.lora);
    let adapter = with_adapter.then(|| Adapter::untrained(shape, 0));
    let model = Model::for_work(Work::sampling(vec![files], settings)?)?;
    let worker = model.worker(Tokenizer::load(files)?, adapter, None)?;
    let (ports, http) = (
        Listeners::any().await?,
        HttpSettings { model_name: recipe.model.name.clone(), ..Default::default() },
    );
    let url = ports.grpc_url();
    let rates = tokio::select! {
        rates = measure(&url, files.architecture.vocab_size as u32, recipe.train.steps as u32) => rates?,
        ended = worker.serve(ports, url.clone(), http) => return ended.map_err(Into::into),
    };
    let best_rate = rates[REPLIES.len()].iter().copied().fold(0.0, f64::max);
    let step_seconds = f64::from(MOST_REPLIES) / best_rate;
    // Before the yardstick, which may compute too.
    let peak = place.peak_bytes();
    let launches = place.launches();
    let read_seconds =
        step_bytes(&files.architecture, place) / Yardstick::of(place).bytes_per_second;
    let step = format!(
        "a step of {MOST_REPLIES} replies takes {:.2} ms, which is {:.1} times as long as reading its weights and cache",
        1e3 * step_seconds,
        step_seconds / read_seconds
    );
    let names =
        ["prefill".to_owned()].into_iter().chain(REPLIES.map(|count| format!("sampling_{count}")));
    let rows = Vec::from_iter(names.zip(rates));
    let lines = rows.iter().map(|(name, rates)| {
        format!("\n  {name:<12} {:>9.1}", rates.iter().copied().fold(0.0, f64::max))
    });
    terminal.say(
        format!("tokens/s on {place}, with a prompt of {PROMPT_TOKENS} tokens{}\n{step}", String::from_iter(lines)),
        json!({
            "workload": "decode",
            "device": place.device,
            "device_name": place.name,
            "prompt_tokens": PROMPT_TOKENS,
            "new_tokens": PASSES,
            "tokens_per_second": serde_json::Map::from_iter(rows.iter().map(|(name, rates)| (name.clone(), json!(rates)))),
            "step_seconds": step_seconds,
            "read_seconds": read_seconds,
            "peak_memory_bytes": peak,
            "launches": launches,
        }),
    );
    Ok(())
}
