use std::io::IsTerminal;

use tracing_subscriber::EnvFilter;
use tracing_subscriber::fmt::MakeWriter;

/// Sends logs to `writer`. `filter` is a level, or directives such as `warn,rollcage_trainer=debug`.
pub fn init_logs<W>(filter: &str, writer: W)
where
    W: for<'a> MakeWriter<'a> + Send + Sync + 'static,
{
    let logs = tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::new(filter))
        .with_writer(writer)
        .with_ansi(false)
        .with_target(false);
    // Someone who is watching needs no clock.
    if std::io::stderr().is_terminal() { logs.without_time().init() } else { logs.init() }
}
