//! The commands that need no server and no model.

use anyhow::Result;
use clap::Subcommand;

use super::Choice;
use crate::terminal::Terminal;

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Show an environment's options
    Show(Choice),
}

impl Command {
    pub(super) async fn run(self, terminal: &Terminal) -> Result<()> {
        let Self::Show(choice) = self;
        let json = choice.options()?.registration(&choice.name).options_json;
        let options: toml::Table = serde_json::from_str(&json)?;
        terminal.say(&options, serde_json::to_value(&options)?);
        Ok(())
    }
}
