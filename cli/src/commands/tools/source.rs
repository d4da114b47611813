//! Where a fork's first weights came from.

use std::path::Path;

use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub(super) struct Source {
    /// As `--from` said it, and the step that this stood for.
    pub(super) from: String,
    pub(super) step: Option<u64>,
    /// The model at the start of the line of forks.
    pub(super) base_model: String,
}

impl Source {
    /// Beside the weights, and written after them.
    pub(super) const FILE: &str = "source.json";

    pub(super) fn of(origin: &Path) -> Option<Self> {
        serde_json::from_str(&rollcage_text::read(origin.join(Self::FILE)).ok()?).ok()
    }

    /// `model` itself, unless it is a fork's copy of another run's weights.
    pub(super) fn first_model(model: &str) -> String {
        Self::of(model.as_ref()).map_or(model.into(), |source| source.base_model)
    }
}
