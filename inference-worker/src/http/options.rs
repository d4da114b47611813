//! The sampling options that every dialect shares.

use rollcage_proto::openai::Stop;
use rollcage_proto::v1::prompt::Kind;
use rollcage_proto::v1::{GenerateRequest, Prompt, Sampling, Version};
use serde::Deserialize;
use tonic::Status;

use super::{Api, Fields};
use crate::ending::TextOptions;
use crate::limits::MAX_SEQUENCES;
use crate::request::require;

const MAX_RANKS: usize = 128;
const MAX_STOP_IDS: usize = 1024;

#[derive(Default, Deserialize)]
pub(super) struct Options {
    pub(super) model: Option<String>,
    /// What `model` means, if not the current weights.
    #[serde(skip)]
    pub(super) weights: Option<Version>,
    /// Whether each choice of the answer has its prompt's ids.
    #[serde(skip)]
    pub(super) repeats_prompt_ids: bool,
    /// Whether the text is to be parsed, and so needs its tags.
    #[serde(skip)]
    pub(super) keeps_tags: bool,
    n: Option<u32>,
    temperature: Option<f32>,
    top_p: Option<f32>,
    /// 0 and -1 mean none.
    top_k: Option<i32>,
    pub(super) max_tokens: Option<u32>,
    max_completion_tokens: Option<u32>,
    max_new_tokens: Option<u32>,
    stop: Option<Stop>,
    stop_token_ids: Option<Vec<u32>>,
    #[serde(alias = "no_stop_trim")]
    include_stop_str_in_output: Option<bool>,
    pub(super) skip_special_tokens: Option<bool>,
    #[serde(alias = "sampling_seed")]
    seed: Option<i64>,
    ignore_eos: Option<bool>,
    allowed_token_ids: Option<Vec<u32>>,
}

pub(super) fn check_ranks(ranks: Option<usize>, field: &str) -> Result<Option<usize>, Status> {
    require(ranks <= Some(MAX_RANKS), format!("`{field}` must be at most {MAX_RANKS}"))?;
    Ok(ranks)
}

impl Options {
    pub(super) fn read(fields: &Fields, api: &Api) -> Result<Self, Status> {
        let mut options: Self = fields.read()?;
        options.weights = api.weights_of(options.model.as_deref())?;
        require(
            (1..=MAX_SEQUENCES).contains(&options.choices()),
            format!("`n` must be 1 to {MAX_SEQUENCES}"),
        )?;
        require(options.limit() != Some(0), "`max_tokens` must be at least 1")?;
        require(
            options.stop_token_ids.as_ref().is_none_or(|ids| ids.len() <= MAX_STOP_IDS),
            format!("`stop_token_ids` takes up to {MAX_STOP_IDS} ids"),
        )?;
        Ok(options)
    }

    pub(super) fn choices(&self) -> usize {
        self.n.unwrap_or(1) as usize
    }

    fn limit(&self) -> Option<u32> {
        self.max_completion_tokens.or(self.max_new_tokens).or(self.max_tokens)
    }

    pub(super) fn temperature(&self) -> f32 {
        self.temperature.unwrap_or(1.0)
    }

    pub(super) fn text(&self) -> TextOptions {
        TextOptions {
            skips_special_tokens: self.skip_special_tokens != Some(false),
            keeps_tags: self.keeps_tags,
            keeps_stop: self.include_stop_str_in_output == Some(true),
            stop_ids: self.stop_token_ids.clone().unwrap_or_default(),
        }
    }

    pub(super) fn request(&self, prompt: Kind) -> GenerateRequest {
        let sampling = Sampling {
            temperature: self.temperature(),
            top_k: self.top_k.and_then(|k| k.try_into().ok()).filter(|&k| k > 0),
            top_p: self.top_p,
            max_new_tokens: self.limit().unwrap_or(0),
            stop_strings: self.stop.iter().flat_map(Stop::strings).collect(),
            ignore_stop_tokens: self.ignore_eos == Some(true),
            allowed_ids: self.allowed_token_ids.clone().unwrap_or_default(),
            ..Default::default()
        };
        GenerateRequest {
            wants_routes: false,
            prompt: Some(Prompt { kind: Some(prompt) }),
            sampling: Some(sampling),
            completions: self.choices() as u32,
            weights: self.weights.clone(),
            seed: self.seed.map_or_else(rand::random, i64::cast_unsigned),
            ..Default::default()
        }
    }
}
