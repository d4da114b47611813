//! Finding trained weights, their base model, and the run that made them.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use rollcage_model::Adapter;
use rollcage_run_folder::{ADAPTER, RECIPE, is_marked};

use crate::recipe::Recipe;

#[derive(clap::Args)]
pub(crate) struct Choice {
    /// A run's folder, or a PEFT adapter such as its kept/round-N
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// The base model, if it has moved [default: the one that was trained]
    #[arg(long, env = "ROLLCAGE_MODEL")]
    model: Option<String>,
}

pub(super) struct Trained {
    pub(super) adapter: PathBuf,
    pub(super) model: String,
    /// Absent for an adapter outside any run's folder.
    pub(super) run: Option<Run>,
}

pub(super) struct Run {
    pub(super) folder: PathBuf,
    pub(super) recipe: Recipe,
}

impl Choice {
    pub(super) fn find(self) -> Result<Trained> {
        let (folder, shown) = (&self.folder, self.folder.display());
        ensure!(folder.is_dir(), "{shown} is not a folder; give a run's, such as runs/quickstart");
        let adapter = if is_marked(folder) { folder.join(ADAPTER) } else { folder.clone() };
        ensure!(adapter.exists(), "{shown} has no weights yet; let the run reach a checkpoint");
        let model = self.model.or(Adapter::base_model_name(&adapter)?);
        let model = model.context("the adapter does not name its base model; give --model")?;

        // `adapter/` is one level inside its run's folder, and `kept/round-N/` two.
        let whole = std::path::absolute(folder)?;
        let run = whole.ancestors().take(3).find(|folder| is_marked(folder)).map(|folder| {
            let recipe = Recipe::load(&folder.join(RECIPE).to_string_lossy(), &[]);
            recipe.map(|recipe| Run { folder: folder.to_owned(), recipe })
        });
        Ok(Trained { adapter, model, run: run.transpose()? })
    }
}
