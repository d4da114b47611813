//! `rollcage init`: a first recipe, with the type of environment that the data suggests.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::ValueEnum;
use rollcage_envs::{EnvironmentOptions, HeldOut, Inspection, LoadError, is_answered_in_words};
use serde_json::json;

use crate::recipe::Recipe;
use crate::terminal::Terminal;

const EXAMPLE_DATA: (&str, &str) =
    ("prompts.csv", include_str!("../../../../examples/command/prompts.csv"));
const EXAMPLE_REWARD: (&str, &str) =
    ("reward.py", include_str!("../../../../examples/command/reward.py"));
const EXAMPLE_FUNCTION: (&str, &str) =
    ("rewards.py", include_str!("../../../../examples/python/rewards.py"));
/// For questions whose answers are words.
const ANSWER_REWARD: &str = include_str!("../../../../examples/command/answer.py");
const SCHEMA: &str = "recipe.schema.json";
/// With fewer items than this, none is held out.
const ENOUGH_TO_SPLIT: u64 = 10;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The recipe to write
    #[arg(default_value = "recipe.toml")]
    file: PathBuf,
    /// A name on the Hugging Face hub, or a folder
    #[arg(long, env = "ROLLCAGE_MODEL", default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    /// Your items: CSV, JSON Lines, Parquet or hf://datasets/OWNER/NAME [default: write an example]
    #[arg(long, value_name = "SOURCE", env = "ROLLCAGE_DATA")]
    data: Option<String>,
    /// The data's own name for a column, such as prompt=instruction
    #[arg(long, value_name = "NAME=COLUMN")]
    column: Vec<String>,
    /// Whether the data's numbers have a decimal comma, as in 1.250,5
    #[arg(long, value_name = "BOOL")]
    decimal_comma: Option<bool>,
    /// The command that scores replies [default: python3 reward.py, which is written if absent]
    #[arg(long, value_name = "COMMAND", env = "ROLLCAGE_REWARD", conflicts_with = "kind")]
    reward: Option<String>,
    /// The type of environment [default: the first of these that can read the data]
    #[arg(long = "type", value_name = "TYPE", env = "ROLLCAGE_TYPE")]
    kind: Option<Kind>,
}

/// From the most particular about its columns to the least.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
#[value(rename_all = "snake_case")]
enum Kind {
    PairwiseJudgement,
    Code,
    Math,
    Sft,
    Command,
    Python,
}

impl Kind {
    fn name(self) -> String {
        self.to_possible_value().expect("none is hidden").get_name().into()
    }

    /// The end of its section.
    fn options(self, reward: &str) -> String {
        const GROUPS: &str = "\
            # Replies to each prompt. The model learns from how their rewards differ.\n\
            group_size = 8\n\
            rollout_temperature = 1.0\n\
            # Keep every reply, for the dashboard.\n\
            num_rollouts_per_group_for_logging = -1\n";
        let replies = |tokens| {
            format!(
                "{GROUPS}# A reply is cut off here. Raise both if the dashboard says that many are.\n\
                 train_max_tokens = {tokens}\neval_max_tokens = {tokens}\n"
            )
        };
        match self {
            Self::PairwiseJudgement => format!(
                "# Answers shown for each prompt: one right, and the rest wrong.\nnum_choices = 2\n\
                 # Sample the verdict's letter alone, with no reasoning: the quickest way to train.\n\
                 verdict_only = true\n{GROUPS}"
            ),
            Self::Code => format!(
                "# Reward the share of tests passed, and not only all of them.\npartial_credit = true\n{}",
                replies(256)
            ),
            Self::Math => replies(256),
            Self::Sft => "# Passes over the conversations.\nepochs = 3\n".into(),
            Self::Command => format!(
                "# Reads a line of JSON for each reply, and prints a line with its reward.\ncommand = {}\n{}",
                toml::Value::from(reward),
                replies(48)
            ),
            Self::Python => format!(
                "# Reward functions as TRL takes them, each as FILE:NAME or MODULE:NAME.\nreward_funcs = [{}]\n{}",
                toml::Value::from(reward),
                replies(48)
            ),
        }
    }
}

