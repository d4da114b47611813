//! One reply of a group, which goes on for as long as the policy calls its tool.

use rollcage_proto::v1::prompt::Kind;
use rollcage_proto::v1::{
    Chat, ChatMessage, Completion, FinishReason, NextTurn, Sampling, Trajectory,
};
use serde_json::Value;
use tonic::Code;

use crate::error::RolloutError;
use crate::messages::message;
use crate::policy::Policy;

#[tonic::async_trait]
pub(crate) trait Tool: Send + Sync {
    /// For the chat template's `tools`, if the model is to be told of it that way.
    fn declaration(&self) -> Option<Value>;
    /// The most calls in one episode.
    fn max_calls(&self) -> u32;
    /// The messages that answer `reply`; none if it calls nothing. An error is the tool's own fault.
    async fn answer(&self, reply: &str) -> Result<Vec<ChatMessage>, String>;
}

pub(super) struct Episode {
    /// Everything after the prompt. Only what the policy sampled is trained on.
    pub(super) trajectory: Trajectory,
    /// The conversation before `reply`.
    pub(super) chat: Chat,
    pub(super) reply: String,
    pub(super) plain_reply: String,
    pub(super) tool_calls: u32,
    /// Why it cannot be scored.
    pub(super) fault: Option<String>,
}

impl Episode {
    pub(super) fn new(opening: &Chat, first: Completion) -> Self {
        Self {
            trajectory: first.trajectory.unwrap_or_default(),
            chat: Chat { reply_prefix: String::new(), ..opening.clone() },
            reply: first.text,
            plain_reply: first.plain_text,
            tool_calls: 0,
            fault: None,
        }
    }

    /// The whole conversation, with the last reply.
    pub(super) fn messages(&self) -> Vec<ChatMessage> {
        [&self.chat.messages[..], &[message("assistant", &self.reply)]].concat()
    }

    /// `sampling.max_total_tokens` bounds the whole episode, tool output included.
    pub(super) async fn go_on(
        &mut self,
        tool: &dyn Tool,
        prompt: &[u32],
        sampling: &Sampling,
        mut policy: Policy,
    ) -> Result<(), RolloutError> {
        while self.tool_calls < tool.max_calls() && !self.trajectory.is_truncated() {
            let results = tool.answer(&self.reply).await.unwrap_or_else(|why| {
                self.fault = Some(why);
                Vec::new()
            });
            if results.is_empty() {
                break;
            }
            let (mut chat, added) = (self.chat.clone(), results.len() as u32);
            chat.messages.push(message("assistant", &self.reply));
            chat.messages.extend(results);
            let ids = [prompt, &self.trajectory.tokens].concat();
            let turn = NextTurn { ids: ids.clone(), chat: Some(chat.clone()), added };
            let mut response = match policy.generate(Kind::NextTurn(turn), sampling, 1).await {
                Err(status) if status.code() == Code::OutOfRange => {
                    self.trajectory.set_finish_reason(FinishReason::Length);
                    break;
                }
                answer => answer?,
            };
            let (Some(given), Some(Completion { trajectory: Some(sampled), text, plain_text, .. })) =
                (response.prompt.strip_prefix(&ids[..]), response.completions.pop())
            else {
                return Err(RolloutError::Failed(
                    "the worker changed an earlier turn's tokens".into(),
                ));
            };
            self.trajectory.append(given, sampled);
            self.chat = chat;
            self.reply = text;
            self.plain_reply = plain_text;
            self.tool_calls += 1;
        }
        Ok(())
    }
}
