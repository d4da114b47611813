//! One episode as its endpoint sees it: OpenAI's requests, answered by the ticket's weights and settings.

use std::sync::Mutex;

use rollcage_proto::conversation::{self, Tools};
use rollcage_proto::format::Format;
use rollcage_proto::openai::{self, ChatRequest, Stop};
use rollcage_proto::v1::prompt::Kind;
use rollcage_proto::v1::{Chat, Completion, Sampling};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::OnceCell;
use tonic::{Code, Status};

use super::called::Called;
use super::recorder::{Recorder, Sampled, Wish};
use crate::activity::{Dial, lock};
use crate::data::Conversation;
use crate::messages::{finish_reason, message};
use crate::policy::Policy;
use crate::sampling::SamplingOptions;

/// Any name but the other two means this one, so that an agent may keep the name that it has.
pub(super) const POLICY: &str = "policy";
pub(super) const UNRECORDED: &str = "policy-unrecorded";
pub(super) const UNTRAINED: &str = "untrained";

/// Beside `stream`, these are passed over as `temperature` is: the ticket says how to sample.
const ALLOWED: [&str; 5] =
    ["stream", "frequency_penalty", "presence_penalty", "repetition_penalty", "min_p"];
const MAX_CHOICES: u32 = 128;

#[derive(Deserialize)]
struct Request {
    #[serde(default)]
    model: String,
    n: Option<u32>,
    max_tokens: Option<u32>,
    max_completion_tokens: Option<u32>,
    stop: Option<Stop>,
    #[serde(default)]
    include_stop_str_in_output: bool,
}

#[derive(Deserialize)]
struct TextRequest {
    prompt: String,
}

pub(super) struct Episode {
    pub(super) trained: Recorder,
    unrecorded: Recorder,
    untrained: Recorder,
    format: OnceCell<Format>,
    system_prompt: Option<String>,
    reply_prefix: String,
    /// The recipe's, which stay in a reply.
    stops: Vec<String>,
    /// Runs while it waits for a model.
    pub(super) sampling: Dial,
    /// A call failed through no fault of the agent's, so its reward would say nothing of the policy.
    pub(super) fault: Mutex<Option<String>>,
}

fn require(holds: bool, problem: &str) -> Result<(), Status> {
    if holds { Ok(()) } else { Err(Status::invalid_argument(problem)) }
}

fn answer(object: &str, model: &str, choices: Vec<Value>, sampled: &Sampled) -> Value {
    let written =
        sampled.completions.iter().flat_map(|it| &it.trajectory).map(|reply| reply.tokens.len());
    let mut answer = openai::envelope(
        if object == "text_completion" { "cmpl" } else { "chatcmpl" },
        object,
        model,
    );
    answer["choices"] = choices.into();
    answer["usage"] = openai::usage(sampled.prompt.len(), written.sum());
    answer
}

fn choice(index: usize, completion: &Completion) -> Value {
    json!({"index": index, "logprobs": null, "finish_reason": completion.trajectory.as_ref().map(finish_reason)})
}

impl Episode {
    pub(super) fn new(policy: Policy, sampling: &Sampling, replies: &SamplingOptions) -> Self {
        Self {
            unrecorded: Recorder::new(policy.fork(1), sampling.clone()),
            untrained: Recorder::new(policy.fork(2).untrained(), sampling.clone()),
            trained: Recorder::new(policy, sampling.clone()),
            format: OnceCell::new(),
            system_prompt: replies.custom_system_prompt.clone(),
            reply_prefix: replies.reply_prefix.clone().unwrap_or_default(),
            stops: sampling.stop_strings.clone(),
            sampling: Dial::default(),
            fault: Mutex::default(),
        }
    }

    fn recorder(&self, model: &str) -> &Recorder {
        match model {
            UNRECORDED => &self.unrecorded,
            UNTRAINED => &self.untrained,
            _ => &self.trained,
        }
    }

    fn note_failure(&self, status: &Status) {
        if !matches!(status.code(), Code::InvalidArgument | Code::OutOfRange) {
            *lock(&self.fault) = Some(status.message().into());
        }
    }

    /// The model's format and, if `asked` needs it, the text of `chat` without the reply's prefix.
    async fn preview(&self, asked: &ChatRequest, chat: &Chat) -> Result<(Format, String), Status> {
        let _sampling = self.sampling.run();
        let policy = &self.trained.policy;
        let describing = self.format.get_or_try_init(|| async {
            policy.describe(false).await.map(|model| Format::from_json(&model.format_json))
        });
        let format = *describing.await?;
        if !asked.needs_prompt(format)? {
            return Ok((format, String::new()));
        }
        let chat = Chat { reply_prefix: String::new(), ..chat.clone() };
        Ok((format, policy.render(Kind::Chat(chat)).await?.text))
    }

