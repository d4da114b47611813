//! The command line of `rollcage`: its global options, and its commands.

use std::num::NonZeroU16;

use clap::{Parser, Subcommand};

use super::{compare, dashboard, generate, runs, sandbox, tools};
use crate::args::{self, Output};

/// Reinforcement-learning post-training for language models.
#[derive(Parser)]
#[command(name = "rollcage", version)]
pub(crate) struct Args {
    #[command(subcommand)]
    pub(crate) command: Command,
    #[command(flatten)]
    pub(crate) output: Output,
    /// Compute threads [default: one for each core]
    #[arg(long, global = true, env = "ROLLCAGE_THREADS")]
    pub(crate) threads: Option<NonZeroU16>,
    /// Vector instructions: avx512, avx2, neon or portable [default: the best available]
    #[arg(long, global = true, env = "ROLLCAGE_SIMD")]
    pub(crate) simd: Option<String>,
    /// The kernel for a GPU's large matrix products [default: cublaslt where it is installed, else the fastest]
    #[arg(long, global = true, env = "ROLLCAGE_PRODUCT", value_parser = rollcage_kernels::PRODUCTS)]
    pub(crate) product: Option<String>,
    /// How the CPU keeps weights and the KV cache. Give workers and trainer the same
    #[arg(
        long,
        global = true,
        env = "ROLLCAGE_PRECISION",
        default_value = "f32",
        ignore_case = true
    )]
    pub(crate) precision: Precision,
    /// The part of a device's memory to plan for, such as 0.9 [default: all that is free, but a role that is started by itself keeps to half of a GPU if it can]
    #[arg(long, global = true, value_name = "FRACTION", env = "ROLLCAGE_MEMORY_SHARE", value_parser = fraction)]
    pub(crate) memory_share: Option<f64>,
    /// Put an adapter on other base weights than those that it was trained on
    #[arg(long, global = true, env = "ROLLCAGE_ALLOW_OTHER_BASE", value_parser = clap::builder::BoolishValueParser::new())]
    pub(crate) allow_other_base: bool,
}

fn fraction(text: &str) -> Result<f64, &'static str> {
    let number = text.parse().ok().filter(|&number| number > 0.0 && number <= 1.0);
    number.ok_or("give a number above 0 and at most 1, such as 0.5")
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Precision {
    F32,
    Bf16,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Run the whole training loop in this process; run it again to resume
    Run(args::WholeLoop),
    /// Evaluate the base model, an adapter or a hosted model on a recipe's held-out items
    Eval(args::Eval),
    /// Compare two runs, or steps of them, on the same held-out items
    Compare(compare::Args),
    /// Sample and score with no trainer, and write the best replies as training data
    Generate(generate::Args),
    /// Search for proofs of a recipe's held-out problems, or else of its training ones, and train nothing
    Search(args::Eval),
    #[command(flatten)]
    Tools(tools::Command),
    #[command(flatten)]
    Dashboard(dashboard::Command),
    /// Keep the queue of scored groups and the published weights
    RolloutServer(args::RolloutServer),
    /// Sample from a model, following the trainer's weights
    InferenceWorker(args::InferenceWorker),
    /// Run the environments that are registered on a rollout server
    EnvHost(args::EnvHost),
    /// Train on the groups in a rollout server's queue
    Trainer(args::Trainer),
    /// Show how a run stands, why it is slow or stuck, and what to scale
    Status(args::Server),
    /// List or remove the runs that a Redis holds
    #[command(subcommand)]
    Runs(runs::Command),
    /// Time training steps on a reference workload
    Bench(args::Bench),
    /// Check this machine, and every kernel against its plain reference
    Doctor(args::Doctor),
    /// Run a program with no network, no files but its own, and limits on what it uses
    Sandbox(sandbox::Args),
}

#[cfg(all(feature = "cuda", unix))]
impl Command {
    pub(crate) fn may_use_a_device(&self) -> bool {
        use Command::{Compare, Dashboard, EnvHost, RolloutServer, Runs, Sandbox, Status};
        !matches!(
            self,
            Compare(_)
                | Dashboard(_)
                | EnvHost(_)
                | RolloutServer(_)
                | Runs(_)
                | Sandbox(_)
                | Status(_)
        )
    }
}
