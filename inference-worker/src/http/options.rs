//! The sampling options that every dialect shares.

use rollcage_proto::v1::prompt::Kind;
use rollcage_proto::v1::{GenerateRequest, Prompt, Sampling, Version};
use serde::Deserialize;
use serde_json::Value;
use tonic::Status;

use super::{Api, Fields};
use crate::request::{MAX_MEMBERS, invalid, require};

const MAX_RANKS: usize = 128;

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
enum Stop {
    One(String),
    Many(Vec<String>),
}

#[derive(Default, Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
}

#[derive(Default, Deserialize)]
pub(super) struct Options {
    pub(super) model: Option<String>,
    /// What `model` means, if not the current weights.
    #[serde(skip)]
    pub(super) weights: Option<Version>,
    n: Option<u32>,
    temperature: Option<f32>,
    top_p: Option<f32>,
    /// 0 and -1 mean none.
    top_k: Option<i32>,
    pub(super) max_tokens: Option<u32>,
    max_completion_tokens: Option<u32>,
    max_new_tokens: Option<u32>,
    stop: Option<Stop>,
    seed: Option<i64>,
    ignore_eos: Option<bool>,
    allowed_token_ids: Option<Vec<u32>>,
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
}

/// Options that would change what is sampled, and that are not implemented, are never ignored.
fn check_neutral(fields: &Value) -> Result<(), Status> {
    let numbers = [
        ("repetition_penalty", 1.0),
        ("frequency_penalty", 0.0),
        ("presence_penalty", 0.0),
        ("min_p", 0.0),
        ("min_tokens", 0.0),
        ("min_new_tokens", 0.0),
    ];
    let others = [
        "logit_bias",
        "stop_token_ids",
        "bad_words",
        "suffix",
        "echo",
        "use_beam_search",
        "guided_json",
        "guided_regex",
        "guided_choice",
        "structured_outputs",
        "json_schema",
        "regex",
    ];
    let is_unset =
        |value: &Value| ["null", "false", "\"\"", "[]", "{}"].contains(&&*value.to_string());
    let changed =
        numbers.iter().find(|(name, neutral)| fields[name].as_f64().is_some_and(|n| n != *neutral));
    let format = fields["response_format"]["type"].as_str().filter(|&kind| kind != "text");
    let unsupported = changed
        .map(|(name, _)| *name)
        .or(others.into_iter().find(|name| !is_unset(&fields[name])))
        .or(format.map(|_| "response_format"));
    unsupported
        .map_or(Ok(()), |name| Err(invalid(format!("`{name}` is not supported; leave it out"))))
}

pub(super) fn check_ranks(ranks: Option<usize>, field: &str) -> Result<usize, Status> {
    let ranks = ranks.unwrap_or(0);
    require(ranks <= MAX_RANKS, format!("`{field}` must be at most {MAX_RANKS}")).map(|()| ranks)
}

impl Options {
    pub(super) fn read(fields: &Fields, api: &Api) -> Result<Self, Status> {
        check_neutral(&fields.0)?;
        let mut options: Self = fields.read()?;
        options.weights = api.weights_of(options.model.as_deref())?;
        require(
            (1..=MAX_MEMBERS).contains(&options.choices()),
            format!("`n` must be 1 to {MAX_MEMBERS}"),
        )?;
        require(options.limit() != Some(0), "`max_tokens` must be at least 1")?;
        Ok(options)
    }

    pub(super) fn choices(&self) -> usize {
        self.n.unwrap_or(1) as usize
    }

    fn limit(&self) -> Option<u32> {
        self.max_completion_tokens.or(self.max_new_tokens).or(self.max_tokens)
    }

    pub(super) fn streams(&self) -> bool {
        self.stream == Some(true)
    }

    pub(super) fn streams_usage(&self) -> bool {
        self.stream_options.as_ref().is_some_and(|options| options.include_usage == Some(true))
    }

    pub(super) fn request(&self, prompt: Kind) -> GenerateRequest {
        let stops = match &self.stop {
            Some(Stop::One(stop)) => std::slice::from_ref(stop),
            Some(Stop::Many(stops)) => stops,
            None => &[],
        };
        let sampling = Sampling {
            temperature: self.temperature.unwrap_or(1.0),
            top_k: self.top_k.and_then(|k| k.try_into().ok()).filter(|&k| k > 0),
            top_p: self.top_p,
            max_new_tokens: self.limit().unwrap_or(0),
            stop_strings: stops.iter().filter(|stop| !stop.is_empty()).cloned().collect(),
            ignore_stop_tokens: self.ignore_eos == Some(true),
            allowed_ids: self.allowed_token_ids.clone().unwrap_or_default(),
            ..Default::default()
        };
        GenerateRequest {
            prompt: Some(Prompt { kind: Some(prompt) }),
            sampling: Some(sampling),
            completions: self.choices() as u32,
            weights: self.weights.clone(),
            seed: self.seed.map_or_else(rand::random, i64::cast_unsigned),
            ..Default::default()
        }
    }
}
