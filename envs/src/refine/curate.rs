//! From documents to pairs. A chunk's text never leaves this host but for the judge.

use std::collections::HashSet;

use futures::future::join_all;
use rollcage_proto::errand::Pair;
use serde::Deserialize;

use super::chunks::{self, Chunk};
use super::{Basket, Refine, asked};
use crate::error::RolloutError;
use crate::messages::message;
use crate::policy::Policy;
use crate::tasks::Tasks;

const QUERY_CHARS: usize = 60;

#[derive(Default, Deserialize)]
struct Earlier {
    seen: HashSet<String>,
}

impl Refine {
    /// Returns the digests of the chunks that the judge dealt with.
    pub(super) async fn curate(
        &self,
        context: &str,
        basket: &mut Basket,
        tasks: &Tasks,
        policy: &Policy,
    ) -> Result<Vec<String>, RolloutError> {
        let (own, fetching) = (&self.options.own, self.options.fetching.clone());
        if !fetching.has_sources() {
            tracing::info!("there are no sources, so nothing is curated");
            return Ok(Vec::new());
        }
        let prompts = Vec::from_iter(
            tasks.items.training.iter().map(|item| asked(&item.prompt.messages).to_owned()),
        );
        let queries = Vec::from_iter(
            prompts.iter().map(|prompt| String::from_iter(prompt.chars().take(QUERY_CHARS))),
        );
        let asking = queries.clone();
        let fetched = tokio::task::spawn_blocking(move || fetching.fetch(&asking)).await;
        let (documents, failures) =
            fetched.map_err(|error| RolloutError::Failed(error.to_string()))?;
        basket.count("source_failures", failures);

        let Earlier { mut seen } = serde_json::from_str(context).unwrap_or_default();
        let mut all = chunks::split(&documents, own.chunk_tokens, policy).await?;
        all.retain(|chunk| seen.insert(chunk.digest()));
        let chosen = chunks::take_turns(&all, &queries, own.curate_per_round);
        let judged =
            chosen.iter().map(|&(query, chunk)| self.distil(&prompts[query], &all[chunk], policy));
        let mut dealt_with = Vec::new();
        for (&(query, chunk), judged) in chosen.iter().zip(join_all(Vec::from_iter(judged)).await) {
            let Ok(pair) = judged.inspect_err(|why| basket.judge_failed(why)) else { continue };
            dealt_with.push(all[chunk].digest());
            if let Some(pair) = pair {
                let item =
                    tasks.items.training.get(query).ok_or_else(RolloutError::missing_item)?;
                let mut example = item.prompt;
                example.messages.retain(|message| message.role == "system");
                example.messages.push(message("user", &pair.prompt));
                basket.add(pair, example, tasks, policy).await?;
            }
        }
        basket.count("chunks_rated", dealt_with.len());
        basket.count("pairs_curated", basket.pairs.len());
        Ok(dealt_with)
    }

    /// `None` for a chunk that is rated too low.
    async fn distil(
        &self,
        prompt: &str,
        chunk: &Chunk,
        policy: &Policy,
    ) -> Result<Option<Pair>, String> {
        let score = self.critic.rate(prompt, &chunk.text, Some(policy)).await?;
        if score < self.options.own.accept_threshold {
            return Ok(None);
        }
        let [prompt, response] = self.critic.compress(&chunk.text, policy).await?;
        Ok(Some(Pair {
            prompt,
            response,
            score,
            origin: "curated".into(),
            source: Some(chunk.source.clone()),
            ..Default::default()
        }))
    }
}
