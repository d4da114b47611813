//! A run folder's copy in Weights & Biases. Only its Python client speaks its protocol, so this
//! feeds `wandb_client.py`, which says how.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use rollcage_run_folder::METRICS;
use serde_json::{Value, json};

use crate::Error;
use crate::groups::{Page, Search, Split};
use crate::runs::{check_format, is_run, name_of, recipe_of};
use crate::sample::{Group, Row, Turn};
use crate::tail::{Tail, parse};

const CLIENT: &str = include_str!("wandb_client.py");
const PAUSE: Duration = Duration::from_millis(500);
const MAX_TABLE_ROWS: usize = 2000;
const COLUMNS: [&str; 6] = ["step", "environment", "group", "prompt", "completion", "reward"];

pub struct WandbMirror {
    pub run: PathBuf,
    /// An interpreter that has the `wandb` package.
    pub python: PathBuf,
    /// Steps between tables of training rollouts. Each evaluation has a table too. 0 sends none.
    pub table_every: u64,
}

impl WandbMirror {
    /// Sends what the folder holds, and then what is added to it, until `is_done`. It blocks.
    /// Returns the last step that was sent.
    pub fn send(&self, is_done: impl Fn() -> bool) -> Result<u64, Error> {
        if !is_run(&self.run) {
            return Err(Error::NoRun(self.run.display().to_string()));
        }
        check_format(&self.run)?;
        let mut client = self.start_client()?;
        let sent = self.feed(&mut client, is_done);
        // Closing its input lets it finish. It answers only to say why it failed.
        let output = client.wait_with_output().map_err(Error::reading(&self.python))?;
        let said = String::from_utf8_lossy(&output.stdout);
        match said.lines().last() {
            _ if output.status.success() => sent,
            Some(why) => Err(Error::Wandb(why.into())),
            None => Err(Error::Wandb(format!("the wandb client ended with {}", output.status))),
        }
    }

    fn start_client(&self) -> Result<Child, Error> {
        let mut command = Command::new(&self.python);
        command.args(["-c", CLIENT]).stdin(Stdio::piped()).stdout(Stdio::piped());
        // Ctrl-C is for this process, which then lets the client finish its upload.
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(&mut command, 0);
        command.spawn().map_err(|error| {
            let python = self.python.display();
            Error::Wandb(format!("cannot start {python}: {error}; name another with --python"))
        })
    }

    fn feed(&self, client: &mut Child, is_done: impl Fn() -> bool) -> Result<u64, Error> {
        let gone = || Error::Wandb("the wandb client stopped early".into());
        let input = client.stdin.take().ok_or_else(gone)?;
        let say = |message: Value| {
            (&input).write_all(format!("{message}\n").as_bytes()).map_err(|_| gone())
        };
        let begin = || {
            let (name, folder) = (name_of(&self.run), self.run.to_string_lossy());
            say(json!({"begin": {"name": name, "folder": folder, "config": recipe_of(&self.run)}}))
        };
        let (mut tail, mut last_step) = (Tail::new(self.run.join(METRICS)), 0);
        begin()?;
        loop {
            let is_last = is_done();
            if tail.rewind_if_cut()? {
                tracing::info!("the run went back to a checkpoint, so a new copy replaces the old");
                last_step = 0;
                begin()?;
            }
            tail.read(|line| {
                let row = parse::<Row>(line).unwrap_or_default();
                let Some(step) = row.get("step").and_then(Value::as_u64) else { return Ok(()) };
                last_step = step;
                say(json!({"table": self.table(step, &row)?, "metrics": row}))
            })?;
            if is_last {
                return Ok(last_step);
            }
            if !matches!(client.try_wait(), Ok(None)) {
                return Err(gone());
            }
            std::thread::sleep(PAUSE);
        }
    }

    /// A step's samples are written before its metrics, so they are all there.
    fn table(&self, step: u64, metrics: &Row) -> Result<Option<Value>, Error> {
        let is_due = step == 1 || step.is_multiple_of(self.table_every);
        let (split, name) = match metrics.contains_key("train/updates") {
            _ if self.table_every == 0 => return Ok(None),
            true if !is_due => return Ok(None),
            true => (Split::Train, "train/rollouts"),
            false => (Split::Eval, "eval/rollouts"),
        };
        let (mut search, mut rows) =
            (Search { split, step: Some(step), ..Default::default() }, Vec::new());
        loop {
            let Page { groups, next } = search.page(&self.run)?;
            rows.extend(groups.iter().flat_map(|group| table_rows(group).rev()));
            search.before = next;
            if next.is_none() || rows.len() >= MAX_TABLE_ROWS {
                break;
            }
        }
        rows.truncate(MAX_TABLE_ROWS);
        rows.reverse();
        Ok((!rows.is_empty()).then(|| json!({"name": name, "columns": COLUMNS, "rows": rows})))
    }
}

fn table_rows(group: &Group) -> impl DoubleEndedIterator<Item = Value> {
    let text = |turns: &[Turn]| match turns {
        [only] => only.text.clone(),
        _ => Vec::from_iter(turns.iter().map(|t| format!("{}: {}", t.role, t.text))).join("\n\n"),
    };
    let prompt = if group.prompt.is_empty() { group.title.clone() } else { text(&group.prompt) };
    group.replies.iter().map(move |reply| {
        json!([
            group.step,
            group.environment,
            group.number,
            prompt,
            text(&reply.turns),
            reply.reward
        ])
    })
}
