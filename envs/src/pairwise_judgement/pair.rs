//! The question of a preference row, and its answers, as the text that a judge reads.

use rollcage_proto::conversation::as_text;
use rollcage_proto::v1::ChatMessage;

use crate::LoadError;
use crate::data::{ConversationReader, DataOptions, Row, shared_turns};

pub(super) struct Pair {
    pub(super) prompt: String,
    pub(super) chosen: Vec<String>,
    pub(super) rejected: Vec<String>,
}

impl Pair {
    /// Where the answers are conversations, the question is all that they share, and each answer is
    /// the rest of its own.
    pub(super) fn read(row: &Row, data: &DataOptions) -> Result<Self, LoadError> {
        let reader = data.conversation(row)?;
        let stated = reader.stated_prompt()?.map(|said| said.into_messages("user"));
        let has_prompt = stated.is_some();
        let stated = stated.unwrap_or_default();
        let chosen = reader.ending_with("chosen", &stated)?;
        let rejected = reader.ending_with("rejected", &stated)?;

        let mut sides = chosen.iter().chain(&rejected).map(|turns| &turns[..turns.len() - 1]);
        let question = match (sides.next(), sides.next()) {
            (Some(one), Some(other)) => shared_turns(one, other),
            (Some(only), None) => only,
            (None, _) if has_prompt => &stated,
            (None, _) => return Self::of_transcripts(row).ok_or_else(|| row.missing("prompt")),
        };
        let answers = |column, turns: &Option<Vec<ChatMessage>>| match turns {
            Some(turns) => Ok(vec![as_text(&turns[question.len()..], "assistant")]),
            None => reader.listed(column),
        };
        Ok(Self {
            prompt: prompt(&reader, question)?,
            chosen: answers("chosen", &chosen)?,
            rejected: answers("rejected", &rejected)?,
        })
    }

    /// Anthropic's pairs are two transcripts as text, which part after one of the assistant's labels.
    fn of_transcripts(row: &Row) -> Option<Self> {
        const LABEL: &str = "\n\nAssistant:";
        let chosen = row.get("chosen").ok()??.as_str()?;
        let rejected = row.get("rejected").ok()??.as_str()?;
        let mut labels = chosen.rmatch_indices(LABEL).map(|(at, _)| at + LABEL.len());
        let shared = labels.find(|&end| rejected.starts_with(&chosen[..end]))?;
        Some(Self {
            prompt: chosen[..shared - LABEL.len()].trim().into(),
            chosen: vec![chosen[shared..].trim().into()],
            rejected: vec![rejected[shared..].trim().into()],
        })
    }
}

fn prompt(reader: &ConversationReader, question: &[ChatMessage]) -> Result<String, LoadError> {
    if question.is_empty() {
        return Ok(String::new());
    }
    let whole = reader.with_other_columns(question.into())?;
    let prompt = as_text(&whole.messages, "user");
    Ok(match whole.variables.get("tools") {
        Some(tools) => format!("tools: {tools}\n\n{prompt}"),
        None => prompt,
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn read(row: Value) -> [String; 3] {
        let pair = Pair::read(&Row::alone("", row).unwrap(), &DataOptions::default()).unwrap();
        [pair.prompt, pair.chosen.concat(), pair.rejected.concat()]
    }

    fn turns(texts: &[&str]) -> Value {
        let roles = ["user", "assistant"].into_iter().cycle();
        texts.iter().zip(roles).map(|(text, role)| json!({"role": role, "content": text})).collect()
    }

    #[test]
    fn the_judge_sees_every_turn_wherever_the_row_keeps_it() {
        let good = turns(&["q", "a", "r", "good"]);
        let bad = turns(&["q", "a", "r", "bad"]);
        for row in [
            json!({"prompt": "q", "chosen": good, "rejected": bad}),
            json!({"prompt": "r", "chosen": good, "rejected": "bad"}),
            json!({"prompt": turns(&["q", "a"]), "chosen": turns(&["r", "good"]), "rejected": turns(&["r", "bad"])}),
            json!({"history": [["q", "a"]], "question": "r", "chosen": "good", "rejected": "bad"}),
        ] {
            assert_eq!(read(row), ["user: q\n\nassistant: a\n\nuser: r", "good", "bad"]);
        }
        let told =
            |answer| format!("\n\nHuman: q\n\nAssistant: a\n\nHuman: r\n\nAssistant: {answer}");
        let transcripts = json!({"chosen": told("good"), "rejected": told("bad")});
        assert_eq!(read(transcripts), ["Human: q\n\nAssistant: a\n\nHuman: r", "good", "bad"]);
        let parted_early = json!({"prompt": "q", "chosen": good, "rejected": turns(&["q", "b"])});
        assert_eq!(read(parted_early), ["q", "assistant: a\n\nuser: r\n\nassistant: good", "b"]);
    }

    #[test]
    fn an_answer_that_is_a_tool_call_is_not_blank() {
        let call = json!({"name": "add", "arguments": {"a": 1}});
        let chosen = json!([{"role": "assistant", "tool_calls": [call]}]);
        let [_, shown, _] = read(json!({"prompt": "q", "chosen": chosen, "rejected": "no"}));
        assert_eq!(shown, r#"[calls {"name":"add","arguments":{"a":1}}]"#);
    }
}
