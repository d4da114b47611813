//! What all of the user's programs have in common: how they are named and started, and what they may know.

use std::ffi::OsStr;
use std::io::{self, Write};
use std::process::{Command, Stdio};
use std::time::Duration;

use rollcage_text::{decode, printable};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::{Child, ChildStderr};
use tokio::task::JoinHandle;
use tokio::time::timeout;

pub(crate) const MAX_LINE_BYTES: u64 = 1 << 16;
/// A program may run what the policy wrote, and has no use for the cluster's credentials.
const WITHHELD: [&str; 9] = [
    "ROLLCAGE_TOKEN",
    "ROLLCAGE_TOKEN_FILE",
    "ROLLCAGE_GUEST_TOKEN",
    "ROLLCAGE_GUEST_TOKEN_FILE",
    "ROLLCAGE_TLS_CERT",
    "ROLLCAGE_TLS_KEY",
    "ROLLCAGE_REDIS",
    "OTEL_EXPORTER_OTLP_HEADERS",
    "OTEL_EXPORTER_OTLP_TRACES_HEADERS",
];

#[derive(Clone, Debug, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(untagged, expecting = "it must be a string or a list of strings")]
pub(crate) enum CommandLine {
    Text(String),
    Words(Vec<String>),
}

impl CommandLine {
    /// None if a quote is left open.
    pub(crate) fn words(&self) -> Vec<String> {
        match self {
            Self::Text(text) => shlex::split(text).unwrap_or_default(),
            Self::Words(words) => words.clone(),
        }
    }
}

/// With all three streams piped, in a process group of its own.
pub(crate) fn command(words: &[impl AsRef<OsStr>]) -> Command {
    let mut command = Command::new(&words[0]);
    // Python would otherwise hold its answers back.
    command.args(&words[1..]).env("PYTHONUNBUFFERED", "1");
    for name in WITHHELD {
        command.env_remove(name);
    }
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    #[cfg(unix)]
    std::os::unix::process::CommandExt::process_group(&mut command, 0);
    command
}

/// A line that a program printed, made fit for a terminal.
pub(crate) fn shown(line: &[u8]) -> String {
    let bytes = line.trim_ascii_end();
    decode(bytes).map_or_else(|_| bytes.escape_ascii().to_string(), |text| printable(&text))
}

/// Passes a program's standard error on, and gives its last line: a traceback ends with the error.
pub(crate) async fn relay(errors: ChildStderr) -> String {
    let mut errors = BufReader::new(errors);
    let mut line = Vec::new();
    let mut last = String::new();
    while let Ok(1..) = (&mut errors).take(MAX_LINE_BYTES).read_until(b'\n', &mut line).await {
        let text = shown(&line);
        io::stderr().write_all(format!("{text}\n").as_bytes()).ok();
        if !text.is_empty() {
            last = text.trim_start().into();
        }
        line.clear();
    }
    last
}

/// How a program ended that has closed its output. `last_words` is its [`relay`].
pub(crate) async fn ending(child: &mut Child, last_words: &mut JoinHandle<String>) -> String {
    let status = child.wait().await;
    let status = status.map_or_else(|error| error.to_string(), |status| status.to_string());
    // Something that it started may hold the pipe open.
    match timeout(Duration::from_secs(1), last_words).await {
        Ok(Ok(said)) if !said.is_empty() => {
            format!("ended without an answer ({status}): {said:.300}")
        }
        _ => format!("ended without an answer ({status})"),
    }
}
