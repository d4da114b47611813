//! The `rollcage` and `envctl` commands: arguments, recipes, wiring and terminal output.
//!
//! This is a library only so that the two binaries can share it.
#![doc(hidden)]

mod adapters;
mod advertise;
mod args;
mod balance;
mod commands;
mod devices;
mod envctl;
mod feedback;
mod hosting;
mod input;
mod local_services;
mod machine;
mod monitor;
mod recipe;
mod roles;
mod run_folder;
mod served;
mod services;
mod steps;
mod subject;
mod terminal;
mod whole_weights;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser};
use rollcage_telemetry::traces;

use crate::args::Output;
use crate::commands::line::{Args, Command, Precision};
use crate::terminal::Terminal;

pub fn rollcage() -> ExitCode {
    machine::keep_freed_memory();
    #[cfg(feature = "wgpu")]
    machine::quieten_mesa();
    let matches = Args::command().get_matches();
    let Args { command, output, threads, simd, product, precision, memory_share, allow_other_base } =
        Args::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    #[cfg(all(feature = "cuda", unix))]
    if command.may_use_a_device() {
        machine::reach_cuda_compiler();
    }
    if let Some(share) = memory_share {
        devices::keep_to_share(share);
    }
    if let Some(_name) = product {
        #[cfg(any(feature = "cuda", feature = "wgpu"))]
        rollcage_kernels::gpu::pin_product(&_name);
    }
    if allow_other_base {
        adapters::allow_other_base();
    }
    let service = format!("rollcage-{}", matches.subcommand_name().unwrap_or_default());
    start(&service, &output, async |terminal| {
        rollcage_kernels::cpu::configure(simd.as_deref(), threads.map(|n| n.get().into()))?;
        if precision == Precision::Bf16 {
            rollcage_kernels::cpu::use_bf16();
        }
        match command {
            Command::Run(args) => return commands::train::run(args, terminal).await,
            Command::Trainer(args) => return commands::train::trainer(args, terminal).await,
            Command::Generate(args) => return commands::generate::generate(args, terminal).await,
            Command::Runs(command) => command.run(terminal).await,
            Command::Sandbox(args) => {
                return commands::sandbox::sandbox(args, output.json, terminal);
            }
            Command::RolloutServer(args) => commands::serve::rollout_server(args).await,
            Command::InferenceWorker(args) => {
                commands::serve::inference_worker(args, terminal).await
            }
            Command::EnvHost(args) => commands::serve::env_host(args).await,
            Command::Eval(args) => commands::eval::eval(args, terminal).await,
            Command::Search(args) => commands::eval::search(args, terminal).await,
            Command::Compare(args) => commands::compare::compare(&args, terminal),
            Command::Status(args) => commands::status::status(args, terminal).await,
            Command::Bench(args) => commands::bench::bench(args, terminal).await,
            Command::Doctor(args) => commands::doctor::doctor(args, terminal).await,
            Command::Dashboard(args) => commands::dashboard::dashboard(args, terminal).await,
            Command::Tools(command) => command.run(terminal).await,
        }
        .map(|()| ExitCode::SUCCESS)
    })
}

pub fn envctl() -> ExitCode {
    let envctl::Args { command, output } = envctl::Args::parse();
    start("envctl", &output, async |terminal| {
        command.run(terminal).await.map(|()| ExitCode::SUCCESS)
    })
}

/// `service` names this process in traces.
fn start(
    service: &str,
    output: &Output,
    work: impl AsyncFnOnce(&Terminal) -> anyhow::Result<ExitCode>,
) -> ExitCode {
    let terminal = Terminal::new(output.json, output.log_format);
    report_panics();
    #[cfg(unix)]
    machine::allow_more_open_files();
    let outcome = tokio::runtime::Runtime::new().map_err(Into::into).and_then(|runtime| {
        let outcome = runtime.block_on(async {
            let traces = traces::Setup::from_environment(service);
            terminal.take_logs(&output.log, traces.exporter.as_ref());
            if let Some(warning) = &traces.warning {
                tracing::warn!("{warning}");
            }
            output.credentials.load()?.install();
            work(&terminal).await
        });
        runtime.shutdown_background();
        #[cfg(feature = "cuda")]
        rollcage_kernels::gpu::cuda::halt();
        outcome
    });
    outcome.unwrap_or_else(|error| {
        terminal.error(&error);
        ExitCode::FAILURE
    })
}

/// A panic is our own bug. Ending the process beats a role that is half alive, and loses nothing.
fn report_panics() {
    let default = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        default(panic);
        eprintln!(
            "error: this is a bug in Rollcage; please report it. A run resumes from its last checkpoint."
        );
        std::process::exit(70);
    }));
}
