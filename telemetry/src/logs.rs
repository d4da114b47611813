use std::io::IsTerminal;

use tracing::Level;
use tracing_subscriber::filter::{FilterExt, filter_fn};
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{EnvFilter, Layer};

use crate::traces::Exporter;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LogFormat {
    Text,
    /// One object a line.
    Json,
}

/// Sends logs to `writer`, and spans to `traces`. `filter` is a level, or directives such as
/// `warn,rollcage_trainer=debug`; it has no say over spans.
pub fn init_logs<W>(filter: &str, format: LogFormat, writer: W, traces: Option<&Exporter>)
where
    W: for<'a> MakeWriter<'a> + Send + Sync + 'static,
{
    let lines = tracing_subscriber::fmt::layer().with_writer(writer).with_ansi(false);
    let lines = match format {
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
        // Someone who is watching needs no clock.
        _ if std::io::stderr().is_terminal() => lines.with_target(false).without_time().boxed(),
        _ => lines.with_target(false).boxed(),
    };
    // With no hint, even the tokenizer's trace of each character would be offered to the filter.
    let events = filter_fn(|metadata| !metadata.is_span()).with_max_level_hint(Level::TRACE);
    let wanted = events.and(EnvFilter::new(filter));
    tracing_subscriber::registry()
        .with(lines.with_filter(wanted))
        .with(traces.map(Exporter::layer))
        .init();
}
