//! A task of reasoning-gym, which makes the questions and scores the answers.

use std::sync::Arc;

use serde_json::{Map, Value, json};

use super::functions::{Calling, Functions};
use crate::LoadError;
use crate::bridge::Library;
use crate::data::Row;
use crate::options::{OptionsError, Reader, section};
use crate::tasks::{Attempt, Grade, Reward, RewardOptions};

const INSTRUCTIONS: &str =
    "Put your final answer, and nothing else, between <answer> and </answer>.";

section! {
    struct Own {
        /// The task's name in reasoning-gym, such as chain_sum
        task: String = String::new(),
        /// The task's own settings, such as `{ max_terms = 3 }`
        config: Map<String, Value> = Map::new(),
        /// Pay the library's score for an answer that is not right. In many tasks that pays for the answer amid junk
        partial_credit: bool = false,
    }
}

#[derive(Debug)]
struct Options {
    partial_credit: bool,
    library: Library,
    calling: Calling,
}

pub(crate) fn read(reader: &mut Reader) -> Result<Arc<dyn RewardOptions>, OptionsError> {
    let own: Own = reader.read()?;
    reader.require(
        "task",
        !own.task.is_empty(),
        "name a task of reasoning-gym, such as \"chain_sum\"",
    );
    reader.require(
        "config.size",
        !own.config.contains_key("size"),
        "be left out; set size, beside task",
    );
    let mut settings = json!(own);
    settings["reply_prefix"] = json!(reader.peek("reply_prefix"));
    let library = Library::read(reader, "gym", settings)?;
    Ok(Arc::new(Options {
        partial_credit: own.partial_credit,
        library,
        calling: Calling::read(reader)?,
    }))
}

impl RewardOptions for Options {
    fn load(&self) -> Result<Box<dyn Reward>, LoadError> {
        let scorer = Functions::new(&self.library.launch, vec![1.0], &self.calling)?;
        Ok(Box::new(Gym { scorer, partial_credit: self.partial_credit }))
    }

    fn columns(&self) -> Option<&[&str]> {
        None
    }

    fn library(&self) -> Option<&Library> {
        Some(&self.library)
    }
}

struct Gym {
    scorer: Functions,
    partial_credit: bool,
}

impl Gym {
    fn regrade(&self, Grade { reward: score, .. }: Grade) -> Grade {
        let is_right = score >= 1.0;
        let reward = if self.partial_credit { score } else { is_right.into() };
        Grade::new(reward).with("percent_correct", is_right).with("library_score", score)
    }
}

#[tonic::async_trait]
impl Reward for Gym {
    fn check(&self, row: &Row) -> Result<(), LoadError> {
        self.scorer.check(row)
    }

    fn instructions(&self) -> Option<String> {
        Some(INSTRUCTIONS.into())
    }

    async fn start(&self) -> Result<(), LoadError> {
        self.scorer.start().await
    }

    async fn grade(&self, attempt: &Attempt<'_>) -> Result<Grade, String> {
        Ok(self.regrade(self.scorer.grade(attempt).await?))
    }

    async fn grade_group(&self, attempts: &[Attempt<'_>]) -> Vec<Result<Grade, String>> {
        let scores = self.scorer.grade_group(attempts).await;
        scores.into_iter().map(|score| Ok(self.regrade(score?))).collect()
    }
}
