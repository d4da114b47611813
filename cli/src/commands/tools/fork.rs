//! `rollcage run --from`: a new run that begins with another's weights.
//!
//! It takes a copy, since the other run may go on and drop that step.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use rollcage_model::ModelFiles;
use rollcage_run_folder::{ORIGIN, is_marked};
use rollcage_storage::replace_file;

use super::{export, trained};
use crate::terminal::Terminal;

/// In the copy, once that is whole. It holds what `--from` said.
const SOURCE: &str = "source.txt";

/// Makes the copy unless `out` has it, and gives the assignment that has a recipe start from it.
pub(crate) fn fork(from: &Path, out: &Path, is_full: bool, terminal: &Terminal) -> Result<String> {
    let copy: PathBuf = std::path::absolute(out.join(ORIGIN))?;
    let (source, shown) = (from.display().to_string(), out.display());
    match rollcage_text::read(copy.join(SOURCE)) {
        Ok(earlier) => ensure!(
            earlier.trim() == source,
            "{shown} is a fork of {}; give that as --from to resume it, or choose another --out",
            earlier.trim()
        ),
        Err(_) => {
            ensure!(!is_marked(out), "{shown} holds a run already; give the fork another --out");
            let trained = trained::Choice::of(from.into()).find()?;
            export::write(&trained, &copy, is_full, false, terminal)?;
            replace_file(&copy.join(SOURCE), source + "\n")?;
        }
    }
    let key = if ModelFiles::is_adapter(&copy) { "model.adapter" } else { "model.name" };
    Ok(format!("{key}={}", toml::Value::from(copy.display().to_string())))
}