struct Draft {
    model: String,
    data: String,
    columns: toml::Table,
    decimal_comma: Option<bool>,
    reward: String,
    function: String,
}

impl Draft {
    /// How many items `kind` finds in the data.
    fn count(&self, kind: Kind) -> Result<u64> {
        // Both read the same rows, and the file of functions may not be written yet.
        let kind = if kind == Kind::Python { Kind::Command } else { kind };
        Ok(self.inspect(kind)?.profile.training_items)
    }

    /// `math` reads these too, but would not find "Paris" in a sentence.
    fn is_trivia(&self) -> bool {
        let Ok(Inspection { first_items, .. }) = self.inspect(Kind::Math) else { return false };
        let worded = first_items.iter().filter(|shown| is_answered_in_words(&shown["item"]));
        10 * worded.count() > first_items.len()
    }

    fn inspect(&self, kind: Kind) -> Result<Inspection> {
        let mut section: toml::Table = kind.options(&self.reward).parse()?;
        section.insert("train_dataset".into(), self.data.as_str().into());
        section.insert("columns".into(), self.columns.clone().into());
        if let Some(decimal_comma) = self.decimal_comma {
            section.insert("decimal_comma".into(), decimal_comma.into());
        }
        let options = EnvironmentOptions::parse(&kind.name(), &json!(section))?;
        // There is no recipe yet to set a key in.
        let fault = |error: LoadError| {
            let message = error.to_string().replace("set columns.", "use --column to set ");
            anyhow!(message.replace("decimal_comma = ", "--decimal-comma "))
        };
        options.inspect(0, u32::MAX, &HeldOut::default()).map_err(fault)
    }

    fn text(&self, kind: Kind, items: u64, file: &Path) -> String {
        let [model, data] = [&self.model, &self.data].map(|text| toml::Value::from(&text[..]));
        let (name, options) = (
            kind.name(),
            kind.options(if kind == Kind::Python { &self.function } else { &self.reward }),
        );
        let file =
            file.file_name().unwrap_or_default().to_string_lossy().replace(char::is_control, "");
        let columns = match self.columns.is_empty() {
            true => String::new(),
            false => format!("columns = {}\n", toml::Value::from(self.columns.clone())),
        };
        let decimal_comma =
            self.decimal_comma.map_or(String::new(), |has| format!("decimal_comma = {has}\n"));
        let held_out = match items {
            ENOUGH_TO_SPLIT.. => "eval_split = 0.2\nmax_eval_items = 64\nsteps_per_eval = 10",
            _ => "# eval_split = 0.2",
        };
        let batch_size = if kind == Kind::Sft { 8 } else { 32 };
        format!(
            "#:schema ./{SCHEMA}
# Check it:  rollcage run {file} --dry-run
# Train:     rollcage run {file}
# Paths are relative to where you run that. `envctl show {name}` lists more options.
seed = 0

[model]
# A name on the Hugging Face hub, or a folder.
name = {model}

[lora]
# A higher rank can learn more, and takes more memory.
rank = 16

[train]
# Raise it and run again to go on from where the run ended.
steps = 20
# Replies in each step.
batch_size = {batch_size}
# 0 is on-policy and repeatable. More lets sampling run ahead of training.
max_staleness = 0

[optimizer]
# For a short run of a small model. Try 1e-5 for a long run of a large one.
learning_rate = 3e-4

[envs.{name}]
train_dataset = {data}
{columns}{decimal_comma}# The share of the items that is held out, to measure on. Or give an eval_dataset.
{held_out}
{options}"
        )
    }
}

/// Never replaces a file.
fn create(path: &Path, text: &str) -> Result<PathBuf> {
    let written = File::create_new(path).and_then(|mut file| file.write_all(text.as_bytes()));
    written.map(|()| path.into()).with_context(|| format!("cannot write {}", path.display()))
}

