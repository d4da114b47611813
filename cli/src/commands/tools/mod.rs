//! The commands that come before and after a run.

use anyhow::Result;

use crate::terminal::Terminal;

#[derive(clap::Subcommand)]
pub(crate) enum Command {}

impl Command {
    pub(crate) async fn run(self, _terminal: &Terminal) -> Result<()> {
        match self {}
    }
}
