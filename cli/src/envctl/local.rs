//! The commands that need no server and no model.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Subcommand;
use futures::StreamExt;
use rollcage_envs::EnvironmentType;
use serde_json::{Value, json};
use tokio::task::block_in_place;

use super::Choice;
use crate::terminal::{Terminal, printable_json};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// List the types of environment
    List,
    /// Show a type's options, with their defaults
    Show {
        /// A type of environment
        name: String,
    },
    /// Show items as the policy will see them
    Preview {
        #[command(flatten)]
        choice: Choice,
        /// How many items
        #[arg(long, env = "ROLLCAGE_COUNT", default_value_t = 3)]
        count: u32,
    },
    /// Print {"reward": ...} for each line {"item": ..., "completion": "..."} of a file
    Score {
        #[command(flatten)]
        choice: Choice,
        /// JSON Lines. An item needs only the columns that its reward depends on
        file: PathBuf,
    },
}

impl Command {
    pub(super) async fn run(self, terminal: &Terminal) -> Result<()> {
        match self {
            Self::List => {
                for EnvironmentType { name, summary, .. } in EnvironmentType::all() {
                    let json = json!({"name": name, "summary": summary});
                    terminal.say(format!("{name:<20}{summary}"), json);
                }
            }
            Self::Show { name } => show(EnvironmentType::named(&name)?, terminal),
            Self::Preview { choice, count } => {
                let options = choice.options()?;
                for item in block_in_place(|| options.preview(count.into()))? {
                    terminal.say(conversation(&item), item);
                }
            }
            Self::Score { choice, file } => {
                let options = choice.options()?;
                let (mut scores, mut unscored) =
                    (block_in_place(|| options.score(&file))?, Vec::new());
                while let Some(score) = scores.next().await.transpose()? {
                    unscored.extend(score["error"].as_str().map(str::to_owned));
                    terminal.say(printable_json(&score.to_string()), score);
                }
                ensure!(
                    unscored.is_empty(),
                    "{} of the lines have no score: {}",
                    unscored.len(),
                    unscored[0]
                );
            }
        }
        Ok(())
    }
}

fn show(kind: EnvironmentType, terminal: &Terminal) {
    let (options, mut text) = (kind.options(), format!("{}: {}\n", kind.name, kind.summary));
    for option in &options {
        let default = match &option.default {
            Value::Null => String::new(),
            default => format!(" = {default}"),
        };
        text += &format!("\n{}{default}\n    {}", option.name, option.meaning);
    }
    terminal.say(text, json!({"name": kind.name, "summary": kind.summary, "options": options}));
}

fn conversation(item: &Value) -> String {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let messages = item["messages"].as_array().into_iter().flatten();
    let turns = messages.map(|message| (text(&message["role"]), text(&message["content"])));
    let is_agents = item["messages"].is_null() && item["text"].is_null();
    let others = [
        ("item".into(), if is_agents { item["item"].to_string() } else { String::new() }),
        ("prompt".into(), text(&item["text"])),
        ("assistant, prefilled".into(), text(&item["reply_prefix"])),
    ];
    let shown = turns.chain(others).filter(|(_, content)| !content.is_empty());
    String::from_iter(shown.map(|(role, content)| format!("[{role}]\n{content}\n")))
        + &"-".repeat(40)
}
