//! `rollcage bench decode`: a worker alone, timed through its gRPC service.

use std::time::Instant;

use anyhow::{Result, anyhow};
use rollcage_inference_worker::HttpSettings;
use rollcage_model::ModelFiles;
use rollcage_proto::client;
use rollcage_proto::server::Listeners;
use rollcage_proto::v1::prompt::Kind;
use rollcage_proto::v1::{GenerateRequest, Prompt, Sampling, Tokens};
use serde_json::json;

use crate::devices::{Model, Place, Work};
use crate::recipe::Recipe;
use crate::roles::WorkerParts;
use crate::terminal::Terminal;

/// Whole pages, so that a longer prompt finds all of them in the cache.
const PROMPT_TOKENS: u32 = 384;
const PASSES: u32 = 64;
const REPLIES: [u32; 3] = [1, 16, 64];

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

pub(super) async fn bench(
    recipe: &Recipe,
    files: &ModelFiles,
    place: &Place,
    terminal: &Terminal,
) -> Result<()> {
    anyhow::ensure!(recipe.train.steps > 1, super::NEEDS_STEPS);
    let settings = recipe.worker_settings();
    let worker = WorkerParts::new(files, None)?
        .build(Model::for_work(Work::sampling(vec![files], settings)?)?, None)?;
    let (ports, http) = (
        Listeners::any().await?,
        HttpSettings { model_name: recipe.model.name.clone(), ..Default::default() },
    );
    let url = ports.grpc_url();
    let rates = tokio::select! {
        rates = measure(&url, files.architecture.vocab_size as u32, recipe.train.steps as u32) => rates?,
        ended = worker.serve(ports, url.clone(), http) => return ended.map_err(Into::into),
    };
    let names =
        ["prefill".to_owned()].into_iter().chain(REPLIES.map(|count| format!("sampling_{count}")));
    let rows = Vec::from_iter(names.zip(rates));
    let lines = rows.iter().map(|(name, rates)| {
        format!("\n  {name:<12} {:>9.1}", rates.iter().copied().fold(0.0, f64::max))
    });
    terminal.say(
        format!("tokens/s on {place}, with a prompt of {PROMPT_TOKENS} tokens{}", String::from_iter(lines)),
        json!({
            "workload": "decode",
            "device": place.device,
            "device_name": place.name,
            "prompt_tokens": PROMPT_TOKENS,
            "new_tokens": PASSES,
            "tokens_per_second": serde_json::Map::from_iter(rows.iter().map(|(name, rates)| (name.clone(), json!(rates)))),
            "peak_memory_bytes": place.peak_bytes(),
        }),
    );
    Ok(())
}
