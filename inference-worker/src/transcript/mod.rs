//! A finished conversation as ids, for supervised training. Each turn is encoded as it would be in
//! an episode, so the model is trained on the very prompts that it will be sampled with.

mod reply;

use rollcage_proto::v1::{Chat, FinishReason, Trajectory, TranscribeRequest, Transcript};
use tonic::Status;

use self::reply::Written;
use crate::request::{Reader, invalid, require};
use crate::{chat, limits};

impl Reader {
    pub(crate) fn transcript(&self, request: &TranscribeRequest) -> Result<Transcript, Status> {
        let whole = request.chat.as_ref().ok_or_else(|| invalid("`chat` is missing"))?;
        limits::check_chat(whole, self.architecture.context_length)?;
        let is_trained = |at: &usize| {
            let message = &whole.messages[*at];
            message.role == "assistant" && !message.is_context
        };
        // A greeting before anyone has asked is part of the prompt.
        let asked = whole.messages.iter().position(|message| message.role == "user").unwrap_or(0);
        let replies = Vec::from_iter((asked..whole.messages.len()).filter(is_trained));
        require(!replies.is_empty(), "`chat` has no reply from the assistant")?;

        let up_to = |end: usize| Chat {
            messages: whole.messages[..end].into(),
            template_kwargs_json: whole.template_kwargs_json.clone(),
            reply_prefix: String::new(),
        };
        let mut ids = Vec::new();
        let mut mask = Vec::new();
        let mut previous = None;
        for at in replies {
            let (lead, prefix) = match previous {
                None => (chat::render(self, &up_to(at))?, &whole.reply_prefix[..]),
                Some(last) => (chat::suffix(self, &up_to(at), &ids, at - last - 1)?, ""),
            };
            let Written { lead, reply } = Written::new(self, &up_to(at + 1), lead, prefix)?;
            let lead = self.encode(&lead)?;
            // Some templates end the last turn with another token than the earlier ones.
            if previous.is_some() && lead.first().is_some_and(|&id| self.tokenizer.is_stop(id)) {
                ids.pop();
            }
            ids.extend(lead);
            mask.resize(ids.len(), false);
            if request.allowed_texts.is_empty() {
                ids.extend(self.up_to_stop_token(&reply)?);
            } else {
                ids.push(self.choice(&whole.messages[at].content, &request.allowed_texts)?);
            }
            mask.resize(ids.len(), true);
            previous = Some(at);
            let context = self.architecture.context_length;
            if ids.len() > context {
                return Err(Status::out_of_range(format!(
                    "the conversation is longer than the model's context of {context} tokens; shorten it"
                )));
            }
        }
        let start = mask.iter().position(|&trained| trained).unwrap_or(ids.len());
        let trajectory = Trajectory {
            tokens: ids.split_off(start),
            mask: mask.split_off(start),
            finish_reason: FinishReason::Stop.into(),
            ..Default::default()
        };
        let allowed = self.allowed(&[], &request.allowed_texts)?;
        Ok(Transcript {
            prompt: ids,
            trajectory: Some(trajectory),
            allowed: allowed.as_deref().unwrap_or_default().into(),
        })
    }

    fn choice(&self, reply: &String, allowed: &[String]) -> Result<u32, Status> {
        let id = self.tokenizer.single_token(reply).filter(|_| allowed.contains(reply));
        id.ok_or_else(|| invalid("the reply is not one of `allowed_texts`, or not one token"))
    }

    /// What a template writes after the token that ends a turn is not the policy's.
    fn up_to_stop_token(&self, reply: &str) -> Result<Vec<u32>, Status> {
        let mut ids = self.encode(reply)?;
        let end = ids.iter().position(|&id| self.tokenizer.is_stop(id));
        ids.truncate(1 + end.ok_or_else(|| {
            invalid("this model's chat template ends a reply with no stop token, so it could not learn to stop")
        })?);
        Ok(ids)
    }
}