fn columns(assignments: &[String]) -> Result<toml::Table> {
    let entries = assignments.iter().map(|assignment| match assignment.split_once('=') {
        Some((name, column)) => Ok((name.trim().to_owned(), column.trim().into())),
        None => bail!("--column {assignment}: write it as NAME=COLUMN, such as prompt=instruction"),
    });
    entries.collect()
}

pub(super) fn init(args: Args, terminal: &Terminal) -> Result<()> {
    let (file, shown) = (&args.file, args.file.display());
    ensure!(!file.exists(), "{shown} exists already; name another, as in `rollcage init new.toml`");
    let folder = file.parent().unwrap_or(Path::new(""));
    let (example_data, example_reward) =
        (folder.join(EXAMPLE_DATA.0), folder.join(EXAMPLE_REWARD.0));
    let usual_reward = format!("python3 {}", shell_word(&example_reward.to_string_lossy()));
    let example_function = folder.join(EXAMPLE_FUNCTION.0);
    let draft = Draft {
        function: format!("{}:reward", example_function.display()),
        model: args.model,
        data: args.data.clone().unwrap_or_else(|| example_data.to_string_lossy().into()),
        columns: columns(&args.column)?,
        decimal_comma: args.decimal_comma,
        reward: args.reward.clone().unwrap_or(usual_reward),
    };
    let needs_data = args.data.is_none() && !example_data.exists();
    // A reward that is there already says more about what the user wants than the columns do.
    let has_reward = args.reward.is_some() || example_reward.exists();
    let chosen = args.kind.or((has_reward || needs_data).then_some(Kind::Command));
    let is_trivia = !has_reward && !needs_data && draft.is_trivia();
    let (kind, items) = match chosen {
        Some(kind @ (Kind::Command | Kind::Python)) if needs_data => (kind, ENOUGH_TO_SPLIT),
        Some(kind) if needs_data => bail!("`{}` needs your items; give --data", kind.name()),
        Some(kind) => (kind, draft.count(kind)?),
        None => {
            let fits = |&kind: &Kind| Some((kind, draft.count(kind).ok()?));
            let found = Kind::value_variants().iter().find_map(fits);
            let found = found.map(|(kind, items)| {
                (if kind == Kind::Math && is_trivia { Kind::Command } else { kind }, items)
            });
            found.map_or_else(|| draft.count(Kind::Command).map(|n| (Kind::Command, n)), Ok)?
        }
    };

    fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    let mut written = vec![create(file, &draft.text(kind, items, file))?];
    if needs_data {
        written.push(create(&example_data, EXAMPLE_DATA.1)?);
    }
    if kind == Kind::Command && !has_reward {
        written.push(create(
            &example_reward,
            if is_trivia { ANSWER_REWARD } else { EXAMPLE_REWARD.1 },
        )?);
    }
    if kind == Kind::Python && !example_function.exists() {
        written.push(create(&example_function, EXAMPLE_FUNCTION.1)?);
    }
    if !folder.join(SCHEMA).exists() {
        written.push(create(&folder.join(SCHEMA), &format!("{:#}\n", Recipe::schema()))?);
    }
    let written = Vec::from_iter(written.iter().map(|path| path.display().to_string()));
    let other_use = match kind {
        Kind::PairwiseJudgement => {
            " It trains a judge; to teach the chosen answers themselves, see the `dpo` type."
        }
        _ => "",
    };
    terminal.say(
        format!(
            "Wrote {}.\nThe environment is `{}`; --type chooses another.{other_use} Next:\n  rollcage run {} --dry-run",
            written.join(", "),
            kind.name(),
            shell_word(&shown.to_string())
        ),
        json!({"written": written, "type": kind.name()}),
    );
    Ok(())
}

fn shell_word(text: &str) -> String {
    match text.chars().all(|c| c.is_alphanumeric() || "-_./".contains(c)) {
        true => text.into(),
        false => format!("'{}'", text.replace('\'', r"'\''")),
    }
}
