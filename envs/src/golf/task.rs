//! A task, and the examples that one episode draws from it.

use std::collections::HashSet;

use rollcage_proto::derive_seed;
use serde_json::Value;

use super::options::Rules;
use super::scorers::Scorer;
use crate::LoadError;
use crate::data::{Row, field, normalised, permutation};

pub(super) const COLUMNS: [&str; 9] = [
    "task_id",
    "category",
    "description",
    "scorer",
    "train_examples",
    "test_examples",
    "budget_tokens",
    "difficulty",
    "tags",
];
const DEFAULT_BUDGET: usize = 60;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Example {
    pub(super) input: String,
    pub(super) expected: String,
}

pub(super) struct Task {
    pub(super) id: String,
    pub(super) category: String,
    pub(super) description: String,
    pub(super) scorer: Scorer,
    pub(super) budget: usize,
    train: Vec<Example>,
    test: Vec<Example>,
    /// As it was read, for `preview` and `score`.
    pub(super) item: Value,
}

/// The examples of one episode.
pub(super) struct Draw<'a> {
    pub(super) task: &'a Task,
    pub(super) visible: Vec<&'a Example>,
    /// Shown after each turn but the last.
    pub(super) feedback: Vec<&'a Example>,
    /// Never shown.
    pub(super) scored: Vec<&'a Example>,
}

fn examples(row: &Row, column: &str, scorer: Scorer) -> Result<Vec<Example>, LoadError> {
    let Some(list) = row.structured(column)? else { return Ok(Vec::new()) };
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let example = |value: &Value| {
        Some(Example {
            input: text(field(value, "input")?),
            expected: field(value, "expected").map(text).unwrap_or_default(),
        })
    };
    let examples: Option<Vec<_>> =
        list.as_array().and_then(|list| list.iter().map(example).collect());
    let examples = examples.ok_or_else(|| {
        row.error(format!("`{column}` must be a list of objects with `input` and `expected`"))
    })?;
    match examples.iter().find(|example| scorer.score("", &example.expected).is_none()) {
        Some(Example { expected, .. }) => {
            Err(row.error(format!("its scorer cannot read the `expected` value {expected:?}")))
        }
        None => Ok(examples),
    }
}

impl Task {
    pub(super) fn new(row: &Row, rules: &Rules) -> Result<Self, LoadError> {
        let required = |column| row.text(&[column])?.ok_or_else(|| row.missing(column));
        let scorer = serde_json::from_value(required("scorer")?.trim().to_lowercase().into());
        let scorer = scorer.map_err(|error| row.error(format!("`scorer`: {error}")))?;
        let (train, test) =
            (examples(row, "train_examples", scorer)?, examples(row, "test_examples", scorer)?);
        let shown = HashSet::<_>::from_iter(train.iter().map(|example| normalised(&example.input)));
        let mut hidden = HashSet::new();
        if let Some(Example { input, .. }) = test
            .iter()
            .find(|e| shown.contains(&normalised(&e.input)) || !hidden.insert(normalised(&e.input)))
        {
            return Err(row.error(format!(
                "the test input {input:?} is among the examples twice; take one out"
            )));
        }
        let least = if rules.turn_limit > 1 { rules.feedback_examples + 1 } else { 1 };
        if test.len() < least {
            return Err(row.error(format!(
                "it has {} `test_examples`, and needs {least} at this turn_limit",
                test.len()
            )));
        }
        let difficulty = row.text(&["difficulty"])?.map(|text| normalised(&text));
        if difficulty.is_some_and(|text| !["easy", "medium", "hard"].contains(&&text[..])) {
            return Err(row.error("`difficulty` must be easy, medium or hard"));
        }
        let budget = row
            .text(&["budget_tokens"])?
            .map_or(Some(DEFAULT_BUDGET), |text| text.trim().parse().ok());
        Ok(Self {
            id: required("task_id")?.trim().into(),
            category: row.text(&["category"])?.unwrap_or_else(|| "general".into()),
            description: required("description")?,
            budget: budget
                .filter(|&budget| budget > 0)
                .ok_or_else(|| row.error("`budget_tokens` must be a whole number above 0"))?,
            item: row.to_item(),
            scorer,
            train,
            test,
        })
    }

    pub(super) fn draw(&self, rules: &Rules, seed: u64) -> Draw<'_> {
        fn some(all: &[Example], count: usize, seed: u64) -> Vec<&Example> {
            permutation(all.len(), seed).into_iter().take(count).map(|at| &all[at]).collect()
        }
        let (for_feedback, for_score) = match rules.turn_limit {
            1 => (0, rules.test_examples_per_episode),
            _ => (rules.feedback_examples, rules.scoring_examples),
        };
        let mut feedback =
            some(&self.test, for_feedback + for_score, derive_seed(&self.id, &[seed, 1]));
        let visible =
            some(&self.train, rules.train_examples_visible, derive_seed(&self.id, &[seed, 0]));
        Draw { task: self, visible, scored: feedback.split_off(for_feedback), feedback }
    }
}
