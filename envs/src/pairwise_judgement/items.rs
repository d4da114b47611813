//! Preference rows, in the shapes that common data sets use, as items.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;

use super::builtin;
use crate::LoadError;
use crate::data::{self, Row};

/// RewardBench 2's rows with several right answers, which cannot be asked as a choice.
const TIES: &str = "Ties";

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Item {
    /// Its place among all the rows, usable or not.
    pub(super) row: u64,
    pub(super) id: String,
    pub(super) subset: String,
    pub(super) prompt: String,
    /// The chosen answer, then rejected ones. Empty when the row has no chosen answer.
    pub(super) answers: Vec<String>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    Training,
    Evaluation,
}

#[derive(Default)]
pub(super) struct ItemSet {
    pub(super) items: Vec<Item>,
    pub(super) rows: usize,
    /// Rows of the selected subsets that cannot be used.
    pub(super) skipped: usize,
    pub(super) note: String,
}

impl ItemSet {
    pub(super) fn load(
        source: &str,
        purpose: Purpose,
        choices: usize,
        subsets: Option<&[String]>,
    ) -> Result<Self, LoadError> {
        let mut all = match source {
            builtin::NAME => builtin::items(purpose),
            path => (0..)
                .zip(data::read_rows(Path::new(path))?)
                .map(|(n, row)| item(n, &row))
                .collect::<Result<_, _>>()?,
        };
        let rows = all.len();
        if let Some(subsets) = subsets {
            if let Some(absent) =
                subsets.iter().find(|name| all.iter().all(|item| item.subset != **name))
            {
                return Err(LoadError(format!(
                    "{source} has no subset `{absent}`; take it out of eval_categories"
                )));
            }
            all.retain(|item| subsets.contains(&item.subset));
        }

        let (mut set, mut counts, mut most_answers) =
            (Self { rows, ..Default::default() }, BTreeMap::new(), 0);
        for mut item in all {
            if let (Purpose::Training, Some(chosen)) = (purpose, item.answers.first().cloned()) {
                item.answers.retain(|answer| *answer != chosen);
                item.answers.insert(0, chosen);
            }
            let askable = !item.prompt.trim().is_empty()
                && (purpose == Purpose::Training || item.subset != TIES);
            let answers = if askable { item.answers.len() } else { 0 };
            most_answers = most_answers.max(answers);
            let [usable, skipped] = counts.entry(item.subset.clone()).or_insert([0, 0]);
            if answers >= choices {
                *usable += 1;
                item.answers.truncate(choices);
                set.items.push(item);
            } else {
                *skipped += 1;
                set.skipped += 1;
            }
        }
        if set.items.is_empty() {
            return Err(LoadError(match most_answers {
                0 | 1 => format!(
                    "{source} has no usable row; each needs a `prompt`, a `chosen` answer and a different `rejected` one"
                ),
                most => format!(
                    "no row of {source} has the {} rejected answers that {choices} choices need; set num_choices = {most}",
                    choices - 1
                ),
            }));
        }
        let describe = |(subset, [usable, skipped]): (String, [usize; 2])| match skipped {
            0 => format!("{subset} {usable}"),
            _ => format!("{subset} {usable} ({skipped} skipped)"),
        };
        let kind = if purpose == Purpose::Training { "training" } else { "held-out" };
        set.note = format!(
            "{} {kind} items: {}",
            set.items.len(),
            Vec::from_iter(counts.into_iter().map(describe)).join(", ")
        );
        Ok(set)
    }
}

/// (role, content)
type Turn<'a> = (&'a str, &'a str);

/// `None` unless `value` is a list of chat messages.
fn conversation(value: &Value) -> Option<Vec<Turn<'_>>> {
    let turns = value.as_array().filter(|list| !list.is_empty())?.iter().map(|message| {
        let text = |name| data::field(message.as_object()?, name).ok()??.as_str();
        Some((text("role")?, text("content")?))
    });
    turns.collect()
}

fn transcript(turns: &[Turn]) -> String {
    match turns {
        [(role, content)] if role.eq_ignore_ascii_case("user") => (*content).to_owned(),
        _ => Vec::from_iter(turns.iter().map(|(role, content)| format!("{role}: {content}")))
            .join("\n\n"),
    }
}

