//! One module for each group of commands.

pub(crate) mod bench;
pub(crate) mod compare;
pub(crate) mod dashboard;
pub(crate) mod doctor;
pub(crate) mod eval;
pub(crate) mod generate;
pub(crate) mod line;
mod queue_bench;
pub(crate) mod runs;
pub(crate) mod sandbox;
pub(crate) mod serve;
pub(crate) mod status;
pub(crate) mod tools;
pub(crate) mod train;

use std::io;

use tokio_util::sync::CancellationToken;

/// The exit status of a process that Ctrl-C ended, by convention.
const INTERRUPTED: u8 = 130;

/// Cancelled by the first Ctrl-C or SIGTERM. A second one ends the process at once.
fn stop_on_signal() -> io::Result<CancellationToken> {
    #[cfg(unix)]
    let mut next = {
        use tokio::signal::unix::{SignalKind, signal};
        let (mut interrupt, mut terminate) =
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        async move || tokio::select! { _ = interrupt.recv() => (), _ = terminate.recv() => () }
    };
    #[cfg(not(unix))]
    let mut next = async || drop(tokio::signal::ctrl_c().await);

    let token = CancellationToken::new();
    let stop = token.clone();
    tokio::spawn(async move {
        next().await;
        tracing::info!("stopping; press Ctrl-C again to quit at once");
        stop.cancel();
        next().await;
        std::process::exit(INTERRUPTED.into());
    });
    Ok(token)
}
