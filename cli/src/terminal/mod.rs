//! What the user sees. Results go to standard output; bars, logs and errors to standard error.
//!
//! Any of it may quote data, a model or another program, so escape codes are spelt out on the way.

mod scores;
mod tally;

use std::collections::{BTreeMap, VecDeque};
use std::fmt::Display;
use std::io::{self, Write};
use std::path::Path;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use rollcage_model::DownloadProgress;
use rollcage_rollout_server::is_disk_full;
use rollcage_run_folder::METRICS;
use rollcage_telemetry::LogFormat;
use rollcage_telemetry::traces::Exporter;
use rollcage_text::printable;
use rollcage_trainer::{Best, Evaluation, Event, FinalPolicy, Summary};
use serde_json::{Value, json};

pub(crate) use self::scores::with_error;
use self::scores::{decided, headline, table};
pub(crate) use self::tally::Tally;
use crate::balance::Balance;
use crate::steps::weights_of;

/// The time left is estimated from this many of the latest steps.
const RECENT_STEPS: usize = 10;

pub(crate) struct Terminal {
    json: bool,
    log_format: LogFormat,
    /// Drawn only on a terminal.
    bar: ProgressBar,
    step_seconds: Mutex<VecDeque<f64>>,
    balance: Mutex<Balance>,
}

/// Writes above the bar. Each write is one whole entry of the log.
struct LogWriter {
    bar: ProgressBar,
    format: LogFormat,
}

impl Write for LogWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let entry = str::from_utf8(bytes).map_err(io::Error::other)?;
        let shown = match self.format {
            LogFormat::Text => printable(entry),
            LogFormat::Json => printable_json(entry),
        };
        self.bar.suspend(|| io::stderr().write_all(shown.as_bytes()))?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).expect("the template is valid").progress_chars("=> ")
}

/// JSON lets DEL and the 8-bit escape codes stand raw in its strings. This keeps the same value.
pub(crate) fn printable_json(json: &str) -> String {
    let mut shown = String::with_capacity(json.len());
    for character in json.chars() {
        if character.is_control() && character != '\n' {
            shown += &format!("\\u{:04x}", u32::from(character));
        } else {
            shown.push(character);
        }
    }
    shown
}

fn clock(seconds: f64) -> String {
    match seconds.round() as u64 {
        seconds @ 3600.. => format!("{}h{:02}m", seconds / 3600, seconds / 60 % 60),
        seconds => format!("{}m{:02}s", seconds / 60, seconds % 60),
    }
}

fn row(step: u64, metrics: &BTreeMap<String, f64>) -> Value {
    let values = metrics.iter().map(|(name, &value)| (name.clone(), value.into()));
    Value::Object([("step".to_owned(), step.into())].into_iter().chain(values).collect())
}

/// Most errors quote their cause, so a cause is added only where it says more.
pub(crate) fn in_a_line(error: &anyhow::Error) -> String {
    let mut line = error.to_string();
    if let Some(cause) = error.chain().nth(1).map(ToString::to_string)
        && !line.contains(&cause)
    {
        line += &format!(": {cause}");
    }
    if is_disk_full(&line) {
        line += "; once there is room, run the same command again";
    }
    line.replace('\n', " ")
}

impl Terminal {
    pub(crate) fn new(json: bool, log_format: LogFormat) -> Self {
        let bar = ProgressBar::no_length().with_style(style(""));
        Self { json, log_format, bar, step_seconds: Mutex::default(), balance: Mutex::default() }
    }

    /// Routes the logs through the terminal.
    pub(crate) fn take_logs(&self, filter: &str, traces: Option<&Exporter>) {
        let above = self.bar.clone();
        let format = self.log_format;
        let writer = move || LogWriter { bar: above.clone(), format };
        rollcage_telemetry::init_logs(filter, format, writer, traces);
    }

    /// Prints one of the two. A closed pipe is the reader's choice, and does not stop a run.
    pub(crate) fn say(&self, text: impl Display, json: Value) {
        let line = if self.json {
            printable_json(&json.to_string())
        } else {
            printable(&text.to_string())
        };
        self.bar.suspend(|| writeln!(io::stdout(), "{line}").ok());
    }

    pub(crate) fn error(&self, error: &anyhow::Error) {
        self.end_progress();
        let line = format!("error: {}", in_a_line(error));
        if self.log_format == LogFormat::Json && tracing::event_enabled!(tracing::Level::ERROR) {
            tracing::error!("{line}");
        } else {
            writeln!(io::stderr(), "{}", printable(&line)).ok();
        }
    }

    /// Leaves the cursor after `text`, for a person to answer it.
    pub(crate) fn ask(text: &str) {
        write!(io::stderr(), "{}", printable(text)).ok();
    }

    pub(crate) fn bar(&self) -> ProgressBar {
        self.bar.clone()
    }

    pub(crate) fn end_progress(&self) {
        self.bar.set_style(style(""));
        self.bar.finish_and_clear();
    }

