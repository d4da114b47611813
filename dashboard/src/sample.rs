//! From rows of `samples/`, whose fields differ by environment, to a group of replies to one prompt.

use serde::Serialize;
use serde_json::{Map, Value};

pub(crate) type Row = Map<String, Value>;

/// Where environments keep the item's own words, or else its name.
const TITLES: [&str; 4] = ["question", "question_info", "task", "problem"];

#[derive(Clone, Debug, PartialEq, Serialize)]
pub(crate) struct Turn {
    pub(crate) role: String,
    pub(crate) text: String,
    /// The tools that it calls, each as `name(arguments)`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) calls: Vec<String>,
}

#[derive(Debug, Serialize)]
pub(crate) struct Reply {
    pub(crate) reward: Option<f64>,
    pub(crate) turns: Vec<Turn>,
    /// The row's other fields.
    pub(crate) details: Row,
}

#[derive(Debug, Serialize)]
pub(crate) struct Group {
    pub(crate) step: u64,
    pub(crate) environment: String,
    pub(crate) number: Option<u64>,
    pub(crate) title: String,
    /// Of all its replies that have one, logged or not.
    pub(crate) rewards: Vec<f64>,
    pub(crate) truncated: u64,
    /// Why it, or one of its replies, failed.
    pub(crate) error: Option<String>,
    /// The turns that all replies begin with.
    pub(crate) prompt: Vec<Turn>,
    pub(crate) replies: Vec<Reply>,
}

/// A row that names no group is a group of its own.
pub(crate) fn begins_group(row: &Row) -> bool {
    row.contains_key("group_scores") || !row.contains_key("group")
}

fn text(value: Value) -> String {
    match value {
        Value::String(text) => text,
        Value::Null => String::new(),
        other => other.to_string(),
    }
}

fn turn(role: &str, text: &str) -> Turn {
    Turn { role: role.into(), text: text.into(), calls: Vec::new() }
}

fn message(message: Value) -> Turn {
    let Some(role) = message["role"].as_str() else { return turn("text", &text(message)) };
    let call = |call: &Value| {
        let function = call.get("function").unwrap_or(call);
        format!("{}({})", text(function["name"].clone()), text(function["arguments"].clone()))
    };
    let mut turn = turn(role, &text(message["content"].clone()));
    turn.calls = message["tool_calls"].as_array().into_iter().flatten().map(call).collect();
    turn.role.extend(message["name"].as_str().map(|name| format!(" {name}")));
    turn
}

fn take_turns(row: &mut Row) -> Vec<Turn> {
    match row.shift_remove("messages").or_else(|| row.shift_remove("full_text")) {
        Some(Value::Array(messages)) => messages.into_iter().map(message).collect(),
        Some(whole) => {
            let (whole, reply) = (text(whole), row.shift_remove("completion").map(text));
            match reply.as_ref().and_then(|reply| Some((whole.strip_suffix(reply)?, reply))) {
                Some((prompt, reply)) => vec![turn("prompt", prompt), turn("assistant", reply)],
                None => vec![turn("text", &whole)],
            }
        }
        // In Prompt Golf, a prompt is what the policy writes.
        None => Vec::from_iter(row.shift_remove("prompt").map(|p| turn("assistant", &text(p)))),
    }
}

impl Reply {
    fn new(mut row: Row) -> Self {
        let reward = row.shift_remove("reward").or_else(|| row.shift_remove("score"));
        let turns = take_turns(&mut row);
        row.retain(|name, value| {
            let is_of_group =
                ["step", "environment", "group", "group_scores", "group_truncated", "group_error"];
            !value.is_null() && !is_of_group.iter().chain(&TITLES).any(|known| known == name)
        });
        Self { reward: reward.and_then(|reward| reward.as_f64()), turns, details: row }
    }
}

impl Group {
    /// NaN if it has no reward.
    pub(crate) fn mean_reward(&self) -> f64 {
        self.rewards.iter().sum::<f64>() / self.rewards.len() as f64
    }

