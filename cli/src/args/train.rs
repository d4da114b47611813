//! The arguments of `run` and `trainer`.

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::builder::BoolishValueParser;

use super::{RecipeChoice, Server};

#[derive(clap::Args)]
pub(crate) struct Run {
    #[command(flatten)]
    pub(crate) recipe: RecipeChoice,
    /// The run's folder [default: runs/<recipe name>]
    #[arg(long, value_name = "DIR", env = "ROLLCAGE_OUT")]
    pub(crate) out: Option<PathBuf>,
    /// If the queue is empty, go on from the folder's newest checkpoint
    #[arg(long, env = "ROLLCAGE_RESTORE", value_parser = BoolishValueParser::new())]
    pub(crate) restore: bool,
}

#[derive(clap::Args)]
pub(crate) struct WholeLoop {
    #[command(flatten)]
    pub(crate) run: Run,
    #[command(flatten)]
    pub(crate) ports: Ports,
    /// Check the recipe, the data, the chat template and memory, and train nothing
    #[arg(long, env = "ROLLCAGE_DRY_RUN", value_parser = BoolishValueParser::new())]
    pub(crate) dry_run: bool,
}

#[derive(Clone, Copy, Default, clap::Args)]
pub(crate) struct Ports {
    /// Where `envctl` and `rollcage status` reach the run [default: any free port]
    #[arg(long, value_name = "ADDR", env = "ROLLCAGE_GRPC")]
    pub(crate) grpc: Option<SocketAddr>,
    /// Where Atropos environments push [default: 127.0.0.1:8000 if the recipe has any]
    #[arg(long, value_name = "ADDR", env = "ROLLCAGE_HTTP")]
    pub(crate) http: Option<SocketAddr>,
    /// Where Atropos environments sample [default: 127.0.0.1:9001 if the recipe has any]
    #[arg(long, value_name = "ADDR", env = "ROLLCAGE_WORKER_HTTP")]
    pub(crate) worker_http: Option<SocketAddr>,
}

#[derive(clap::Args)]
pub(crate) struct Trainer {
    #[command(flatten)]
    pub(crate) run: Run,
    #[command(flatten)]
    pub(crate) server: Server,
}
