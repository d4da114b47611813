//! The arguments of `bench` and `doctor`.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::ValueEnum;
use clap::builder::{BoolishValueParser, PossibleValuesParser};
use rollcage_model::{Device, ModelFiles};

use super::Overrides;

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Workload {
    /// 2 prompts of 384 tokens, each with 16 replies of 16
    Judge,
    /// 2 prompts of 64 tokens, each with 8 replies of 128
    Reason,
    /// A worker alone: a prefill of 384 tokens, and 1, 16 and 64 replies of 64
    Decode,
    /// The trainer alone, on one sequence of 16,384 tokens
    Long,
    /// The rollout server alone: groups for each second of its CPU time
    Queue,
}

#[derive(clap::Args)]
pub(crate) struct Bench {
    #[arg(env = "ROLLCAGE_WORKLOAD")]
    pub(crate) workload: Workload,
    #[command(flatten)]
    pub(crate) overrides: Overrides,
    /// auto, cpu, cuda, cuda:N or wgpu
    #[arg(long, env = "ROLLCAGE_DEVICE", default_value = "auto")]
    pub(crate) device: Device,
    /// Use random weights in this shape, and download nothing
    #[arg(long, env = "ROLLCAGE_SHAPE", ignore_case = true, value_parser = PossibleValuesParser::new(ModelFiles::random_shapes()))]
    pub(crate) shape: Option<String>,
    /// For `decode`: sample with an untrained adapter of the `[lora]` settings, as a run does
    #[arg(long, env = "ROLLCAGE_WITH_ADAPTER", value_parser = BoolishValueParser::new())]
    pub(crate) with_adapter: bool,
    /// For `long`: hold and compute what one of this many sharded ranks would, and send nothing
    #[arg(long, value_name = "N", env = "ROLLCAGE_RANKS", default_value = "1")]
    pub(crate) ranks: NonZeroUsize,
    /// For `queue`: use this Redis, and count its CPU time too
    #[arg(long, value_name = "URL", env = "ROLLCAGE_REDIS", hide_env_values = true)]
    pub(crate) redis: Option<String>,
    /// For `queue`: a Python that has atroposlib, whose server is then measured as well
    #[arg(long, value_name = "PROGRAM", env = "ROLLCAGE_ATROPOS_PYTHON")]
    pub(crate) atropos_python: Option<PathBuf>,
}

#[derive(clap::Args)]
pub(crate) struct Doctor {
    /// auto, cpu, cuda, cuda:N or wgpu
    #[arg(long, env = "ROLLCAGE_DEVICE", default_value = "auto")]
    pub(crate) device: Device,
}
