//! Which of a run's evaluations can be set side by side.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::differing;

/// What a row of [`crate::SCORES`] says of how its scores were taken.
#[derive(Deserialize)]
pub struct Conditions {
    pub step: u64,
    environment: String,
    held_out: String,
    #[serde(default)]
    options: Map<String, Value>,
}

impl Conditions {
    fn differ_from(&self, other: &Self) -> bool {
        let are_named = !self.held_out.is_empty() && !other.held_out.is_empty();
        let has_other_items = are_named && self.held_out != other.held_out;
        has_other_items || !differing(&self.options, &other.options).is_empty()
    }
}

#[derive(Default)]
pub struct Baseline {
    /// From here on the items are the same, and are asked and scored alike.
    pub step: u64,
    latest: BTreeMap<String, Conditions>,
}

impl Baseline {
    /// Takes the rows in their order.
    pub fn add(&mut self, row: Conditions) {
        if self.latest.get(&row.environment).is_some_and(|earlier| earlier.differ_from(&row)) {
            self.step = row.step;
        }
        self.latest.insert(row.environment.clone(), row);
    }
}
