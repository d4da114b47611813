//! The user's own reward: a long-lived program that answers each line of JSON with another.

use std::io::Write;
use std::num::NonZeroU16;
use std::process::Stdio;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStderr, ChildStdin, ChildStdout, Command};
use tokio::sync::Semaphore;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use crate::LoadError;
use crate::environment::messages_json;
use crate::options::{OptionsError, Reader, TIMEOUT_RULE, is_timeout, section};
use crate::sandbox::find_program;
use crate::tasks::{Attempt, Grade, Reward, RewardOptions};

const MAX_ANSWER_BYTES: u64 = 1 << 16;
/// The second is with a new process.
const ATTEMPTS: usize = 2;
/// A reward may run what the policy wrote, and has no use for the cluster's credentials.
const WITHHELD: [&str; 7] = [
    "ROLLCAGE_TOKEN",
    "ROLLCAGE_TOKEN_FILE",
    "ROLLCAGE_TLS_CERT",
    "ROLLCAGE_TLS_KEY",
    "ROLLCAGE_REDIS",
    "OTEL_EXPORTER_OTLP_HEADERS",
    "OTEL_EXPORTER_OTLP_TRACES_HEADERS",
];

#[derive(Clone, Debug, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(untagged, expecting = "it must be a string or a list of strings")]
enum CommandLine {
    Text(String),
    Words(Vec<String>),
}

section! {
    struct Options {
        /// The program and its arguments, as a list or a quoted string. No shell runs it
        command: Option<CommandLine> = None,
        /// Copies of the program that score side by side
        processes: NonZeroU16 = NonZeroU16::MIN,
        /// For one answer, the program's start included
        timeout_seconds: f64 = 60.0,
    }
}

impl Options {
    fn words(&self) -> Vec<String> {
        match &self.command {
            Some(CommandLine::Text(text)) => shlex::split(text).unwrap_or_default(),
            Some(CommandLine::Words(words)) => words.clone(),
            None => Vec::new(),
        }
    }
}

pub(crate) fn read(reader: &mut Reader) -> Result<Arc<dyn RewardOptions>, OptionsError> {
    let options: Options = reader.read()?;
    let rule =
        "name the program that scores, such as \"python3 reward.py\", with its quotes closed";
    reader.require("command", !options.words().is_empty(), rule);
    reader.require("timeout_seconds", is_timeout(options.timeout_seconds), TIMEOUT_RULE);
    Ok(Arc::new(options))
}

impl RewardOptions for Options {
    fn load(&self) -> Result<Box<dyn Reward>, LoadError> {
        let words = self.words();
        find_program(words[0].as_ref())?;
        Ok(Box::new(Pool {
            words,
            timeout: Duration::from_secs_f64(self.timeout_seconds),
            turns: Semaphore::new(self.processes.get().into()),
            idle: Mutex::default(),
        }))
    }

    fn columns(&self) -> Option<&[&str]> {
        None
    }
}

struct Pool {
    words: Vec<String>,
    timeout: Duration,
    turns: Semaphore,
    /// A process comes back only after a proper answer, so none is ever out of step.
    idle: Mutex<Vec<Process>>,
}

/// Killed when dropped, with what it started.
struct Process {
    child: Child,
    requests: ChildStdin,
    answers: BufReader<ChildStdout>,
    last_words: JoinHandle<String>,
}

/// Passes a program's standard error on, and gives its last line: a traceback ends with the error.
async fn relay(errors: ChildStderr) -> String {
    let (mut errors, mut line, mut last) = (BufReader::new(errors), Vec::new(), String::new());
    while let Ok(1..) = (&mut errors).take(MAX_ANSWER_BYTES).read_until(b'\n', &mut line).await {
        std::io::stderr().write_all(&line).ok();
        if !line.trim_ascii().is_empty() {
            last = String::from_utf8_lossy(line.trim_ascii()).replace(char::is_control, " ");
        }
        line.clear();
    }
    last
}

#[cfg(unix)]
impl Drop for Process {
    fn drop(&mut self) {
        use rustix::process::{Pid, Signal, kill_process_group};
        if let Some(group) = self.child.id().and_then(|id| Pid::from_raw(id as i32)) {
            kill_process_group(group, Signal::KILL).ok();
        }
    }
}

impl Process {
    fn start(words: &[String]) -> Result<Self, String> {
        let mut command = Command::new(&words[0]);
        // Python would otherwise hold its answers back.
        command.args(&words[1..]).env("PYTHONUNBUFFERED", "1");
        for name in WITHHELD {
            command.env_remove(name);
        }
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true);
        #[cfg(unix)]
        command.process_group(0);
        let mut child = command.spawn().map_err(|error| format!("cannot start: {error}"))?;
        let (requests, answers) =
            child.stdin.take().zip(child.stdout.take()).ok_or("has no pipes")?;
        let last_words = tokio::spawn(relay(child.stderr.take().ok_or("has no pipes")?));
        Ok(Self { child, requests, answers: BufReader::new(answers), last_words })
    }

    /// The inner error is the program's own refusal to score.
    async fn ask(&mut self, request: &str) -> Result<Result<Grade, String>, String> {
        let mut line = Vec::new();
        let mut answers = (&mut self.answers).take(MAX_ANSWER_BYTES);
        let sent = self.requests.write_all(request.as_bytes()).await;
        while sent.is_ok()
            && line.trim_ascii().is_empty()
            && matches!(answers.read_until(b'\n', &mut line).await, Ok(1..))
        {}
        if line.trim_ascii().is_empty() {
            let status = self.child.wait().await.map_err(|error| error.to_string())?;
            // Something that it started may hold the pipe open.
            let said = timeout(Duration::from_secs(1), &mut self.last_words)
                .await
                .ok()
                .and_then(Result::ok);
            let said = said.filter(|said| !said.is_empty()).map(|said| format!(": {said:.300}"));
            return Err(format!("ended without an answer ({status}){}", said.unwrap_or_default()));
        }
        let line = String::from_utf8_lossy(&line);
        let line = line.trim_start_matches('\u{feff}').trim();
        parse(line).ok_or_else(|| {
            format!("printed `{line:.100}`; print one line such as {{\"reward\": 1}} for each request, and all else to standard error")
        })
    }
}

