//! `envctl`: what environments there are, and which of them a rollout server runs.

mod cluster;
mod evaluate;
mod local;
mod register;

use anyhow::Result;
use clap::{Parser, Subcommand};
use rollcage_envs::EnvironmentOptions;

use crate::args::{Output, Overrides};
use crate::recipe;
use crate::terminal::Terminal;

/// Inspect Rollcage's environments, and manage those of a running cluster.
#[derive(Parser)]
#[command(name = "envctl", version)]
pub(crate) struct Args {
    #[command(subcommand)]
    pub(crate) command: Command,
    #[command(flatten)]
    pub(crate) output: Output,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    #[command(flatten)]
    Local(local::Command),
    #[command(flatten)]
    Cluster(cluster::Command),
    /// Print the script that completes this program's commands in a shell
    Completions(crate::commands::tools::Completions),
}

impl Command {
    pub(crate) async fn run(self, terminal: &Terminal) -> Result<()> {
        match self {
            Self::Local(command) => command.run(terminal).await,
            Self::Cluster(command) => command.run(terminal).await,
            Self::Completions(args) => args.print::<Args>(),
        }
    }
}

/// An environment as the command line gives it.
#[derive(clap::Args)]
pub(crate) struct Choice {
    /// A type of environment, or any name together with --set type=TYPE
    name: String,
    #[command(flatten)]
    overrides: Overrides,
}

impl Choice {
    fn options(&self) -> Result<EnvironmentOptions> {
        recipe::environment(&self.name, &self.overrides.all()?, None)
    }
}
