//! Maths problems, scored by their final answer.
//!
//! - `extract` finds the answer in a text; `compare` says whether two are the same, with the help
//!   of `expression`.
//! - `python_tool` lets the policy compute.

mod builtin;
mod compare;
mod expression;
mod extract;
mod python_tool;

use std::sync::{Arc, LazyLock};

use regex::Regex;
use serde_json::Value;

use self::python_tool::{PythonTool, ToolOptions};
use crate::LoadError;
use crate::data::{BuiltIn, Row};
use crate::options::{OptionsError, Reader};
use crate::reply::after_thinking;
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

/// The row's answer, which may end a worked solution.
fn expected(row: &Row) -> Result<String, LoadError> {
    let text =
        row.text(&["answer", "final_answer", "solution"])?.ok_or_else(|| row.missing("answer"))?;
    match extract::marked(&text).unwrap_or(text.trim()) {
        answer if answer.trim().is_empty() || answer.len() > compare::MAX_ANSWER_BYTES => Err(row.error(format!(
            "the answer must be 1 to {} bytes long; mark it in a worked solution with \\boxed{{}} or ####",
            compare::MAX_ANSWER_BYTES
        ))),
        answer => Ok(answer.into()),
    }
}

/// Whether an item's answer is words, such as a name, and no number or formula.
pub fn is_answered_in_words(item: &Value) -> bool {
    static WORD: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"^[^\\0-9(]*\p{L}{3}").expect("it is valid"));
    let answer = Row::alone("the data", item.clone()).and_then(|row| expected(&row));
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

fn is_correct(reply: &str, expected: &str) -> bool {
    let given = extract::marked(reply).or_else(|| match compare::is_number(expected) {
        true => extract::last_number(reply),
        false => Some(extract::stated(reply)),
    });
    given.is_some_and(|given| compare::same(given, expected))
}

#[cfg(test)]
mod tests {
    use rand::seq::IndexedRandom;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn an_answer_is_right_however_it_is_written() {
        for (reply, expected) in [
            ("It falls to -3", "-3"),
            ("So we get 1,250", "1250"),
            ("There are 18, all told", "18"),
            ("The answer is 4. Wait, I miscounted: it is 9.", "9"),
            (r"\boxed{4}, or rather \boxed{9}", "9"),
            ("She pays **$1,250.50**.", "1250.5"),
            ("He is at −$3.", "-3"),
            ("It takes 10-12", "12"),
            ("The area is 25 cm^2.", "25"),
            ("3 + 4 = 7\n#### 7 apples\n", "7"),
            ("#### 18\nThat took 3 steps.", "18"),
            ("#### Step 1\nAdd them to get 5.", "5"),
            ("#### 1,000,000", r"1{,}000{,}000"),
            (r"\boxed{\$10,\!000}", "10000"),
            (r"\boxed{1\,000}", "1000"),
            (r"\boxed{\dfrac{3}{4}}", "0.75"),
            (r"so it is -\frac{1}{2}.", "-.5"),
            ("The chance is 3/4.", r"\frac34"),
            (r"\boxed{1\frac{1}{2}}", "3/2"),
            ("It needs 1 1/2 cups.", "1.5"),
            (r"\boxed{0.333333}", r"\frac{1}{3}"),
            (r"\boxed{2.5 \times 10^{3}}", "2500"),
            (r"\boxed{x = 5}", "5"),
            (r"\boxed{90^\circ}", "90"),
            (r"\boxed{50\%}", "50"),
            (r"\boxed{12 \text{ cm}^2}", "12"),
            (r"\boxed{\frac{1}{\sqrt{2}}}", r"\frac{\sqrt2}{2}"),
            (r"\boxed{2\pi + \sqrt[3]{8}}", r"2 + 2\pi"),
            (r"\boxed{1 + 2x}", "2x+1"),
            (r"\boxed{\left( 0.5, -2 \right]}", r"(\frac12,-2]"),
            (r"\boxed{3, -1}", "-1,3"),
            (r"\boxed{\text{(B)}}", "B"),
            (r"\boxed{\text{Monday}}", "monday"),
            (r"The answer is $3\sqrt{2}$.", r"\sqrt{18}"),
        ] {
            assert!(is_correct(reply, expected), "{reply} is {expected}");
        }
    }

    #[test]
    fn near_misses_hedges_and_unfinished_sums_are_wrong() {
        let tower = format!(r"\boxed{{{}9}}", "9^".repeat(200));
        let nested = format!(r"\boxed{{{}2{}}}", "(".repeat(100_000), ")".repeat(100_000));
        for (reply, expected) in [
            ("3", "-3"),
            ("-3", "3"),
            ("The answer is 4. Wait, it is 9.", "4"),
            ("1,250", "250"),
            ("1,250", "1.25"),
            ("", "0"),
            (r"\boxed{} 5", "5"),
            (r"\boxed{3 or 4}", "3"),
            (r"\boxed{3, 4}", "4"),
            (r"\boxed{3 \text{ or } 4}", "34"),
            (r"\boxed{1 2}", "12"),
            (r"\boxed{3 + 4}", "7"),
            (r"\boxed{18 \text{ million}}", "18"),
            (r"\boxed{0.33}", "1/3"),
            (r"\boxed{1/0}", "2/0"),
            (r"\boxed{12345678901234567891}", "12345678901234567890"),
            (r"\boxed{(2, 1)}", "(1,2)"),
            (r"\boxed{[1,2]}", "(1,2)"),
            (r"\boxed{1, 1}", "1,2"),
            (r"\boxed{2x}", "2y"),
            (r"\boxed{seat}", "east"),
            (r"\boxed{1e999999999}", "1"),
            ("It is 9^9^9", "9"),
            (r"It is \sqrt{2}", "2"),
            (&tower, r"9\pi"),
            (&nested, r"\sqrt4"),
        ] {
            assert!(!is_correct(reply, expected), "{reply:.80} is not {expected}");
        }
    }

    #[test]
    fn any_text_can_be_compared_and_equals_itself() {
        let pieces = [
            "1", "0", ".", ",", "-", "/", "^", "{", "}", "(", "]", " ", "é", "−", "x", "\\",
            r"\frac", r"\sqrt", r"\boxed", r"\text{", "####", "\n", "=",
        ];
        let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(1);
        for _ in 0..3000 {
            let [a, b] = [(); 2].map(|()| {
                let length = random.random_range(1..10);
                String::from_iter((0..length).flat_map(|_| pieces.choose(&mut random).copied()))
            });
            is_correct(&a, &b);
            assert!(compare::same(&format!("7{a}"), &format!("7{a}")), "{a}");
        }
    }
}
