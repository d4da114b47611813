//! The errands that a trainer can send an environment on, and what it brings back as its report's
//! observation.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Brings back a digest of the held-out items, as a JSON string.
pub const FINGERPRINT: &str = "fingerprint";
/// Brings back a [`Harvest`] from documents. The context lists the chunks seen before.
pub const CURATE: &str = "curate";
/// Brings back a [`Harvest`] from the policy's revised answer to one training item.
pub const CRITIQUE: &str = "critique";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Harvest {
    /// Those that are good enough to train on.
    pub pairs: Vec<Pair>,
    /// Digests of the chunks that were rated.
    pub seen: Vec<String>,
    /// Summed into the round's record.
    pub counts: BTreeMap<String, u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Pair {
    pub prompt: String,
    pub response: String,
    pub score: f64,
    /// `curated`, `draft` or `revised`.
    pub origin: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
    pub round: u64,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub prompt_ids: Vec<u32>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub response_ids: Vec<u32>,
}
