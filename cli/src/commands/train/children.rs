//! Other processes of this program, which never outlive this one.

use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::CommandFactory;
use clap::parser::ValueSource;
use futures::future::{join_all, select_all};
use rollcage_kernels::cpu;
use rollcage_model::Device;
use tokio::process::{Child, Command};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::RANK_LOST;
use super::placement::Placement;
use crate::commands::INTERRUPTED;
use crate::commands::line::Args;

/// The exit status of a process that has said what is wrong. Starting it again would not help.
pub(super) const FAILED: u8 = 1;
/// Once one rank has ended, how long the others get: after a failure, and after an orderly end.
const GRACE: [Duration; 2] = [Duration::from_secs(5), Duration::from_secs(60)];

pub(super) fn free_port() -> io::Result<u16> {
    Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port())
}

/// One of `siblings` processes that share this one's threads. Start it from the main thread: the
/// kernel kills a child when the *thread* that started it ends.
pub(super) fn rollcage(siblings: usize) -> Result<Command> {
    let mut command =
        Command::new(std::env::current_exe().context("cannot find this program's file")?);
    command.stdin(Stdio::null()).kill_on_drop(true);
    // The flags that every command takes, such as those for the token and the logs, as variables.
    let (program, given) = (Args::command(), Args::command().try_get_matches()?);
    for flag in program.get_arguments().filter(|flag| flag.is_global_set()) {
        let id = flag.get_id().as_str();
        if given.value_source(id) == Some(ValueSource::CommandLine) {
            command.envs(flag.get_env().zip(given.get_raw(id).and_then(Iterator::last)));
        }
    }
    command.env("ROLLCAGE_THREADS", (cpu::threads() / siblings).max(1).to_string());
    // Ctrl-C then reaches this process alone, which ends the others in order.
    #[cfg(unix)]
    command.process_group(0);
    #[cfg(target_os = "linux")]
    die_with_this_process(&mut command);
    Ok(command)
}

#[cfg(target_os = "linux")]
#[expect(unsafe_code, reason = "only the child can ask for this, between fork and exec")]
fn die_with_this_process(command: &mut Command) {
    use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal};
    let parent = getpid();
    let ask = move || {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        if getppid() == Some(parent) { Ok(()) } else { Err(io::ErrorKind::Interrupted.into()) }
    };
    // SAFETY: `ask` makes two system calls, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(ask) };
}

pub(super) fn start(name: &str, device: Device, command: &mut Command) -> Result<Child> {
    let child = command.spawn().with_context(|| format!("cannot start {name}"))?;
    tracing::info!("{name} is process {} on {device}", child.id().unwrap_or_default());
    Ok(child)
}

/// Not by SIGTERM: Slurm and systemd send that to every process, and a second one means not to save.
fn ask_to_stop(child: &mut Child) {
    #[cfg(unix)]
    if let Some(pid) = child.id().and_then(|id| rustix::process::Pid::from_raw(id as i32)) {
        rustix::process::kill_process(pid, rustix::process::Signal::USR1).ok();
    }
    #[cfg(not(unix))]
    child.start_kill().ok();
}

pub(super) fn has_code(status: ExitStatus, code: u8) -> bool {
    status.code() == Some(code.into())
}

/// Runs a rank on each device, in the place of `placement`, until all have ended. Returns the exit
/// status that stands for them.
pub(super) async fn run_ranks(
    command: impl Fn() -> Result<Command>,
    devices: &[Device],
    placement: &Placement,
    stop: &CancellationToken,
) -> Result<u8> {
    let mut ranks = Vec::new();
    for (index, &device) in devices.iter().enumerate() {
        let name = format!("rank {}", placement.rank as usize * devices.len() + index);
        ranks.push(start(
            &name,
            device,
            command()?.envs(placement.of_child(index, devices.len())),
        )?);
    }
    async fn first_to_end(ranks: &mut [Child]) -> io::Result<ExitStatus> {
        select_all(ranks.iter_mut().map(|rank| Box::pin(rank.wait()))).await.0
    }
    let first = match stop.run_until_cancelled(first_to_end(&mut ranks)).await {
        Some(status) => status?,
        None => {
            ask_to_stop(&mut ranks[0]);
            first_to_end(&mut ranks).await?
        }
    };
    let is_orderly = first.success() || has_code(first, INTERRUPTED);
    timeout(GRACE[usize::from(is_orderly)], join_all(ranks.iter_mut().map(Child::wait))).await.ok();
    let mut statuses = Vec::new();
    for rank in &mut ranks {
        rank.start_kill().ok();
        statuses.push(rank.wait().await?);
    }
    Ok(match statuses[0] {
        status if status.success() => 0,
        _ if statuses.iter().any(|&status| has_code(status, FAILED)) => FAILED,
        status if has_code(status, INTERRUPTED) || stop.is_cancelled() => INTERRUPTED,
        _ => RANK_LOST,
    })
}