fn answers(row: &Row, column: &str) -> Result<Vec<String>, LoadError> {
    let Some(value) = row.get(column)? else { return Ok(Vec::new()) };
    match conversation(value).as_deref() {
        Some([.., (role, content)]) if role.eq_ignore_ascii_case("assistant") => {
            Ok(vec![(*content).to_owned()])
        }
        Some(_) => {
            Err(row.error(format!("the last message in `{column}` must be the assistant's")))
        }
        None => {
            let list = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            let texts: Option<_> =
                list.iter().map(|answer| answer.as_str().map(str::to_owned)).collect();
            texts.ok_or_else(|| {
                row.error(format!(
                    "`{column}` must be a string, a list of strings or a list of messages"
                ))
            })
        }
    }
}

fn item(number: u64, row: &Row) -> Result<Item, LoadError> {
    let prompt = match row.get("prompt")? {
        Some(Value::String(text)) => Some(text.clone()),
        Some(other) => conversation(other).map(|turns| transcript(&turns)),
        None => row
            .get("chosen")?
            .and_then(conversation)
            .map(|turns| transcript(&turns[..turns.len() - 1])),
    };
    let label = |column| {
        row.get(column)?
            .map(|value| match value {
                Value::String(text) => Ok(text.clone()),
                Value::Number(number) => Ok(number.to_string()),
                _ => Err(row.error(format!("`{column}` must be a string or a number"))),
            })
            .transpose()
    };
    let (mut all, rejected) = (answers(row, "chosen")?, answers(row, "rejected")?);
    all.truncate(1);
    if !all.is_empty() {
        all.extend(rejected);
    }
    Ok(Item {
        row: number,
        id: label("id")?.or(label("prompt_id")?).unwrap_or_else(|| number.to_string()),
        subset: label("subset")?.unwrap_or_else(|| "unknown".into()),
        prompt: prompt
            .ok_or_else(|| row.error("`prompt` must be a string or a list of messages"))?,
        answers: all,
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn load(
        rows: Value,
        purpose: Purpose,
        choices: usize,
        subsets: Option<&[String]>,
    ) -> Result<ItemSet, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, rows.to_string()).unwrap();
        ItemSet::load(file.path().to_str().unwrap(), purpose, choices, subsets)
            .map_err(|error| error.0)
    }

    #[test]
    fn common_preference_shapes_give_the_same_item() {
        let user = json!({"role": "user", "content": "Q"});
        let [good, bad] = ["good", "bad"].map(|text| json!({"role": "assistant", "content": text}));
        let rows = json!([
            {"prompt": "Q", "chosen": "good", "rejected": "bad", "id": 7},
            {"prompt": "Q", "chosen": ["good", "also"], "rejected": ["good", "bad", "worse"]},
            {"prompt": "Q", "chosen": [user, good], "rejected": [user, bad], "prompt_id": "x"},
            {"prompt": [user], "chosen": [good], "rejected": [bad]},
            {"chosen": [user, good], "rejected": [user, bad]},
        ]);
        let items = load(rows, Purpose::Training, 2, None).unwrap().items;
        assert_eq!(Vec::from_iter(items.iter().map(|item| &item.id)), ["7", "1", "x", "3", "4"]);
        assert!(items.iter().all(|item| item.prompt == "Q" && item.answers == ["good", "bad"]));
    }

    #[test]
    fn unusable_rows_are_counted_by_subset_and_never_padded() {
        let rows = json!([
            {"prompt": "Q", "chosen": "", "rejected": ["a", "b"], "subset": "Math"},
            {"prompt": " ", "chosen": "c", "rejected": ["a", "b"], "subset": "Math"},
            {"prompt": "Q", "chosen": [], "rejected": ["a", "b", "c"], "subset": "Math"},
            {"prompt": "Q", "chosen": "c", "rejected": ["a", "b"], "subset": "Ties"},
        ]);
        let set = load(rows.clone(), Purpose::Evaluation, 3, None).unwrap();
        assert_eq!(set.note, "1 held-out items: Math 1 (2 skipped), Ties 0 (1 skipped)");
        assert_eq!(load(rows, Purpose::Evaluation, 3, Some(&["Math".into()])).unwrap().skipped, 2);
    }

    #[test]
    fn errors_name_the_row_or_the_setting_that_would_work() {
        let pair = json!([{"prompt": "Q", "chosen": "a", "rejected": "b"}]);
        let refusal = |rows, choices, subsets: Option<&[String]>| {
            load(rows, Purpose::Evaluation, choices, subsets).err().unwrap()
        };
        assert!(refusal(pair.clone(), 4, None).ends_with("set num_choices = 2"));
        assert!(refusal(pair, 2, Some(&["Math".to_owned()][..])).contains("no subset `Math`"));
        assert!(
            refusal(json!([{"chosen": "a", "rejected": "b"}]), 2, None)
                .contains("item 1: `prompt` must be")
        );
    }
}
