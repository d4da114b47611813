//! Checks requests and turns them into jobs, and finished jobs into text.

use std::sync::Arc;

use rollcage_kernels::{Cut, Draw};
use rollcage_model::{Architecture, Tokenizer};
use rollcage_proto::MAX_KEPT_TOKENS;
use rollcage_proto::format::Format;
use rollcage_proto::v1::prompt::Kind;
use rollcage_proto::v1::{
    Chat, Completion, GenerateRequest, Prompt, Rendered, Sampling, ScoreRequest, Trajectory,
};
use tonic::Status;

use crate::chat;
use crate::ending::{Ending, Stop, TextOptions};
use crate::job::{Job, Member};
use crate::limits::{self, MAX_SEQUENCES};

const MAX_STOP_STRINGS: usize = 64;
const MAX_STOP_BYTES: usize = 256;

pub(crate) fn require(holds: bool, problem: impl Into<String>) -> Result<(), Status> {
    if holds { Ok(()) } else { Err(Status::invalid_argument(problem)) }
}

pub(crate) fn invalid(error: impl ToString) -> Status {
    Status::invalid_argument(error.to_string())
}

pub(crate) struct Reader {
    pub(crate) tokenizer: Arc<Tokenizer>,
    pub(crate) architecture: Architecture,
    pub(crate) format: Format,
}

/// A checked request for completions.
pub(crate) struct Sampled {
    pub(crate) job: Job,
    /// The prompt as the template rendered it.
    pub(crate) prompt_text: String,
    pub(crate) ending: Arc<Ending>,
}

impl Reader {
    pub(crate) fn generation(
        &self,
        request: &GenerateRequest,
        text_options: TextOptions,
    ) -> Result<Sampled, Status> {
        let sampling = request.sampling.as_ref().ok_or_else(|| invalid("`sampling` is missing"))?;
        let Sampling { temperature, top_k, top_p, ref stop_strings, .. } = *sampling;
        let count = request.completions;
        require(
            (1..=MAX_SEQUENCES).contains(&(count as usize)),
            format!("`completions` must be 1 to {MAX_SEQUENCES}"),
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

        self.check_ids(&text_options.stop_ids, "stop_token_ids")?;
        let ending = Ending::new(self.tokenizer.clone(), self.format, sampling, text_options);
        let ending = Arc::new(ending.map_err(invalid)?);

        let (prompt, prompt_text) = self.prompt(request.prompt.as_ref())?;
        let room = self.room(&prompt, sampling.max_total_tokens as usize)?;
        let stops = ending.clone();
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
            wants_routes: request.wants_routes,
            stops: Box::new(move |tokens| stops.stop(tokens).is_some()),
        };
        Ok(Sampled { job, prompt_text, ending })
    }

    pub(crate) fn scoring(&self, request: &ScoreRequest) -> Result<Job, Status> {
        let temperature = request.temperature.unwrap_or(1.0);
        require(is_temperature(temperature), "`temperature` must be above 0")?;
        require(
            request.continuations.len() <= MAX_SEQUENCES,
            format!("`continuations` takes up to {MAX_SEQUENCES}"),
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
            wants_routes: false,
            stops: Box::new(|_| false),
        })
    }

    pub(crate) fn prompt(&self, prompt: Option<&Prompt>) -> Result<(Vec<u32>, String), Status> {
        let context = self.architecture.context_length;
        let (ids, text) = match prompt.and_then(|prompt| prompt.kind.as_ref()) {
            None => return Err(invalid("`prompt` is missing")),
            Some(Kind::Tokens(tokens)) => (tokens.ids.clone(), String::new()),
            Some(Kind::Text(text)) => {
                (self.tokenizer.encode_plain(self.plausible(text)?).map_err(invalid)?, text.clone())
            }
            Some(Kind::Chat(chat)) => {
                limits::check_chat(chat, context)?;
                let text = chat::render(self, chat)?;
                (self.with_reply_prefix(&text, chat)?, Tokenizer::unmarked(&text))
            }
            Some(Kind::NextTurn(turn)) => {
                let chat = turn.chat.as_ref().ok_or_else(|| invalid("`chat` is missing"))?;
                limits::check_chat(chat, context)?;
                let suffix = chat::suffix(self, chat, &turn.ids, turn.added as usize)?;
                let added = self.with_reply_prefix(&suffix, chat)?;
                let text = chat::render(self, chat)?;
                ([&turn.ids[..], &added].concat(), Tokenizer::unmarked(&text))
            }
        };
        require(!ids.is_empty(), "`prompt` is empty")?;
        self.check_ids(&ids, "prompt")?;
        tracing::trace!("prompt ids {ids:?}");
        Ok((ids, text))
    }

    pub(crate) fn rendered(&self, prompt: &Prompt) -> Result<Rendered, Status> {
        let (ids, mut text) = self.prompt(Some(prompt))?;
        if let Some(Kind::Chat(chat)) = &prompt.kind {
            text = chat::render(self, chat)?;
            text += &self.reply_prefix(&text, &chat.reply_prefix);
        }
        Ok(Rendered { text, ids })
    }

    /// `prefix` in the model's own format, to follow the `rendered` prompt.
    pub(crate) fn reply_prefix(&self, rendered: &str, prefix: &str) -> String {
        self.format.prefix(rendered, &self.tokenizer.as_plain_text(prefix))
    }

    fn with_reply_prefix(&self, rendered: &str, chat: &Chat) -> Result<Vec<u32>, Status> {
        let prefix = self.reply_prefix(rendered, &chat.reply_prefix);
        self.encode(self.plausible(&format!("{rendered}{prefix}"))?)
    }

    pub(crate) fn encode(&self, text: &str) -> Result<Vec<u32>, Status> {
        limits::check_bytes(text.len(), self.architecture.context_length)?;
        self.tokenizer.encode(text).map_err(invalid)
    }

    fn plausible<'a>(&self, text: &'a str) -> Result<&'a str, Status> {
        limits::check_text(text, &self.tokenizer, self.architecture.context_length)?;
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
        let vocab = self.architecture.vocab_size;
        require(
            ids.len().max(texts.len()) <= vocab,
            format!("more tokens are allowed than the vocabulary's {vocab}; list each once"),
        )?;
        let mut ids = ids.to_vec();
        for text in texts {
            let id = self.tokenizer.single_token(self.plausible(text)?);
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

/// Its text is all that the policy wrote before the stop.
pub(crate) fn completion(trajectory: Trajectory, ending: &Ending) -> Result<Completion, Status> {
    let tokens = &trajectory.tokens;
    let stop = ending.stop(tokens);
    let shown = tokens.len() - usize::from(ending.hides_last_token(stop.as_ref()));
    let failed = |error: rollcage_model::Error| Status::internal(error.to_string());
    let mut text = ending.decode(&tokens[..shown]).map_err(failed)?;
    let mut plain_text = ending.decode_plainly(&tokens[..shown]).map_err(failed)?;
    if let Some(stop) = &stop {
        let whole = text.clone();
        stop.trim(&mut text);
        // What was cut may be a special token's name, which the plain text never had.
        let kept = plain_text.strip_suffix(&whole[text.len()..]).map(str::len);
        plain_text.truncate(kept.unwrap_or(plain_text.len()));
    }
    let has_stop_token = matches!(stop, Some(Stop::EndToken(_)));
    Ok(Completion { trajectory: Some(trajectory), text, has_stop_token, plain_text })
}
