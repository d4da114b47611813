//! Progress through a known number of things: a bar on a terminal, and elsewhere a line now and then.

use std::time::{Duration, Instant};

use indicatif::ProgressBar;
use rollcage_text::printable;

use super::{Terminal, style};

const LINE_INTERVAL: Duration = Duration::from_secs(10);

pub(crate) struct Tally {
    bar: ProgressBar,
    last_line: Instant,
}

impl Tally {
    pub(crate) fn new(terminal: &Terminal, done: u64, all: u64) -> Self {
        let bar = terminal.bar();
        bar.reset();
        bar.set_style(style("[{bar:30}] {pos}/{len} {msg}  {eta} left"));
        bar.set_length(all);
        bar.set_position(done);
        bar.reset_eta();
        Self { bar, last_line: Instant::now() }
    }

    /// `what` follows the count.
    pub(crate) fn advance(&mut self, what: &str) {
        self.bar.inc(1);
        self.bar.set_message(printable(what));
        if self.bar.is_hidden() && self.last_line.elapsed() > LINE_INTERVAL {
            tracing::info!("{}/{} {what}", self.bar.position(), self.bar.length().unwrap_or(0));
            self.last_line = Instant::now();
        }
    }
}
