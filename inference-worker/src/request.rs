//! Checks requests and turns them into jobs, and finished jobs into text.

use std::sync::Arc;

use rollcage_kernels::{Cut, Draw};
use rollcage_model::{Architecture, Tokenizer};
use rollcage_proto::MAX_KEPT_TOKENS;
use rollcage_proto::v1::prompt::Kind;
use rollcage_proto::v1::{Completion, GenerateRequest, Prompt, Sampling, ScoreRequest, Trajectory};
use tonic::Status;

use crate::chat;
use crate::job::{Job, Member};

pub(crate) const MAX_MEMBERS: usize = 4096;
const MAX_STOP_STRINGS: usize = 64;
const MAX_STOP_BYTES: usize = 256;
/// No text has tokens this long on average, so a longer prompt is refused without tokenising it.
const MAX_BYTES_PER_TOKEN: usize = 64;

pub(crate) fn require(holds: bool, problem: impl Into<String>) -> Result<(), Status> {
    if holds { Ok(()) } else { Err(Status::invalid_argument(problem)) }
}

pub(crate) fn invalid(error: impl ToString) -> Status {
    Status::invalid_argument(error.to_string())
}

pub(crate) struct Reader {
    pub(crate) tokenizer: Arc<Tokenizer>,
    pub(crate) architecture: Architecture,
}

impl Reader {
    /// The job, and the prompt as the template rendered it.
    pub(crate) fn generation(&self, request: &GenerateRequest) -> Result<(Job, String), Status> {
        let sampling = request.sampling.as_ref().ok_or_else(|| invalid("`sampling` is missing"))?;
        let Sampling { temperature, top_k, top_p, ref stop_strings, .. } = *sampling;
        let count = request.completions;
        require(
            (1..=MAX_MEMBERS).contains(&(count as usize)),
            format!("`completions` must be 1 to {MAX_MEMBERS}"),
        )?;
        require(
            temperature == 0.0 || is_temperature(temperature),
            "`temperature` must be 0 or more",
        )?;

        require(
            top_k.is_none_or(|k| (1..=MAX_KEPT_TOKENS).contains(&k)),
            format!("`top_k` must be 1 to {MAX_KEPT_TOKENS}"),
        )?;
        require(
            top_p.is_none_or(|p| p > 0.0 && p <= 1.0),
            "`top_p` must be above 0 and at most 1",
        )?;
        require(
            stop_strings.len() <= MAX_STOP_STRINGS
                && stop_strings.iter().all(|s| (1..=MAX_STOP_BYTES).contains(&s.len())),
            format!(
                "`stop_strings` takes up to {MAX_STOP_STRINGS} strings of 1 to {MAX_STOP_BYTES} bytes"
            ),
        )?;
        let (top_k, top_p) = (top_k.map(|k| k as usize), top_p.filter(|&p| p < 1.0));
        let cut = top_k.is_some() || top_p.is_some();
        let cut = cut.then_some(Cut { top_k, top_p, max_kept: MAX_KEPT_TOKENS as usize });
        let allowed = self.allowed(&sampling.allowed_ids, &sampling.allowed_texts)?;

        let (prompt, text) = self.prompt(request.prompt.as_ref())?;
        let room = self.room(&prompt, sampling.max_total_tokens as usize)?;
        let (tokenizer, sampling) = (self.tokenizer.clone(), sampling.clone());
        let first = u64::from(request.first_member);
        let job = Job {
            prompt,
            members: (first..first + u64::from(count))
                .map(|stream| Member::sampled(request.seed, stream))
                .collect(),
            distribution: Draw { temperature, cut, allowed, ..Default::default() },
            watcher: None,
            max_new_tokens: if sampling.max_new_tokens == 0 {
                room
            } else {
                room.min(sampling.max_new_tokens as usize)
            },
            stops: Box::new(move |tokens| {
                ends_in_stop_token(&tokenizer, &sampling, tokens)
                    || ends_in_stop_string(&tokenizer, &sampling, tokens)
            }),
        };
        Ok((job, text))
    }

    pub(crate) fn scoring(&self, request: &ScoreRequest) -> Result<Job, Status> {
        let temperature = request.temperature.unwrap_or(1.0);
        require(is_temperature(temperature), "`temperature` must be above 0")?;
        require(
            request.continuations.len() <= MAX_MEMBERS,
            format!("`continuations` takes up to {MAX_MEMBERS}"),
        )?;
        let allowed = self.allowed(&request.allowed_ids, &[])?;
        for continuation in &request.continuations {
            self.check_ids(&continuation.ids, "continuations")?;
            let inside =
                |set: &Arc<[u32]>| continuation.ids.iter().all(|id| set.binary_search(id).is_ok());
            require(
                allowed.as_ref().is_none_or(inside),
                "`continuations` holds a token outside `allowed_ids`",
            )?;
        }
        let (prompt, _) = self.prompt(request.prompt.as_ref())?;
        let longest =
            request.continuations.iter().map(|tokens| tokens.ids.len()).max().unwrap_or(0);
        let room = self.room(&prompt, 0)?;
        if longest > room {
            return Err(Status::out_of_range(format!(
                "a continuation has {longest} tokens, but the prompt leaves room for {room}; shorten one of them"
            )));
        }
        Ok(Job {
            prompt,
            members: request
                .continuations
                .iter()
                .map(|tokens| Member::given(tokens.ids.clone()))
                .collect(),
            distribution: Draw { temperature, allowed, ..Default::default() },
            watcher: None,
            max_new_tokens: longest,
            stops: Box::new(|_| false),
        })
    }

