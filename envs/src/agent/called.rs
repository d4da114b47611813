//! Replies that called tools, kept so that the turn with their results goes on from the sampled ids.
//!
//! In most formats a template cannot write such a reply as it was sampled: it sorts the arguments,
//! or puts the header in another order, and a client may have dropped the thinking.

use rollcage_proto::conversation;
use rollcage_proto::v1::{Chat, ChatMessage, NextTurn};
use serde_json::Value;

pub(super) struct Called {
    pub(super) asked: Chat,
    /// The reply as the agent got it.
    pub(super) told: ChatMessage,
    /// The prompt and the reply.
    pub(super) ids: Vec<u32>,
}

fn of_each_call(message: &ChatMessage, key: &str) -> Vec<Value> {
    let calls = conversation::extra(message).shift_remove("tool_calls").unwrap_or_default();
    calls.as_array().into_iter().flatten().map(|call| call[key].clone()).collect()
}

/// A message's words and calls, without the ids that a client may drop or change.
pub(super) fn substance(message: &ChatMessage) -> (&str, Vec<Value>) {
    (message.content.trim(), of_each_call(message, "function"))
}

/// `chat` as the next turn after one of `all`, if it adds only that reply and the tools' results.
pub(super) fn next_turn(all: &[Called], chat: &Chat) -> Option<NextTurn> {
    let added = chat.messages.iter().rev().take_while(|message| message.role == "tool").count();
    let (reply, before) = chat.messages[..chat.messages.len() - added].split_last()?;
    if added == 0 || reply.role != "assistant" {
        return None;
    }
    let reasoning = conversation::reasoning(reply).filter(|text| !text.is_empty());
    let same = all.iter().filter(|called| {
        called.asked.messages == before
            && called.asked.template_kwargs_json == chat.template_kwargs_json
            && substance(&called.told) == substance(reply)
            && (reasoning.is_none() || reasoning == conversation::reasoning(&called.told))
    });
    // Replies to one prompt may make the same calls after different thoughts.
    let call_ids = of_each_call(reply, "id");
    let called = same.max_by_key(|called| of_each_call(&called.told, "id") == call_ids)?;
    Some(NextTurn { ids: called.ids.clone(), chat: Some(chat.clone()), added: added as u32 })
}

#[cfg(test)]
mod tests {
    use rollcage_proto::conversation::Tools;
    use serde_json::json;

    use super::*;

    fn chat(messages: &[Value]) -> Chat {
        let messages = conversation::read(messages, &Tools::default()).unwrap();
        Chat { messages, ..Default::default() }
    }

    #[test]
    fn results_go_on_from_the_reply_that_called_for_them() {
        let user = json!({"role": "user", "content": "a"});
        let result = json!({"role": "tool", "content": "b"});
        let reply = |id: &str, name: &str, thought: Option<&str>| {
            let calls = [json!({"id": id, "name": name})];
            json!({"role": "assistant", "reasoning_content": thought, "tool_calls": calls})
        };
        let all = [(1, "x"), (2, "y")].map(|(token, id)| Called {
            asked: chat(std::slice::from_ref(&user)),
            told: chat(&[reply(id, "f", Some(id))]).messages.remove(0),
            ids: vec![token],
        });
        for (given, last, ids) in [
            (reply("x", "f", None), &result, Some(vec![1])),
            (reply("other", "f", Some("x")), &result, Some(vec![1])),
            (reply("x", "f", Some("rewritten")), &result, None),
            (reply("x", "g", None), &result, None),
            (reply("x", "f", None), &user, None),
        ] {
            let turn = next_turn(&all, &chat(&[user.clone(), given, last.clone()]));
            assert_eq!(turn.map(|turn| turn.ids), ids);
        }
    }
}
