//! What a row asks, in whichever shape it is written. Rows that ask the same are one item.

use rollcage_proto::conversation::{self, Tools};
use serde_json::Value;

use super::Row;

/// What the types call it. A preference row may have it in `chosen` alone.
pub(super) const QUESTION_COLUMNS: [&str; 11] = [
    "prompt",
    "messages",
    "conversations",
    "conversation",
    "instruction",
    "question",
    "problem",
    "text",
    "description",
    "chosen",
    "question_content",
];

/// In lower case, with each run of white space as one space.
pub(crate) fn normalised(text: &str) -> String {
    Vec::from_iter(text.to_lowercase().split_whitespace()).join(" ")
}

fn user_turns(value: &Value) -> Option<Vec<String>> {
    let turns = conversation::read(value.as_array()?, &Tools::default()).ok()?;
    Some(
        turns
            .iter()
            .filter(|turn| turn.role == "user")
            .map(|turn| normalised(&turn.content))
            .collect(),
    )
}

/// "Summarise this" is another question for each passage, and "Why?" after each conversation.
fn with_context(row: &Row, mut asked: String) -> String {
    for column in ["history", "context"] {
        let Ok(Some(value)) = row.structured(column) else { continue };
        let context = match &*value {
            Value::Array(list) if list.is_empty() => continue,
            Value::String(text) => normalised(text),
            other => normalised(&other.to_string()),
        };
        if !asked.contains(&context) {
            asked += &format!(" {context}");
        }
    }
    asked
}

/// All its cells but those that only label it, whatever the file's format.
fn whole(row: &Row) -> String {
    const LABELS: [&str; 6] = ["id", "idx", "index", "prompt_id", "task_id", "split"];
    let mut names = Vec::from_iter(row.columns().map(str::to_lowercase));
    names.retain(|name| !LABELS.contains(&&name[..]));
    names.sort();
    let cell = |name: &String| {
        let value = row.structured(name).ok()??;
        let text = normalised(&value.as_str().map_or_else(|| value.to_string(), str::to_owned));
        (!text.is_empty()).then(|| format!("{name}={text}\n"))
    };
    // A row of labels alone is told by them.
    Some(String::from_iter(names.iter().filter_map(cell)))
        .filter(|text| !text.is_empty())
        .unwrap_or_else(|| row.to_item().to_string())
}

/// The whole question. A row with none is the same only as a copy of itself.
pub(super) fn question(row: &Row) -> String {
    if row.is_compared_whole {
        return whole(row);
    }
    let in_column = |column: &&str| {
        let value = row.structured(column).ok()??;
        let text = match user_turns(&value) {
            Some(turns) => turns.join(" "),
            None => value.as_str().map_or_else(|| value.to_string(), str::to_owned),
        };
        // Alpaca's instructions may differ only in their material, and proofs in their opening code.
        let rest = if *column == "instruction" { "input" } else { "preamble" };
        let rest = row.text(&[rest]).ok().flatten().unwrap_or_default();
        let asked = Some(normalised(&format!("{text} {rest}"))).filter(|text| !text.is_empty())?;
        Some(with_context(row, asked))
    };
    QUESTION_COLUMNS.iter().find_map(in_column).unwrap_or_else(|| row.to_item().to_string())
}

/// All that training on a row answers: its question, and in a conversation each turn, alone and
/// with those before it.
pub(super) fn answered(row: &Row) -> Vec<String> {
    let mut questions = vec![question(row)];
    if row.is_compared_whole {
        // Another environment may hold out its prompt.
        let mut by_prompt = row.clone();
        by_prompt.is_compared_whole = false;
        return [questions, answered(&by_prompt)].concat();
    }
    for turns in
        QUESTION_COLUMNS.iter().filter_map(|column| user_turns(&*row.structured(column).ok()??))
    {
        questions.extend((2..=turns.len()).map(|count| turns[..count].join(" ")));
        questions.extend(turns);
    }
    questions
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn every_shape_of_a_row_asks_the_same() {
        let row = |value| Row::alone("", value).unwrap();
        let said = |role, content| json!({"role": role, "content": content});
        for shape in [
            json!({"prompt": " ", "Question": "Add  1 and 2"}),
            json!({"instruction": "Add", "input": "1 and 2", "output": "3"}),
            json!({"question": "Add", "context": "1 and 2", "history": []}),
            json!({"conversations": [{"from": "human", "value": "add 1 and 2"}, {"from": "gpt", "value": "3"}]}),
            json!({"chosen": [said("system", "Help."), said("user", "Add 1 and 2"), said("assistant", "3")]}),
        ] {
            assert_eq!(question(&row(shape)), "add 1 and 2");
        }
        let chat =
            [said("user", "a"), said("assistant", "b"), said("user", "c"), said("user", "d")];
        assert_eq!(
            answered(&row(json!({"messages": chat}))),
            ["a c d", "a c", "a c d", "a", "c", "d"]
        );
    }
}
