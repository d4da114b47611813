//! The built-in tasks. In each file the first three examples of a task may be shown, and the rest are hidden.

use serde_json::{Value, json};

use crate::data::BuiltIn;

pub(super) const NAME: &str = "builtin:bank";

const SHOWN: usize = 3;

/// A task is a paragraph: `id, category, scorer`, its description, and then `input => expected` lines.
fn parse(text: &str, held_out: usize) -> BuiltIn {
    let task = |paragraph: &str| {
        let mut lines = paragraph.lines();
        let (head, description) = (Vec::from_iter(lines.next()?.split(", ")), lines.next()?);
        let pairs = lines.filter_map(|line| line.split_once(" =>"));
        let examples: Vec<Value> = pairs
            .map(|(input, expected)| json!({"input": input, "expected": expected.trim()}))
            .collect();
        let (train, test) = examples.split_at_checked(SHOWN)?;
        Some(json!({
            "task_id": head.first()?,
            "category": head.get(1)?,
            "scorer": head.get(2)?,
            "description": description,
            "train_examples": train,
            "test_examples": test,
        }))
    };
    BuiltIn { rows: text.replace('\r', "").split("\n\n").filter_map(task).collect(), held_out }
}

pub(super) fn tasks() -> BuiltIn {
    parse(include_str!("bank.txt"), 4)
}

/// Tasks that the rule-based target can do, each with its trigger in the description.
pub(super) fn for_the_mock() -> BuiltIn {
    parse(include_str!("mock_tasks.txt"), 1)
}
