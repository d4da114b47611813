//! The arguments that commands share with each other and with the roles.

mod common;
mod measure;
mod serve;
mod train;

use std::io;
use std::num::NonZeroU16;
use std::path::PathBuf;

use anyhow::{Context, Result};
use rollcage_text::Stream;

pub(crate) use self::common::*;
pub(crate) use self::measure::*;
pub(crate) use self::serve::*;
pub(crate) use self::train::*;

pub(crate) const ATROPOS_ADDRESS: &str = "127.0.0.1:8000";
pub(crate) const OPENAI_ADDRESS: &str = "127.0.0.1:9001";
pub(crate) const GROUPS_PER_WORKER: NonZeroU16 = NonZeroU16::new(32).unwrap();

#[derive(clap::Args)]
pub(crate) struct Overrides {
    /// Change one key of the recipe; an empty VALUE restores its default [env: ROLLCAGE_SET, one a line]
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
}

impl Overrides {
    /// Those from the environment come first, so the command line wins.
    pub(crate) fn all(&self) -> Result<Vec<String>> {
        let variable = std::env::var_os("ROLLCAGE_SET").unwrap_or_default();
        let inherited =
            io::read_to_string(Stream::new(variable.as_encoded_bytes())).context("ROLLCAGE_SET")?;
        let all = inherited.lines().chain(self.set.iter().map(String::as_str));
        Ok(all.filter(|assignment| !assignment.trim().is_empty()).map(str::to_owned).collect())
    }
}

#[derive(clap::Args)]
pub(crate) struct RecipeChoice {
    /// A TOML file, or a built-in recipe such as `quickstart`
    #[arg(env = "ROLLCAGE_RECIPE")]
    pub(crate) recipe: String,
    #[command(flatten)]
    pub(crate) overrides: Overrides,
}

#[derive(clap::Args)]
pub(crate) struct Server {
    /// The rollout server's gRPC address
    #[arg(
        long,
        value_name = "URL",
        env = "ROLLCAGE_SERVER",
        default_value = "http://127.0.0.1:50051"
    )]
    pub(crate) server: String,
}

const HOSTED: &str = "A hosted model";

/// The model to sample from, if it is not just the recipe's.
#[derive(clap::Args)]
pub(crate) struct Subject {
    /// A PEFT adapter, a run's folder, or one of its steps as RUN@STEP or RUN@best
    #[arg(long, value_name = "DIR", env = "ROLLCAGE_ADAPTER")]
    pub(crate) adapter: Option<PathBuf>,
    /// Sample from this OpenAI-compatible endpoint, such as https://api.openai.com/v1
    #[arg(long, help_heading = HOSTED, requires = "model", conflicts_with = "adapter")]
    pub(crate) url: Option<String>,
    /// The model to ask it for
    #[arg(long, help_heading = HOSTED, value_name = "NAME", requires = "url")]
    pub(crate) model: Option<String>,
    /// The environment variable that holds its API key
    #[arg(long, help_heading = HOSTED, value_name = "NAME", requires = "url")]
    pub(crate) key_variable: Option<String>,
    /// Requests in flight
    #[arg(long, help_heading = HOSTED, value_name = "N", default_value = "16")]
    pub(crate) concurrency: NonZeroU16,
}

#[derive(clap::Args)]
pub(crate) struct Eval {
    #[command(flatten)]
    pub(crate) recipe: RecipeChoice,
    #[command(flatten)]
    pub(crate) subject: Subject,
    /// An empty folder for the samples and the metrics
    #[arg(long, value_name = "DIR")]
    pub(crate) out: Option<PathBuf>,
}