fn parse(line: &str) -> Option<Result<Grade, String>> {
    let answer: Value = serde_json::from_str(line).ok()?;
    let number = |value: &Value| value.as_f64().or(value.as_bool().map(f64::from));
    if let Some(why) = answer["error"].as_str() {
        return Some(Err(why.into()));
    }
    let mut metrics = answer["metrics"].as_object().into_iter().flatten();
    let grade = Grade::new(number(&answer["reward"])?);
    metrics.try_fold(grade, |grade, (name, value)| Some(grade.with(name, number(value)?))).map(Ok)
}

impl Pool {
    async fn ask(&self, request: &str) -> Result<Result<Grade, String>, String> {
        let idle = || self.idle.lock().unwrap_or_else(PoisonError::into_inner);
        let waiting = idle().pop();
        let mut process = waiting.map_or_else(|| Process::start(&self.words), Ok)?;
        let answer = timeout(self.timeout, process.ask(request)).await.map_err(|_| {
            format!("gave no answer in {:?}; flush its output after each line, or raise timeout_seconds", self.timeout)
        })??;
        // A second line would be taken for the next reply's reward.
        if !process.answers.buffer().trim_ascii().is_empty() {
            return Err(
                "printed more than one line for a request; print all else to standard error".into(),
            );
        }
        idle().push(process);
        Ok(answer)
    }
}

#[tonic::async_trait]
impl Reward for Pool {
    async fn grade(&self, attempt: &Attempt<'_>) -> Result<Grade, String> {
        let Attempt { row, messages, reply, .. } = attempt;
        let request = json!({"item": row.to_item(), "completion": reply, "messages": messages_json(messages)});
        let (request, _turn) = (format!("{request}\n"), self.turns.acquire().await);
        let mut answer = self.ask(&request).await;
        for _ in 1..ATTEMPTS {
            if answer.is_err() {
                answer = self.ask(&request).await;
            }
        }
        answer
            .and_then(|answer| answer.map_err(|why| format!("gave no reward: {why}")))
            .map_err(|problem| format!("`{}` {problem}", self.words.join(" ")))
    }
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;
    use crate::testing::scores;

    const PROGRAM: &str =
        "import json, os, sys, time\nfor line in sys.stdin: exec(json.loads(line)['completion'])";

    async fn answers(mut options: Value, completions: &[&str]) -> Vec<Value> {
        options["command"] = json!(["python3", "-c", PROGRAM]);
        let item = json!({"Prompt": "$(q) `r`\n"});
        scores("command", options, &Vec::from_iter(completions.iter().map(|text| (&item, *text))))
            .await
    }

    #[tokio::test]
    async fn a_process_lives_on_and_sees_the_row_as_text() {
        let pid =
            "time.sleep(0.05); print(json.dumps({'reward': 1, 'metrics': {'pid': os.getpid()}}))";
        for processes in [1, 3] {
            let all = answers(json!({"processes": processes}), &[pid; 6]).await;
            let pids = std::collections::BTreeSet::from_iter(
                all.iter().map(|a| a["metrics"]["pid"].to_string()),
            );
            assert_eq!(pids.len(), processes);
        }
        let echo = "r = json.loads(line); print(json.dumps({'reward': r['item']['prompt'] == r['messages'][0]['content'] == '$(q) `r`\\n'}))";
        assert_eq!(answers(json!({}), &[echo]).await[0]["reward"], 1.0);
    }

    #[tokio::test]
    async fn a_fault_is_never_a_reward_and_the_next_reply_is_scored() {
        for (completion, timeout, expected) in [
            ("sys.exit(3)", 60, "ended without an answer (exit status: 3)"),
            ("print(0.5)", 60, "printed `0.5`"),
            ("print('{\"reward\": NaN}')", 60, "printed `"),
            ("print('{\"reward\": 1e300}')", 60, "too large"),
            ("print('{\"reward\": 0}\\n{\"reward\": 0}')", 60, "more than one line"),
            ("print('{\"error\": \"no key\"}')", 60, "gave no reward: no key"),
            ("time.sleep(30)", 3, "raise timeout_seconds"),
        ] {
            let all = answers(
                json!({"timeout_seconds": timeout}),
                &[completion, "print('{\"reward\": 2}')"],
            )
            .await;
            assert!(
                all[0]["reward"].is_null() && all[0]["error"].as_str().unwrap().contains(expected),
                "{}",
                all[0]
            );
            assert_eq!(all[1]["reward"], 2.0);
        }
    }
}