    pub(crate) fn event(&self, event: Event) {
        crate::monitor::record(event);
        match event {
            Event::Started { step } => {
                if step > 0 {
                    tracing::info!("resuming after step {step}");
                }
                self.bar.reset();
                self.bar.set_style(style("{wide_msg}"));
                self.bar.set_message("");
            }
            Event::Waiting(what) => self.bar.set_message(printable(&format!("waiting for {what}"))),
            Event::Began { round, part } => {
                self.say(format!("round {round}: {part}"), json!({"round": round, "part": part}))
            }
            Event::Decided(decision) => self.say(decided(decision), json!({"gate": decision})),
            Event::Stepped { step, last_step, metrics, .. } => self.step(step, last_step, metrics),
            Event::Evaluated(evaluation) => self.evaluation(evaluation),
            _ => {}
        }
    }

    fn step(&self, step: u64, last_step: u64, metrics: &BTreeMap<String, f64>) {
        self.balance.lock().unwrap_or_else(PoisonError::into_inner).add(metrics);
        let mut recent = self.step_seconds.lock().unwrap_or_else(PoisonError::into_inner);
        recent.truncate(RECENT_STEPS - 1);
        recent.push_front(metrics["time/step_seconds"]);
        let left = recent.iter().sum::<f64>() / recent.len() as f64 * (last_step - step) as f64;
        let signed = |name, digits: usize| {
            metrics.get(name).map_or("-".into(), |value| format!("{value:+.digits$}"))
        };
        let width = last_step.to_string().len();
        let text = format!(
            "step {step:>width$}/{last_step}  reward {:>6}  loss {:>7}{}  {:>5.0} tokens/s  {} left",
            signed("train/reward", 3),
            signed("train/loss", 4),
            metrics
                .get("train/teacher_kl")
                .map_or(String::new(), |kl| format!("  teacher KL {kl:.3}")),
            metrics["time/tokens_per_second"],
            clock(left)
        );
        self.bar.set_style(style("[{bar:30}] {pos}/{len} steps  {wide_msg}"));
        self.bar.set_length(last_step);
        self.bar.set_position(step);
        self.bar.set_message("");
        self.say(text, row(step, metrics));
    }

    fn evaluation(&self, evaluation: &Evaluation) {
        let text = format!("held-out at step {}: {}", evaluation.step, headline(evaluation));
        self.say(text, row(evaluation.step, &evaluation.metrics));
    }

    /// The outcome of `rollcage eval`.
    pub(crate) fn scores(&self, evaluation: &Evaluation) {
        let text = format!("{}held-out: {}", table(evaluation), headline(evaluation));
        self.say(text, json!(evaluation.metrics));
    }

    pub(crate) fn summary(&self, summary: &Summary, folder: &Path, elapsed: Duration) {
        self.end_progress();
        let (step, time) = (summary.step, clock(elapsed.as_secs_f64()));
        let has_stepped =
            !self.step_seconds.lock().unwrap_or_else(PoisonError::into_inner).is_empty();
        let mut text = match summary.interrupted {
            true => format!(
                "\nInterrupted after step {step}, and saved. Run the same command again to resume."
            ),
            false if step > 0 && !has_stepped => format!(
                "\nNothing was trained, since the run had finished already, after {step} steps. \
                 Choose another --out, or if train.steps ended it, raise that."
            ),
            false => {
                format!("\nFinished {step} steps, with {} updates, in {time}.", summary.updates)
            }
        };
        let last = summary
            .last_evaluation
            .iter()
            .filter(|last| Some(*last) != summary.first_evaluation.as_ref());
        for evaluation in summary.first_evaluation.iter().chain(last) {
            text +=
                &format!("\n  {:<9} {}", format!("step {}", evaluation.step), headline(evaluation));
        }
        if let Some(FinalPolicy { adapter, round, score, base_score, .. }) = &summary.final_policy {
            text += &match score > base_score {
                true => format!(
                    "\n  best      {adapter}, of round {round}: {score:.3}, from {base_score:.3}"
                ),
                false => format!(
                    "\n  best      {adapter}: nothing improved on the start's {base_score:.3}"
                ),
            };
        } else if let Some(Best { step, .. }) = &summary.best {
            text += &match step {
                0 => "\n  best      step 0: nothing improved on the start".into(),
                _ => format!("\n  best      step {step}, as {}@best", folder.display()),
            };
        }
        let balance = self.balance.lock().unwrap_or_else(PoisonError::into_inner).describe();
        text.extend(balance.map(|balance| format!("\n  time      {balance}")));
        let adapter = weights_of(folder);
        let label = adapter.file_name().unwrap_or_default().to_string_lossy();
        text += &format!(
            "\n  {label}   {}\n  metrics   {}",
            adapter.display(),
            folder.join(METRICS).display()
        );
        self.say(text, json!({"summary": summary, "adapter": adapter.to_string_lossy(), "seconds": elapsed.as_secs_f64()}));
    }
}

impl DownloadProgress for Terminal {
    fn update(&self, file: &str, received: u64, total: Option<u64>) {
        if received == 0 {
            if let Some(total) = total.filter(|&total| self.bar.is_hidden() && total > 1 << 20) {
                tracing::info!("downloading {file} ({})", HumanBytes(total));
            }
            self.bar.reset();
            self.bar.set_style(style(
                "{msg} [{bar:30}] {bytes}/{total_bytes}  {bytes_per_sec}  {eta} left",
            ));
            self.bar.set_message(printable(file));
        }
        self.bar.set_length(total.unwrap_or(received));
        self.bar.set_position(received);
    }
}
