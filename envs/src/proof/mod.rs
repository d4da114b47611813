//! Proofs in Coq and Dafny: as a reward for whole replies, and as a tree search.
//!
//! - `problem` reads a row; `verifier` gives verdicts, through `lexer`, `coq` and `dafny`.
//! - `search` grows a `tree`; `searching` is the environment around it.

mod coq;
mod dafny;
mod lexer;
mod problem;
mod search;
mod searching;
#[cfg(all(test, target_os = "linux"))]
mod tests;
mod tree;
mod verifier;

use std::sync::Arc;

pub(crate) use searching::read_search;

use rollcage_proto::thinking::after_thinking;

use self::problem::Problem;
use self::verifier::{Verdict, VerifierOptions, Verifiers};
use crate::LoadError;
use crate::data::{BuiltIn, Row};
use crate::options::{OptionsError, Reader};
use crate::reply::blocks;
use crate::tasks::{Attempt, Grade, Reward, RewardOptions};

pub(crate) fn read_reward(reader: &mut Reader) -> Result<Arc<dyn RewardOptions>, OptionsError> {
    Ok(Arc::new(VerifierOptions::read(reader)?))
}

impl RewardOptions for VerifierOptions {
    fn load(&self) -> Result<Box<dyn Reward>, LoadError> {
        Ok(Box::new(VerifierOptions::load(self)?))
    }

    fn columns(&self) -> Option<&[&str]> {
        Some(&problem::COLUMNS)
    }

    fn built_in(&self) -> BuiltIn {
        problem::built_in()
    }
}

/// What follows `start` in `text`, if it starts so but for white space.
fn after<'a>(text: &'a str, start: &str) -> Option<&'a str> {
    start.split_whitespace().try_fold(text, |rest, word| rest.trim_start().strip_prefix(word))
}

/// The code that goes on from the preamble. A reply may first repeat any last lines of that.
fn continuation(reply: &str, preamble: &str) -> String {
    let code = blocks(reply).pop().map_or(reply.into(), |block| block.code);
    let lines = Vec::from_iter(preamble.lines());
    let repeated = (0..lines.len()).find_map(|first| after(&code, &lines[first..].join("\n")));
    format!("\n{}", repeated.unwrap_or(&code))
}

#[tonic::async_trait]
impl Reward for Arc<Verifiers> {
    fn check(&self, row: &Row) -> Result<(), LoadError> {
        self.job(Problem::new(row)?.language).map(drop).map_err(LoadError)
    }

    fn instructions(&self) -> Option<String> {
        Some("Finish the code so that it verifies. Give what comes next, in one code block.".into())
    }

    fn pose(&self, row: &Row, _: String) -> Result<String, LoadError> {
        Ok(Problem::new(row)?.opening() + "\n```")
    }

    async fn grade(&self, attempt: &Attempt<'_>) -> Result<Grade, String> {
        let problem = Problem::new(attempt.row).map_err(|error| error.0)?;
        let verdict = self
            .verdict(&problem, &continuation(after_thinking(attempt.reply), &problem.preamble))
            .await?;
        let (is_proved, is_refused) =
            (verdict.is_solution(), matches!(verdict, Verdict::Bad(Some(_))));
        Ok(Grade::new(is_proved)
            .with("percent_correct", is_proved)
            .with("refused_rate", is_refused))
    }
}
