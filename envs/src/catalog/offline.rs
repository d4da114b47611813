//! Looking at an environment's items and rewards, with no model and no server.

use std::path::Path;

use futures::{Stream, StreamExt, stream};
use serde_json::Value;

use crate::context::Context;
use crate::data::{HeldOut, Purpose, Row, read_rows};
use crate::environment::{Environment, Scorer};
use crate::{EnvironmentOptions, LoadError};

/// Enough to keep every core, or a judge's endpoint, busy.
const SCORED_AT_ONCE: usize = 256;

/// Of the items that an inspection keeps. One item may have many megabytes of tests.
const INSPECTED_BYTES: usize = 64 << 20;

fn previews(environment: &dyn Environment, count: u64) -> impl Iterator<Item = Value> {
    let (purpose, numbers) = match environment.profile() {
        profile if profile.group_size == 0 => (Purpose::Evaluation, profile.evaluation_items),
        _ => (Purpose::Training, count),
    };
    (0..numbers).filter_map(move |number| environment.preview(purpose, number)).take(count as usize)
}

fn bytes_in_memory(value: &Value) -> usize {
    size_of::<Value>()
        + match value {
            Value::String(text) => text.len(),
            Value::Array(values) => values.iter().map(bytes_in_memory).sum(),
            Value::Object(fields) => {
                fields.iter().map(|(name, value)| name.len() + bytes_in_memory(value)).sum()
            }
            _ => 0,
        }
}

/// Fewer than `count` if they are large.
pub(crate) fn first_items(environment: &dyn Environment, count: u64) -> Vec<Value> {
    let mut items = Vec::new();
    let mut bytes = 0;
    for item in previews(environment, count) {
        bytes += bytes_in_memory(&item);
        items.push(item);
        if bytes > INSPECTED_BYTES {
            break;
        }
    }
    items
}

impl EnvironmentOptions {
    /// The first `count` training items of a run with seed 0, or held-out items if there are no
    /// others. What there is to say about the data is logged.
    pub fn preview(&self, count: u64) -> Result<Vec<Value>, LoadError> {
        let environment = self.load(Context::new(0, u32::MAX), &HeldOut::default())?;
        environment.notes().iter().for_each(|note| tracing::info!("{note}"));
        Ok(previews(&*environment, count).collect())
    }

    /// For each row of `file`, which has an `item` and a `completion`, an object with `reward` in it.
    pub fn score(
        &self,
        file: &Path,
    ) -> Result<impl Stream<Item = Result<Value, LoadError>>, LoadError> {
        let rows = read_rows(file, &file.display().to_string(), self.blueprint.data())?;
        let rows = (0..rows.len()).filter_map(move |index| rows.get(index));
        let scorer = std::sync::Arc::<dyn Scorer>::from(self.blueprint.scorer()?);
        let scores = stream::iter(rows).map(move |row| {
            let scorer = scorer.clone();
            async move {
                let (item, completion) = self.case(&row)?;
                scorer.score(&item, completion).await
            }
        });
        Ok(scores.buffered(SCORED_AT_ONCE))
    }

    /// Starts the user's code as a host would, to find its faults. If all rewards are such code, it
    /// gives the first item's for `reply`, whose tokens are `ids`.
    pub async fn rehearse(
        &self,
        seed: u64,
        context_length: u32,
        reply: &str,
        ids: &[u32],
    ) -> Result<Option<f64>, LoadError> {
        let context = Context::new(seed, context_length);
        let environment =
            tokio::task::block_in_place(|| self.load(context, &HeldOut::without_training()))?;
        environment.start().await?;
        match self.is_scored_by_own_code() {
            true => environment.try_reward(reply, ids).await.map_err(LoadError),
            false => Ok(None),
        }
    }

    fn case<'a>(&self, row: &'a Row) -> Result<(Row, &'a str), LoadError> {
        let mut item = row.inner("item")?;
        if let Some(data) = self.blueprint.data() {
            data.map_columns(&mut item);
        }
        let completion = row.get("completion")?.and_then(Value::as_str);
        Ok((item, completion.ok_or_else(|| row.error("`completion` must be a string"))?))
    }
}
