//! Cutting documents into chunks, and choosing those that bear on the tasks.

use std::collections::{BTreeSet, HashMap};

use futures::{StreamExt, TryStreamExt, stream};
use rollcage_proto::weights;
use tonic::Status;

use crate::policy::Policy;

const SEPARATOR: &str = "\n\n";
const SEPARATOR_TOKENS: usize = 2;
const DOCUMENTS_AT_ONCE: usize = 16;
/// BM25's usual constants.
const SATURATION: f64 = 1.2;
const LENGTH_WEIGHT: f64 = 0.75;

/// A whole document, or a part of one.
#[derive(Clone, Debug)]
pub(super) struct Chunk {
    pub(super) source: String,
    pub(super) text: String,
}

impl Chunk {
    pub(super) fn digest(&self) -> String {
        weights::digest(self.text.as_bytes())[..16].into()
    }
}

/// Chunks end with a paragraph, unless one alone is over the limit.
async fn split_one(document: &Chunk, limit: usize, policy: &Policy) -> Result<Vec<Chunk>, Status> {
    let (lines, mut chunks) =
        (Vec::from_iter(document.text.lines().map(str::trim_end)), Vec::<Chunk>::new());
    let mut used = limit;
    for paragraph in lines.split(|line| line.is_empty()).map(|lines| lines.join("\n")) {
        let mut rest = paragraph.trim();
        while !rest.is_empty() {
            let (head, tokens) = policy.head(rest, limit).await?;
            // Decoding need not give back the very bytes, so the text itself is cut, at a space if there is one.
            let mut end = rest.ceil_char_boundary(head.len().clamp(1, rest.len()));
            end =
                rest[..end].rfind(char::is_whitespace).filter(|_| end < rest.len()).unwrap_or(end);
            match chunks.last_mut().filter(|_| used + SEPARATOR_TOKENS + tokens <= limit) {
                Some(last) => {
                    last.text.extend([SEPARATOR, &rest[..end]]);
                    used += SEPARATOR_TOKENS + tokens;
                }
                None => {
                    chunks
                        .push(Chunk { source: document.source.clone(), text: rest[..end].into() });
                    used = tokens;
                }
            }
            rest = rest[end..].trim_start();
        }
    }
    Ok(chunks)
}

pub(super) async fn split(
    documents: &[Chunk],
    limit: usize,
    policy: &Policy,
) -> Result<Vec<Chunk>, Status> {
    let each = Vec::from_iter(documents.iter().map(|document| split_one(document, limit, policy)));
    stream::iter(each).buffered(DOCUMENTS_AT_ONCE).try_concat().await
}

fn words(text: &str) -> Vec<String> {
    text.split(|c: char| !c.is_alphanumeric())
        .filter(|word| !word.is_empty())
        .map(str::to_lowercase)
        .collect()
}

/// Each query in turn takes the best chunk that is left for it, by BM25. Returns pairs of their indices.
pub(super) fn take_turns(
    chunks: &[Chunk],
    queries: &[String],
    count: usize,
) -> Vec<(usize, usize)> {
    let (mut postings, mut lengths) = (HashMap::<String, HashMap<usize, f64>>::new(), Vec::new());
    for (index, words) in chunks.iter().map(|chunk| words(&chunk.text)).enumerate() {
        lengths.push(words.len() as f64);
        words
            .into_iter()
            .for_each(|word| *postings.entry(word).or_default().entry(index).or_default() += 1.0);
    }
    let (all, mut left) = (chunks.len() as f64, BTreeSet::from_iter(0..chunks.len()));
    let mean_length = lengths.iter().sum::<f64>() / all;
    let take = |query: usize| {
        let mut scores = vec![0.0; chunks.len()];
        for holders in words(&queries[query]).iter().filter_map(|word| postings.get(word)) {
            let rarity =
                (1.0 + (all - holders.len() as f64 + 0.5) / (holders.len() as f64 + 0.5)).ln();
            for (&chunk, uses) in holders {
                let damping = SATURATION
                    * (1.0 - LENGTH_WEIGHT + LENGTH_WEIGHT * lengths[chunk] / mean_length);
                scores[chunk] += rarity * uses * (SATURATION + 1.0) / (uses + damping);
            }
        }
        let best = *left.iter().min_by(|&&a, &&b| f64::total_cmp(&scores[b], &scores[a]))?;
        left.remove(&best);
        Some((query, best))
    };
    (0..queries.len()).cycle().take(count).map_while(take).collect()
}
