//! `rollcage dashboard`.

use anyhow::Result;

use crate::terminal::Terminal;

#[derive(clap::Args)]
pub(crate) struct Args {}

pub(crate) async fn dashboard(_args: Args, _terminal: &Terminal) -> Result<()> {
    Ok(())
}
