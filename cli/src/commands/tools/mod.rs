//! The commands that come before and after a run.

mod chat;
mod dry_run;
mod export;
mod fork;
mod init;
mod model_card;
mod source;
mod trained;

use std::io::{self, Write};

use anyhow::Result;
use clap::CommandFactory;
use clap_complete::Shell;
use rollcage_model::ModelFiles;
use tokio::task::block_in_place;

pub(crate) use self::dry_run::dry_run;
pub(crate) use self::fork::fork;
use crate::recipe::Recipe;
use crate::terminal::Terminal;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Write a commented recipe for your model and your data
    Init(init::Args),
    /// Put the same messages to the base model and to the trained one
    Chat(chat::Args),
    /// Write a run's weights as a PEFT adapter, or as a whole model
    Export(export::Args),
    /// Print the JSON Schema of recipes, for an editor
    Schema,
    /// Print the script that completes this program's commands in a shell
    Completions(Completions),
}

impl Command {
    pub(crate) async fn run(self, terminal: &Terminal) -> Result<()> {
        match self {
            Self::Init(args) => block_in_place(|| init::init(args, terminal)),
            Self::Chat(args) => chat::chat(args, terminal).await,
            Self::Export(args) => block_in_place(|| export::export(args, terminal)),
            Self::Schema => {
                let schema = Recipe::schema();
                terminal.say(format!("{schema:#}"), schema);
                Ok(())
            }
            Self::Completions(args) => args.print::<crate::commands::line::Args>(),
        }
    }
}

#[derive(clap::Args)]
pub(crate) struct Completions {
    shell: Shell,
}

impl Completions {
    pub(crate) fn print<Program: CommandFactory>(self) -> Result<()> {
        // The generator panics when it cannot write, as to a closed pipe.
        let (mut command, mut script) = (Program::command(), Vec::new());
        let name = command.get_name().to_owned();
        clap_complete::generate(self.shell, &mut command, name, &mut script);
        match io::stdout().write_all(&script) {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
            _ => Ok(()),
        }
    }
}

/// A model's small files, which take a moment to download where its weights would take minutes.
fn fetch_without_weights(name: &str, terminal: &Terminal) -> Result<ModelFiles> {
    let files = block_in_place(|| ModelFiles::fetch_without_weights(name, terminal));
    terminal.end_progress();
    Ok(files?)
}
