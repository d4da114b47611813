//! A finished conversation as ids, for supervised training. Each turn is encoded as it would be in
//! an episode, so the model is trained on the very prompts that it will be sampled with.

use rollcage_proto::v1::prompt::Kind;
use rollcage_proto::v1::{
    Chat, FinishReason, NextTurn, Prompt, Trajectory, TranscribeRequest, Transcript,
};
use tonic::Status;

use crate::chat;
use crate::request::{Reader, invalid, require};

impl Reader {
    pub(crate) fn transcript(&self, request: &TranscribeRequest) -> Result<Transcript, Status> {
        let whole = request.chat.as_ref().ok_or_else(|| invalid("`chat` is missing"))?;
        let is_reply = |at: &usize| whole.messages[*at].role == "assistant";
        // A greeting before anyone has asked is part of the prompt.
        let asked = whole.messages.iter().position(|message| message.role == "user").unwrap_or(0);
        let replies = Vec::from_iter((asked..whole.messages.len()).filter(is_reply));
        require(!replies.is_empty(), "`chat` has no reply from the assistant")?;

        let (mut ids, mut mask, mut previous) = (Vec::new(), Vec::new(), None);
        for at in replies {
            let up_to = |end: usize| Chat {
                messages: whole.messages[..end].into(),
                template_kwargs_json: whole.template_kwargs_json.clone(),
                reply_prefix: if previous.is_none() {
                    whole.reply_prefix.clone()
                } else {
                    String::new()
                },
            };
            let kind = match previous {
                None => Kind::Chat(up_to(at)),
                Some(last) => Kind::NextTurn(NextTurn {
                    ids,
                    chat: Some(up_to(at)),
                    added: (at - last - 1) as u32,
                }),
            };
            (ids, _) = self.prompt(Some(&Prompt { kind: Some(kind) }))?;
            mask.resize(ids.len(), false);
            ids.extend(self.reply(&up_to(at + 1), &request.allowed_texts)?);
            mask.resize(ids.len(), true);
            previous = Some(at);
        }
        let (tokens, context) = (ids.len(), self.architecture.context_length);
        if tokens > context {
            return Err(Status::out_of_range(format!(
                "the conversation has {tokens} tokens, but the model's context is {context}; shorten it"
            )));
        }
        let start = mask.iter().position(|&trained| trained).unwrap_or(tokens);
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

    /// The ids of the last message, up to the token that ends its turn.
    fn reply(&self, chat: &Chat, allowed: &[String]) -> Result<Vec<u32>, Status> {
        if !allowed.is_empty() {
            let text = chat
                .messages
                .last()
                .map(|message| &message.content)
                .filter(|text| allowed.contains(text));
            let id = text.and_then(|text| self.tokenizer.single_token(text));
            return Ok(vec![id.ok_or_else(|| {
                invalid("the reply is not one of `allowed_texts`, or not one token")
            })?]);
        }
        let mut ids = self.encode(&chat::last_reply(&self.tokenizer, chat)?)?;
        let end = ids.iter().rposition(|&id| self.tokenizer.is_stop(id));
        ids.truncate(1 + end.ok_or_else(|| {
            invalid("this model's chat template ends a reply with no stop token, so it could not learn to stop")
        })?);
        Ok(ids)
    }
}
