//! The arguments of `bench` and `doctor`.

use std::path::PathBuf;

use clap::ValueEnum;

use super::Overrides;

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Workload {
    /// 2 prompts of 384 tokens, each with 16 replies of 16
    Judge,
    /// 2 prompts of 64 tokens, each with 8 replies of 128
    Reason,
    /// The rollout server alone: groups for each second of its CPU time
    Queue,
}

#[derive(clap::Args)]
pub(crate) struct Bench {
    #[arg(env = "ROLLCAGE_WORKLOAD")]
    pub(crate) workload: Workload,
    #[command(flatten)]
    pub(crate) overrides: Overrides,
    /// For `queue`: use this Redis, and count its CPU time too
    #[arg(long, value_name = "URL", env = "ROLLCAGE_REDIS", hide_env_values = true)]
    pub(crate) redis: Option<String>,
    /// For `queue`: a Python that has atroposlib, whose server is then measured as well
    #[arg(long, value_name = "PROGRAM", env = "ROLLCAGE_ATROPOS_PYTHON")]
    pub(crate) atropos_python: Option<PathBuf>,
}

#[derive(clap::Args)]
pub(crate) struct Doctor {
    /// The device to check; both choices are the CPU
    #[arg(long, env = "ROLLCAGE_DEVICE", default_value = "auto", value_parser = ["auto", "cpu"])]
    device: String,
}
