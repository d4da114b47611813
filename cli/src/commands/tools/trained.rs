//! Finding trained weights, their base model, and the run that made them.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use crate::recipe::Recipe;
use crate::served::{Served, adapter_in, base_of, run_around};
use crate::steps;

#[derive(clap::Args)]
pub(crate) struct Choice {
    /// A run's folder, one of its steps as RUN@STEP or RUN@best, or a PEFT adapter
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
    /// That of the weights, if the run says.
    pub(super) step: Option<u64>,
}

impl Choice {
    pub(super) fn of(folder: PathBuf) -> Self {
        Self { folder, model: None }
    }

    pub(super) fn find(self) -> Result<Trained> {
        let (folder, shown) = (&steps::resolve(&self.folder)?, self.folder.display());
        ensure!(folder.is_dir(), "{shown} is not a folder; give a run's, such as runs/quickstart");
        let adapter = adapter_in(folder)?;
        let model = self.model.or(base_of(&adapter)?);
        let model = model.context("the adapter does not name its base model; give --model")?;
        let run = run_around(folder)?.map(|(folder, recipe)| Run {
            step: steps::step_in(&folder, &adapter),
            folder,
            recipe,
        });
        Ok(Trained { adapter, model, run })
    }
}

impl Trained {
    pub(super) fn served(&self) -> Served {
        Served {
            base: self.model.clone(),
            adapter: Some(self.adapter.clone()),
            ..Served::default()
        }
    }
}
