//! `rollcage run --from`: a new run that begins with another's weights.
//!
//! It takes a copy, since the other run may go on and drop that step.

use std::path::Path;

use anyhow::{Result, ensure};
use rollcage_model::ModelFiles;
use rollcage_run_folder::{ORIGIN, is_marked};
use rollcage_storage::replace_file;
use serde_json::json;

use super::source::Source;
use super::{export, trained};
use crate::terminal::Terminal;

/// Makes the copy unless `out` has it, and gives the assignment that has a recipe start from it.
pub(crate) fn fork(from: &Path, out: &Path, is_full: bool, terminal: &Terminal) -> Result<String> {
    let copy = std::path::absolute(out.join(ORIGIN))?;
    let (asked, shown) = (from.display().to_string(), out.display());
    match Source::of(&copy) {
        Some(Source { from, .. }) => ensure!(
            from == asked,
            "{shown} is a fork of {from}; give that as --from to resume it, or choose another --out"
        ),
        None => {
            ensure!(!is_marked(out), "{shown} holds a run already; give the fork another --out");
            let trained = trained::Choice::of(from.into()).find()?;
            export::write(&trained, &copy, is_full, false, terminal)?;
            let source = Source {
                from: asked,
                step: trained.run.as_ref().and_then(|run| run.step),
                base_model: Source::first_model(&trained.model),
            };
            replace_file(&copy.join(Source::FILE), format!("{:#}\n", json!(source)))?;
        }
    }
    let key = if ModelFiles::is_adapter(&copy) { "model.adapter" } else { "model.name" };
    Ok(format!("{key}={}", toml::Value::from(copy.display().to_string())))
}