    /// `None` without a first row that has a step.
    pub(crate) fn new(rows: Vec<Row>) -> Option<Self> {
        let first = rows.first()?;
        let count = |name| first.get(name).and_then(Value::as_u64);
        let (step, number, truncated) = (count("step")?, count("group"), count("group_truncated"));
        let environment = first.get("environment").cloned().map(text).unwrap_or_default();
        let title = TITLES.iter().find_map(|name| first.get(*name)).cloned().map(text);
        let error = rows.iter().find_map(|row| row.get("error").or(row.get("group_error")));
        let error = error.cloned().map(text);
        let scores = first.get("group_scores").and_then(Value::as_array);
        let scores = scores.map(|scores| Vec::from_iter(scores.iter().filter_map(Value::as_f64)));

        let mut replies = Vec::from_iter(rows.into_iter().map(Reply::new));
        // A lone reply's row may hold a mark in place of its reward, or neither.
        if let ([reply], Some(scores @ ([] | [_]))) = (&mut replies[..], scores.as_deref())
            && !reply.details.contains_key("error")
        {
            reply.reward = scores.first().copied();
        }
        let is_shared = |at: &usize| {
            let same = |reply: &Reply| reply.turns[*at] == replies[0].turns[*at];
            replies.iter().all(|reply| at + 1 < reply.turns.len()) && replies.iter().all(same)
        };
        let shared = (0..).take_while(is_shared).count();
        let prompt = replies[0].turns[..shared].to_vec();
        replies.iter_mut().for_each(|reply| drop(reply.turns.drain(..shared)));
        let asked = || prompt.iter().rfind(|turn| turn.role == "user").or(prompt.last());
        Some(Self {
            title: title.or_else(|| Some(asked()?.text.clone())).unwrap_or_default(),
            rewards: scores.unwrap_or_else(|| replies.iter().filter_map(|r| r.reward).collect()),
            truncated: truncated.unwrap_or(0),
            error,
            step,
            environment,
            number,
            prompt,
            replies,
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn group(rows: Value) -> Value {
        json!(Group::new(serde_json::from_value(rows).unwrap()))
    }

    #[test]
    fn chats_share_their_prompt_and_keep_their_own_turns() {
        let chat = |texts: &[&str]| {
            let turn = |(text, role)| json!({"role": role, "content": text});
            Value::from_iter(texts.iter().zip(["user", "assistant"].iter().cycle()).map(turn))
        };
        let group = group(json!([
            {"step": 3, "group": 7, "group_scores": [1, 0.5], "messages": chat(&["q", "a"]), "score": 1},
            {"step": 3, "group": 7, "messages": chat(&["q", "a", "4", "b"]), "score": null, "error": "down"},
        ]));
        assert_eq!((&group["title"], &group["rewards"]), (&json!("q"), &json!([1.0, 0.5])));
        assert_eq!(group["prompt"], json!([{"role": "user", "text": "q"}]));
        let [first, second] = [&group["replies"][0], &group["replies"][1]];
        assert_eq!((&first["reward"], &first["turns"][0]["text"]), (&json!(1.0), &json!("a")));
        assert_eq!((&second["reward"], &second["turns"][2]["text"]), (&json!(null), &json!("b")));
        assert_eq!(second["details"], json!({"error": "down"}));
    }

    #[test]
    fn a_turn_shows_the_tools_that_it_calls() {
        let call = json!({"function": {"name": "add", "arguments": {"a": 1}}});
        let messages = json!([{"role": "tool", "name": "add", "content": "2"}, {"role": "assistant", "tool_calls": [call]}]);
        let group = group(json!([{"step": 1, "messages": messages}]));
        assert_eq!(group["prompt"][0]["role"], "tool add");
        assert_eq!(group["replies"][0]["turns"][0]["calls"], json!([r#"add({"a":1})"#]));
    }

    #[test]
    fn other_rows_give_a_title_a_reply_and_a_reward() {
        for (row, reply, reward) in [
            (
                json!({"question_info": "t", "full_text": "ask A", "completion": "A", "score": 1}),
                json!("A"),
                1.0,
            ),
            (
                json!({"question": "t", "messages": ["A"], "score": 0, "group_scores": [-1]}),
                json!("A"),
                -1.0,
            ),
            (json!({"task": "t", "prompt": "Be brief", "reward": 0.5}), json!("Be brief"), 0.5),
            (json!({"problem": "t", "nodes": 3, "group_scores": [1]}), json!(null), 1.0),
        ] {
            let mut row = row;
            row["step"] = 1.into();
            let group = group(json!([row]));
            assert_eq!((&group["title"], &group["rewards"]), (&json!("t"), &json!([reward])));
            assert_eq!(group["replies"][0]["turns"][0]["text"], reply);
            assert_eq!(group["replies"][0]["reward"], reward);
        }
    }
}
