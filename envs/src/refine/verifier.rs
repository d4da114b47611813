//! The check that a task's `type` asks for.

use std::sync::{Arc, OnceLock};

use regex::Regex;
use rollcage_proto::thinking::after_thinking;
use serde_json::Value;

use crate::LoadError;
use crate::data::Row;
use crate::reply::blocks;
use crate::tasks::{Attempt, Reward, RewardOptions};

enum Check {
    None,
    Exact(String),
    Contains(String),
    Regex(Regex),
    Json,
    /// As a row of the `code` type.
    Python(Row),
}

impl Check {
    fn new(row: &Row) -> Result<Self, LoadError> {
        let answer = || row.text(&["answer"])?.ok_or_else(|| row.missing("answer"));
        Ok(match row.text(&["type"])?.unwrap_or_default().trim().to_lowercase().as_str() {
            "" | "text" => Self::None,
            "exact" => Self::Exact(answer()?),
            "contains" => Self::Contains(answer()?),
            "regex" => Self::Regex(
                Regex::new(&answer()?).map_err(|error| row.error(format!("`answer`: {error}")))?,
            ),
            "json" => Self::Json,
            "python" => {
                let mut task = row.clone();
                match row
                    .structured("tests")?
                    .filter(|tests| tests.as_str().is_none_or(|text| !text.trim().is_empty()))
                {
                    Some(tests) => task.set("test_list", tests.into_owned()),
                    None => task.set("test_command", "python3 -m py_compile solution.py".into()),
                }
                Self::Python(task)
            }
            other => {
                return Err(row.error(format!(
                    "there is no type `{other}`; use text, exact, contains, regex, json or python"
                )));
            }
        })
    }
}

pub(super) struct Verifiers {
    python: Arc<dyn RewardOptions>,
    /// Started by the first task that needs it, so that others need no sandbox.
    started: OnceLock<Result<Box<dyn Reward>, String>>,
}

impl Verifiers {
    pub(super) fn new(python: Arc<dyn RewardOptions>) -> Self {
        Self { python, started: OnceLock::new() }
    }

    fn python(&self) -> Result<&dyn Reward, String> {
        self.started
            .get_or_init(|| self.python.load().map_err(|error| error.0))
            .as_deref()
            .map_err(Clone::clone)
    }

    pub(super) fn check(&self, row: &Row) -> Result<(), LoadError> {
        match Check::new(row)? {
            Check::Python(task) => self.python().map_err(LoadError)?.check(&task),
            _ => Ok(()),
        }
    }

    /// `None` for a type with no verifier.
    pub(super) async fn verify(&self, attempt: &Attempt<'_>) -> Result<Option<bool>, String> {
        let reply = after_thinking(attempt.reply).trim();
        Ok(Some(match Check::new(attempt.row).map_err(|error| error.0)? {
            Check::None => return Ok(None),
            Check::Exact(answer) => reply == answer.trim(),
            Check::Contains(answer) => reply.contains(answer.trim()),
            Check::Regex(pattern) => pattern.is_match(reply),
            Check::Json => serde_json::from_str::<Value>(reply).is_ok(),
            Check::Python(row) => {
                let Some(first) = blocks(reply).into_iter().next() else { return Ok(Some(false)) };
                let reply = &format!("`````````\n{}`````````", first.code);
                self.python()?.grade(&Attempt::of_text(&row, &[], reply)).await?.reward == 1.0
            }
        }))
    }
}
