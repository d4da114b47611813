//! The `rollcage` and `envctl` commands: arguments, recipes, wiring and terminal output.
//!
//! This is a library only so that the two binaries can share it.
#![doc(hidden)]

mod args;
mod commands;
mod devices;
mod envctl;
mod feedback;
mod local_services;
mod machine;
mod recipe;
mod roles;
mod run_folder;
mod terminal;

use std::process::ExitCode;

use clap::Parser;

use crate::args::{Args, Command, Output};
use crate::terminal::Terminal;

pub fn rollcage() -> ExitCode {
    machine::keep_freed_memory();
    let Args { command, output, threads, simd } = Args::parse();
    start(&output, async |terminal| {
        rollcage_kernels::cpu::configure(simd.as_deref(), threads.map(|n| n.get().into()))?;
        match command {
            Command::Run(args) => return commands::train::run(args, terminal).await,
            Command::Trainer(args) => return commands::train::trainer(args, terminal).await,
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
    start(&output, async |terminal| command.run(terminal).await.map(|()| ExitCode::SUCCESS))
}

fn start(
    output: &Output,
    work: impl AsyncFnOnce(&Terminal) -> anyhow::Result<ExitCode>,
) -> ExitCode {
    let terminal = Terminal::new(output.json, &output.log);
    report_panics();
    let outcome = tokio::runtime::Runtime::new().map_err(Into::into).and_then(|runtime| {
        let outcome = runtime.block_on(work(&terminal));
        runtime.shutdown_background();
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
