//! Maths problems, scored by their final answer.
//!
//! - `extract` finds a marked answer in a text, and `prose` any other.
//! - `answer` reads its shape, once `latex` has tidied it, and `compare` says whether two are the same.
//! - Its smallest part is a `scalar`: a `number`, or an `expression` over `real`s, with a `unit`.
//! - `python_tool` lets the policy compute.

mod answer;
mod builtin;
mod compare;
mod expression;
mod extract;
mod latex;
mod number;
mod prose;
mod python_tool;
mod real;
mod scalar;
#[cfg(test)]
mod tests;
mod unit;

use std::sync::{Arc, LazyLock};

use regex::Regex;
use rollcage_proto::thinking::after_thinking;
use serde::Deserialize;
use serde_json::Value;

use self::answer::{Answer, MAX_ANSWER_BYTES};
use self::python_tool::{PythonTool, ToolOptions};
use crate::LoadError;
use crate::data::{BuiltIn, Row};
use crate::options::{OptionsError, Reader};
use crate::tasks::{Attempt, Grade, Reward, RewardOptions, Tool};

const INSTRUCTIONS: &str =
    "Solve the problem step by step. End with your final answer in \\boxed{}.";

pub(crate) fn read(reader: &mut Reader) -> Result<Arc<dyn RewardOptions>, OptionsError> {
    Ok(Arc::new(Options(ToolOptions::read(reader)?)))
}

#[derive(Debug)]
struct Options(ToolOptions);

impl RewardOptions for Options {
    fn load(&self) -> Result<Box<dyn Reward>, LoadError> {
        Ok(Box::new(Math { tool: self.0.load()? }))
    }

    fn columns(&self) -> Option<&[&str]> {
        Some(&["answer"])
    }

    fn built_in(&self) -> BuiltIn {
        builtin::problems()
    }
}

struct Math {
    tool: Option<PythonTool>,
}

/// A value, or the one that a worked solution marks or announces.
fn answer_in(solution: &str) -> String {
    extract::marked(solution)
        .unwrap_or_else(|| prose::announced(solution).unwrap_or(solution).trim().into())
}

fn written_answer(row: &Row) -> Result<String, LoadError> {
    const COLUMNS: [&str; 3] = ["answer", "final_answer", "solution"];
    // OlympiadBench keeps its answers in a list.
    let first = COLUMNS.iter().find_map(|column| row.get(column).ok()?);
    if let Some(Ok(listed)) = first.map(Vec::<String>::deserialize)
        && let [only] = &listed[..]
    {
        return Ok(answer_in(only));
    }
    let text = row.text(&COLUMNS)?;
    Ok(answer_in(&text.ok_or_else(|| row.missing("answer"))?))
}

fn expected(row: &Row) -> Result<Answer, LoadError> {
    Answer::read(&written_answer(row)?).ok_or_else(|| {
        row.error(format!(
            "the answer must be 1 to {MAX_ANSWER_BYTES} bytes long; mark it in a worked solution with \\boxed{{}} or ####"
        ))
    })
}

/// Whether an item's answer is words, such as a name, and no number or formula.
pub fn is_answered_in_words(item: &Value) -> bool {
    static WORD: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"^[^\\0-9(]*\p{L}{3}").expect("it is valid"));
    let answer = Row::alone("the data", item.clone()).and_then(|row| written_answer(&row));
    answer.is_ok_and(|answer| WORD.is_match(&answer))
}

#[tonic::async_trait]
impl Reward for Math {
    fn check(&self, row: &Row) -> Result<(), LoadError> {
        expected(row).map(drop)
    }

    fn instructions(&self) -> Option<String> {
        Some(format!("{INSTRUCTIONS}{}", self.tool.as_ref().map_or("", PythonTool::instructions)))
    }

    fn tool(&self) -> Option<&dyn Tool> {
        Some(self.tool.as_ref()?)
    }

    async fn grade(&self, attempt: &Attempt<'_>) -> Result<Grade, String> {
        let expected = expected(attempt.row).map_err(|error| error.0)?;
        let reply = after_thinking(attempt.reply);
        let correct = is_correct(reply, &expected);
        let is_marked = extract::marked(reply).is_some();
        Ok(Grade::new(correct)
            .with("percent_correct", correct)
            .with("format_compliance_rate", is_marked))
    }
}

fn is_correct(reply: &str, expected: &Answer) -> bool {
    let given = match extract::marked(reply) {
        None if expected.is_number() => prose::last_number(reply),
        None => Some(prose::stated(reply)),
        marked => marked,
    };
    given
        .and_then(|given| Answer::read(&given))
        .is_some_and(|given| compare::same(&given, expected))
}