    pub(crate) fn completion(
        &self,
        trajectory: Trajectory,
        sampling: &Sampling,
    ) -> Result<Completion, Status> {
        let tokens = &trajectory.tokens;
        let has_stop_token = ends_in_stop_token(&self.tokenizer, sampling, tokens);
        let shown = tokens.len() - usize::from(has_stop_token);
        let mut text = self
            .tokenizer
            .decode(&tokens[..shown])
            .map_err(|error| Status::internal(error.to_string()))?;
        if let Some(end) = sampling.stop_strings.iter().filter_map(|stop| text.find(stop)).min() {
            text.truncate(end);
        }
        Ok(Completion { trajectory: Some(trajectory), text, has_stop_token })
    }

    pub(crate) fn prompt(&self, prompt: Option<&Prompt>) -> Result<(Vec<u32>, String), Status> {
        let (ids, text) = match prompt.and_then(|prompt| prompt.kind.as_ref()) {
            None => return Err(invalid("`prompt` is missing")),
            Some(Kind::Tokens(tokens)) => (tokens.ids.clone(), String::new()),
            Some(Kind::Text(text)) => {
                (self.tokenizer.encode_plain(self.plausible(text)?).map_err(invalid)?, text.clone())
            }
            Some(Kind::Chat(chat)) => {
                let text = chat::render(&self.tokenizer, chat)?;
                (self.encode(&format!("{text}{}", chat.reply_prefix))?, text)
            }
            Some(Kind::NextTurn(turn)) => {
                let chat = turn.chat.as_ref().ok_or_else(|| invalid("`chat` is missing"))?;
                let suffix = chat::suffix(&self.tokenizer, chat, turn)?;
                let added = self.encode(&format!("{suffix}{}", chat.reply_prefix))?;
                ([&turn.ids[..], &added].concat(), chat::render(&self.tokenizer, chat)?)
            }
        };
        require(!ids.is_empty(), "`prompt` is empty")?;
        self.check_ids(&ids, "prompt")?;
        Ok((ids, text))
    }

    pub(crate) fn encode(&self, text: &str) -> Result<Vec<u32>, Status> {
        self.tokenizer.encode(self.plausible(text)?).map_err(invalid)
    }

    fn plausible<'a>(&self, text: &'a str) -> Result<&'a str, Status> {
        let (bytes, context) = (text.len(), self.architecture.context_length);
        if bytes / MAX_BYTES_PER_TOKEN > context {
            let problem = format!(
                "the prompt has {bytes} bytes, far past the model's context of {context} tokens"
            );
            return Err(Status::out_of_range(format!("{problem}; shorten it")));
        }
        Ok(text)
    }

    /// The tokens that may follow `prompt`. A `limit` of 0 is none.
    fn room(&self, prompt: &[u32], limit: usize) -> Result<usize, Status> {
        let context = self.architecture.context_length;
        let (limit, name, fix) = match (1..context).contains(&limit) {
            true => (limit, "the token limit", "raise the limit"),
            false => (context, "the model's context", "use a model with a longer context"),
        };
        limit.checked_sub(prompt.len()).filter(|&room| room > 0).ok_or_else(|| {
            Status::out_of_range(format!(
                "the prompt has {} tokens, which leaves no room in {name} of {limit}; shorten it, or {fix}",
                prompt.len()
            ))
        })
    }

    fn check_ids(&self, ids: &[u32], field: &str) -> Result<(), Status> {
        let vocab = self.architecture.vocab_size;
        require(
            ids.iter().all(|&id| (id as usize) < vocab),
            format!("`{field}` holds an id past the vocabulary of {vocab}"),
        )
    }

    pub(crate) fn allowed(
        &self,
        ids: &[u32],
        texts: &[String],
    ) -> Result<Option<Arc<[u32]>>, Status> {
        let mut ids = ids.to_vec();
        for text in texts {
            let id = self.tokenizer.single_token(text);
            ids.push(id.ok_or_else(|| {
                invalid(format!("the allowed text {text:?} is not one token of this model"))
            })?);
        }
        self.check_ids(&ids, "allowed_ids")?;
        ids.sort_unstable();
        ids.dedup();
        Ok((!ids.is_empty()).then(|| ids.into()))
    }
}

fn is_temperature(value: f32) -> bool {
    value.is_normal() && value > 0.0
}

pub(crate) fn ends_in_stop_token(
    tokenizer: &Tokenizer,
    sampling: &Sampling,
    tokens: &[u32],
) -> bool {
    !sampling.ignore_stop_tokens && tokens.last().is_some_and(|&token| tokenizer.is_stop(token))
}

/// Decodes only enough of the end to hold the longest string; the rest was searched before.
fn ends_in_stop_string(tokenizer: &Tokenizer, sampling: &Sampling, tokens: &[u32]) -> bool {
    /// For tokens that decode to nothing, and for characters that the window cuts.
    const SLACK: usize = 16;
    let Some(longest) = sampling.stop_strings.iter().map(String::len).max() else { return false };
    let tail = tokenizer.decode(&tokens[tokens.len().saturating_sub(longest + SLACK)..]);
    tail.is_ok_and(|tail| sampling.stop_strings.iter().any(|stop| tail.contains(stop)))
}