    /// Each completion's `plain_text` is what the agent is to get.
    async fn sample(&self, request: &Request, prompt: Kind) -> Result<Sampled, Status> {
        let wish = Wish {
            count: request.n.unwrap_or(1),
            max_tokens: request.max_completion_tokens.or(request.max_tokens),
            stops: request.stop.iter().flat_map(Stop::strings).collect(),
        };
        require((1..=MAX_CHOICES).contains(&wish.count), "`n` must be 1 to 128")?;
        require(wish.max_tokens != Some(0), "`max_tokens` must be at least 1")?;
        let _sampling = self.sampling.run();
        let sampled = self.recorder(&request.model).sample(prompt, &wish).await;
        let mut sampled = sampled.inspect_err(|status| self.note_failure(status))?;
        let left_out = Vec::from_iter(
            wish.stops
                .iter()
                .filter(|stop| !request.include_stop_str_in_output && !self.stops.contains(stop)),
        );
        for Completion { plain_text, .. } in &mut sampled.completions {
            let kept =
                left_out.iter().find_map(|stop| plain_text.strip_suffix(*stop)).map(str::len);
            plain_text.truncate(kept.unwrap_or(plain_text.len()));
        }
        Ok(sampled)
    }

    pub(super) async fn complete_text(&self, fields: &Value) -> Result<Value, Status> {
        openai::refuse_all_but(fields, &ALLOWED)?;
        let request: Request = openai::read(fields)?;
        let TextRequest { prompt } = openai::read(fields)?;
        let chat = Chat { messages: vec![message("user", &prompt)], ..Default::default() };
        let sampled = self.sample(&request, Kind::Text(prompt)).await?;
        let choices = sampled.completions.iter().enumerate().map(|(index, completion)| {
            let text = &completion.plain_text;
            self.recorder(&request.model).note_reply(&chat, &message("assistant", text));
            let mut choice = choice(index, completion);
            choice["text"] = json!(text);
            choice
        });
        Ok(answer("text_completion", &request.model, choices.collect(), &sampled))
    }

    pub(super) async fn complete_chat(&self, fields: &Value) -> Result<Value, Status> {
        openai::refuse_all_but(fields, &ALLOWED)?;
        let request: Request = openai::read(fields)?;
        let asked: ChatRequest = openai::read(fields)?;
        let recorder = self.recorder(&request.model);
        let mut chat = asked.chat(recorder.policy.template_variables())?;
        let conversation = Conversation { messages: chat.messages, ..Default::default() };
        chat.messages = conversation.with_system(self.system_prompt.as_deref(), None).messages;

        let preview = self.preview(&asked, &chat).await;
        let (format, prompt) = preview.inspect_err(|status| self.note_failure(status))?;
        let parser = asked.open_reply(&mut chat, format, &prompt)?;
        // The recipe's prefix is told with the reply, and one of the agent's own is not.
        let mut told_prefix = String::new();
        if chat.reply_prefix.is_empty() {
            chat.reply_prefix.clone_from(&self.reply_prefix);
            told_prefix = format.prefix(&prompt, &self.reply_prefix);
        }
        let sampled = self.sample(&request, Kind::Chat(chat.clone())).await?;

        let choices = sampled.completions.iter().enumerate().map(|(index, completion)| {
            let text = &completion.plain_text;
            let parsed = parser.clone().push(&format!("{told_prefix}{text}"), true);
            let has_calls = !parsed.calls.is_empty();
            let mut choice = choice(index, completion);
            if has_calls && choice["finish_reason"] == "stop" {
                choice["finish_reason"] = "tool_calls".into();
            }
            let mut reply = asked.message(&parsed, format);
            reply["role"] = "assistant".into();

            let is_told_whole = parsed.calls.len() <= asked.max_calls();
            let told = conversation::read(std::slice::from_ref(&reply), &Tools::default());
            if let Some(told) = told.into_iter().flatten().next().filter(|_| is_told_whole) {
                recorder.note_reply(&chat, &told);
                if format.is_usual() {
                    recorder.note_text(told, format!("{}{text}", chat.reply_prefix));
                } else if has_calls {
                    let own = completion.trajectory.iter().flat_map(|reply| &reply.tokens);
                    let ids = sampled.prompt.iter().chain(own).copied().collect();
                    recorder.note_calls(Called { asked: chat.clone(), told, ids });
                }
            }
            choice["message"] = reply;
            choice
        });
        Ok(answer("chat.completion", &request.model, choices.collect(), &sampled))
    }
}
