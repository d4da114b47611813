//! Sends a group to the reward functions, and adds up what they return.

use std::collections::BTreeMap;
use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;
use rollcage_text::printable;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::LoadError;
use crate::bridge::{Bridge, Fault, Launch};
use crate::data::{Columns, DataOptions, Row, Said};
use crate::messages::{message, messages_json};
use crate::options::{OptionsError, Reader, TIMEOUT_RULE, is_timeout, section};
use crate::tasks::{Attempt, Grade, Reward};

section! {
    pub(super) struct Calling {
        /// Python processes that score side by side
        processes: NonZeroU16 = NonZeroU16::MIN,
        /// For one group
        timeout_seconds: f64 = 300.0,
    }
}

impl Calling {
    pub(super) fn read(reader: &mut Reader) -> Result<Self, OptionsError> {
        let options: Self = reader.read()?;
        reader.require("timeout_seconds", is_timeout(options.timeout_seconds), TIMEOUT_RULE);
        Ok(options)
    }
}

pub(super) struct Functions {
    /// A call in flight holds its bridge's `Arc`, so the count is the load.
    bridges: Vec<Arc<Bridge>>,
    weights: Vec<f64>,
    timeout: Duration,
    columns: Columns,
}

#[derive(Deserialize)]
struct Returned {
    functions: Vec<Term>,
    /// From `log_metric`.
    metrics: BTreeMap<String, f64>,
    /// From `log_extra`.
    extra: BTreeMap<String, Vec<Value>>,
}

#[derive(Deserialize)]
struct Term {
    name: String,
    rewards: Vec<Option<f64>>,
}

impl Functions {
    pub(super) fn new(
        launch: &Launch,
        weights: Vec<f64>,
        calling: &Calling,
    ) -> Result<Self, LoadError> {
        let bridges =
            (0..calling.processes.get()).map(|_| Bridge::new(launch.clone()).map(Arc::new));
        Ok(Self {
            bridges: bridges.collect::<Result<_, _>>()?,
            weights,
            timeout: Duration::from_secs_f64(calling.timeout_seconds),
            columns: Columns::default(),
        })
    }

    /// Completions are strings where the row's prompt is one, and otherwise lists of messages.
    fn request(&self, attempts: &[Attempt]) -> String {
        let first = &attempts[0];
        let stated = DataOptions::default()
            .conversation(first.row)
            .and_then(|reader| reader.stated_prompt());
        let text = match stated {
            Ok(Some(Said::Messages(_))) => None,
            Ok(Some(Said::Text(text))) => Some(text),
            _ => Some(String::new()),
        };
        let opening =
            first.sampled.as_ref().map_or(first.messages, |sampled| &sampled.opening.messages);
        let completion = |attempt: &Attempt| {
            let reply =
                attempt.sampled.as_ref().map_or(attempt.reply, |sampled| sampled.plain_reply);
            match text {
                Some(_) => json!(reply),
                None => messages_json(
                    &[&attempt.messages[opening.len()..], &[message("assistant", reply)]].concat(),
                ),
            }
        };
        let steps = first.policy.as_ref().map(|policy| policy.steps).unwrap_or_default();
        format!(
            r#""row":{},"prompt":{},"completions":{},"completion_ids":{},"step":{},"last_step":{}"#,
            self.columns.json(first.row),
            text.as_ref().map_or_else(|| messages_json(opening), |text| json!(text)),
            Value::from_iter(attempts.iter().map(completion)),
            Value::from_iter(attempts.iter().map(Attempt::ids)),
            steps.taken,
            steps.last.max(steps.taken).max(1),
        )
    }

    /// A process that ends may have done so over another group, so this one is tried again.
    async fn call(&self, attempts: &[Attempt<'_>]) -> Result<Returned, String> {
        let request = self.request(attempts);
        let mut is_first_try = true;
        loop {
            let bridge = self
                .bridges
                .iter()
                .min_by_key(|bridge| Arc::strong_count(bridge))
                .expect("there is one")
                .clone();
            let mut call = bridge.call(&request).await?;
            call.turn().await;
            match timeout(self.timeout, call.outcome()).await {
                Ok(Ok(result)) => {
                    return Returned::deserialize(result).map_err(|error| error.to_string());
                }
                Ok(Err(Fault::Unstarted)) => {}
                Ok(Err(Fault::Ended(_))) if is_first_try => is_first_try = false,
                Ok(Err(fault)) => return Err(fault.into_message()),
                Err(_) => {
                    call.end_process();
                    return Err(format!(
                        "the reward functions gave no answer in {:?}; raise timeout_seconds if they need longer",
                        self.timeout
                    ));
                }
            }
        }
    }

    fn grade_of(&self, returned: &Returned, member: usize) -> Grade {
        let mut grade = Grade { abstains: true, ..Grade::default() };
        for (term, weight) in returned.functions.iter().zip(&self.weights) {
            if let Some(&Some(reward)) = term.rewards.get(member) {
                grade.reward += weight * reward;
                grade.abstains = false;
                grade.metrics.insert(format!("rewards/{}", printable(&term.name)), reward);
            }
        }
        grade
            .metrics
            .extend(returned.metrics.iter().map(|(name, &value)| (printable(name), value)));
        let own = returned
            .extra
            .iter()
            .filter_map(|(column, values)| Some((column.clone(), values.get(member)?.clone())));
        grade.extra.extend(own);
        grade
    }
}

#[tonic::async_trait]
impl Reward for Functions {
    fn check(&self, row: &Row) -> Result<(), LoadError> {
        self.columns.note(row);
        Ok(())
    }

    async fn start(&self) -> Result<(), LoadError> {
        try_join_all(self.bridges.iter().map(|bridge| bridge.start())).await.map(drop)
    }

    async fn grade(&self, attempt: &Attempt<'_>) -> Result<Grade, String> {
        self.grade_group(std::slice::from_ref(attempt)).await.remove(0)
    }

    async fn grade_group(&self, attempts: &[Attempt<'_>]) -> Vec<Result<Grade, String>> {
        if attempts.is_empty() {
            return Vec::new();
        }
        let returned = self.call(attempts).await;
        let grade = |member| {
            returned.as_ref().map(|returned| self.grade_of(returned, member)).map_err(String::clone)
        };
        (0..attempts.len()).map(grade).collect()
    }
}
