//! The `rollcage` command: arguments, recipes, wiring and terminal output.

mod args;
mod commands;
mod machine;
mod recipe;
mod roles;
mod run_folder;
mod terminal;

use std::process::ExitCode;

use clap::Parser;

use crate::args::{Args, Command};
use crate::terminal::Terminal;

fn main() -> ExitCode {
    machine::keep_freed_memory();
    let args = Args::parse();
    let terminal = Terminal::new(args.json, &args.log);
    report_panics();
    match start(args, &terminal) {
        Ok(code) => code,
        Err(error) => {
            terminal.error(&error);
            ExitCode::FAILURE
        }
    }
}

fn start(args: Args, terminal: &Terminal) -> anyhow::Result<ExitCode> {
    rollcage_kernels::cpu::configure(
        args.simd.as_deref(),
        args.threads.map(|threads| threads.get().into()),
    )?;
    let runtime = tokio::runtime::Runtime::new()?;
    let outcome = runtime.block_on(async {
        match args.command {
            Command::Run(args) => return commands::train::run(args, terminal).await,
            Command::Trainer(args) => return commands::train::trainer(args, terminal).await,
            Command::RolloutServer(args) => commands::serve::rollout_server(args).await,
            Command::InferenceWorker(args) => {
                commands::serve::inference_worker(args, terminal).await
            }
            Command::EnvHost(args) => commands::serve::env_host(args).await,
            Command::Eval(args) => commands::eval::eval(args, terminal).await,
            Command::Status(args) => commands::status::status(args, terminal).await,
            Command::Bench(args) => commands::bench::bench(args, terminal).await,
            Command::Doctor(_) => commands::doctor::doctor(terminal),
        }
        .map(|()| ExitCode::SUCCESS)
    });
    runtime.shutdown_background();
    outcome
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
