//! Starting the binary, and reading what it leaves behind.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::thread::sleep;
use std::time::{Duration, Instant};

use rollcage_proto::v1::inference_client::InferenceClient;
use rollcage_proto::v1::prompt::Kind;
use rollcage_proto::v1::*;
use rollcage_transport::client::Channel;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tempfile::TempDir;
use tonic::Status;

/// Only a hang takes this long.
const DEADLINE: Duration = Duration::from_secs(1200);
pub(crate) const ANY_PORT: &str = "127.0.0.1:0";
pub(crate) const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

pub(crate) fn from_test_script(variable: &str) -> PathBuf {
    std::env::var_os(variable).expect("run the tests with scripts/test").into()
}

pub(crate) fn tiny_model(name: &str) -> String {
    from_test_script("TEST_MODELS").join(name).display().to_string()
}

pub(crate) fn parse<T: DeserializeOwned>(value: &Value) -> T {
    serde_json::from_value(value.clone()).unwrap()
}

pub(crate) fn read_json(path: impl AsRef<Path>) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

pub(crate) fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

pub(crate) fn wait_until<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = check() {
            return found;
        }
        assert!(start.elapsed() < DEADLINE, "gave up waiting for {what}");
        sleep(Duration::from_millis(5));
    }
}

pub(crate) fn max_difference(a: &[f32], b: &[f32]) -> f32 {
    assert!(a.len() == b.len() && !a.is_empty());
    a.iter().zip(b).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp).unwrap()
}

/// Killed when dropped.
pub(crate) struct Process {
    child: Child,
    output: TempDir,
}

impl Drop for Process {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

impl Process {
    pub(crate) fn stdout(&self) -> String {
        fs::read_to_string(self.output.path().join("out")).unwrap()
    }

    pub(crate) fn stderr(&self) -> String {
        fs::read_to_string(self.output.path().join("err")).unwrap()
    }

    pub(crate) fn signal(&self, name: &str) {
        let kill = format!("kill -{name} {}", self.child.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }

    /// SIGKILL, as soon as it says `marker`.
    pub(crate) fn kill_at(mut self, marker: &str) {
        self.says(marker);
        self.signal("KILL");
        assert_eq!(self.exit().code(), None, "it ended before it was killed at `{marker}`");
    }

    pub(crate) fn id(&self) -> u32 {
        self.child.id()
    }

    pub(crate) fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    pub(crate) fn exit(&mut self) -> ExitStatus {
        wait_until("a process to end", || self.child.try_wait().unwrap())
    }

    pub(crate) fn succeeds(mut self) -> Self {
        assert!(self.exit().success(), "{}", self.stderr());
        self
    }

    /// Asserts status 1 and one line of error that holds all of `expected`.
    pub(crate) fn fails_with(mut self, expected: &[&str]) -> Self {
        assert_eq!(self.exit().code(), Some(1), "{}", self.stderr());
        let stderr = self.stderr();
        let last = stderr.lines().last().unwrap();
        assert!(
            last.starts_with("error: ") && expected.iter().all(|part| last.contains(part)),
            "{stderr}"
        );
        self
    }

    /// Waits for its end, so that a server that should have refused to start fails the test at once.
    pub(crate) fn never_says(mut self, marker: &str) -> Self {
        wait_until("a process to end", || {
            assert!(!(self.stdout() + &self.stderr()).contains(marker), "{}", self.stderr());
            self.has_ended().then_some(())
        });
        self
    }

    /// Waits for a line with `marker`, and returns the rest of it.
    pub(crate) fn says(&mut self, marker: &str) -> String {
        wait_until(marker, || {
            let (ended, all) = (self.child.try_wait().unwrap(), self.stdout() + &self.stderr());
            let line = all
                .split_inclusive('\n')
                .find_map(|line| line.strip_suffix('\n')?.split_once(marker));
            assert!(
                line.is_some() || ended.is_none(),
                "it ended without saying `{marker}`:\n{all}"
            );
            line.map(|(_, rest)| rest.to_owned())
        })
    }

    pub(crate) fn grpc_address(&mut self) -> String {
        self.says("gRPC at http://").split(',').next().unwrap().to_owned()
    }
}

/// A working directory with `tiny.toml`: a mix of two environments on a tiny model.
pub(crate) struct Workspace(TempDir);

impl Workspace {
    pub(crate) fn new() -> Self {
        let workspace = Self(tempfile::tempdir().unwrap());
        let row = |n| {
            format!(
                r#"{{"prompt": "q{n}", "chosen": "yes", "rejected": "no", "subset": "s{}"}}"#,
                n % 2
            )
        };
        workspace.write("items.jsonl", &Vec::from_iter((0..10).map(row)).join("\n"));
        workspace.write("held.jsonl", &Vec::from_iter((10..20).map(row)).join("\n"));
        let recipe = format!(
            r#"
            model.name = {:?}
            train = {{ steps = 6, batch_size = 16, max_staleness = 0, checkpoint_every = 4 }}
            optimizer.learning_rate = 1e-3

            [envs.judge]
            type = "pairwise_judgement"
            train_dataset = "items.jsonl"
            eval_dataset = "held.jsonl"
            custom_system_prompt = "Pick."
            num_choices = 2
            verdict_only = true
            group_size = 4
            rollout_temperature = 3.0
            steps_per_eval = 3

            [envs.synthetic]
            group_size = 4
            prompt_words = 12
            train_max_tokens = 40
            "#,
            tiny_model("qwen3")
        );
        workspace.write("tiny.toml", &recipe);
        workspace
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub(crate) fn write(&self, name: &str, text: &str) {
        fs::write(self.path(name), text).unwrap();
    }

    pub(crate) fn text(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// `rollcage`, with arguments that hold no spaces.
    pub(crate) fn rollcage(&self, line: &str) -> Process {
        self.start(&Vec::from_iter(line.split_whitespace()))
    }

    pub(crate) fn start(&self, args: &[&str]) -> Process {
        self.start_with(args, &[])
    }

    pub(crate) fn start_with(&self, args: &[&str], variables: &[(&str, &str)]) -> Process {
        self.spawn(env!("CARGO_BIN_EXE_rollcage"), args, variables)
    }

    pub(crate) fn envctl(&self, args: &[&str]) -> Process {
        self.envctl_with(args, &[])
    }

    pub(crate) fn envctl_with(&self, args: &[&str], variables: &[(&str, &str)]) -> Process {
        self.spawn(env!("CARGO_BIN_EXE_envctl"), args, variables)
    }

    fn spawn(&self, program: &str, args: &[&str], variables: &[(&str, &str)]) -> Process {
        self.launch(Command::new(program).args(args).envs(variables.iter().copied()))
    }

    /// `rollcage run tiny.toml`
    pub(crate) fn run(&self, out: &str, sets: &[&str]) -> Process {
        let sets = sets.iter().flat_map(|set| ["--set", set]);
        self.start(&Vec::from_iter(["run", "tiny.toml", "--out", out].into_iter().chain(sets)))
    }

    pub(crate) fn rollout_server(&self, grpc: &str) -> Process {
        self.start(&[
            "rollout-server",
            "--grpc",
            grpc,
            "--http",
            ANY_PORT,
            "--data",
            "queue",
            "--silence-seconds",
            "10",
        ])
    }

    pub(crate) fn worker(&self, model: &str, more: &[&str]) -> Process {
        self.start(
            &[
                &["inference-worker", "--grpc", ANY_PORT, "--http", ANY_PORT, "--model", model],
                more,
            ]
            .concat(),
        )
    }

    pub(crate) fn launch(&self, command: &mut Command) -> Process {
        let output = tempfile::tempdir().unwrap();
        let [out, err] = ["out", "err"].map(|name| File::create(output.path().join(name)).unwrap());
        let child = command.current_dir(&self.0).stdout(out).stderr(err).spawn();
        Process { child: child.unwrap_or_else(|error| panic!("{command:?}: {error}")), output }
    }

    pub(crate) fn status(&self, server: &str) -> Value {
        json_lines(&self.start(&["status", "--server", server, "--json"]).succeeds().stdout())
            .remove(0)
    }

    pub(crate) fn rows(&self, name: &str) -> Vec<Value> {
        json_lines(&fs::read_to_string(self.path(name)).unwrap())
    }

    pub(crate) fn write_rows(&self, name: &str, rows: impl IntoIterator<Item = Value>) {
        self.write(name, &String::from_iter(rows.into_iter().map(|row| format!("{row}\n"))));
    }

    /// A rollout server's address, and the server with a worker and a host.
    pub(crate) fn cluster(&self, model: &str) -> (String, [Process; 3]) {
        let mut server = self.rollout_server(ANY_PORT);
        let address = server.grpc_address();
        let others = (
            self.worker(model, &["--server", &address]),
            self.start(&["env-host", "--server", &address]),
        );
        (address, [server, others.0, others.1])
    }

    /// From transformers: each case's prompt ids, and its log-probabilities without and with `adapter`.
    pub(crate) fn ask_peft(&self, model: &str, adapter: &str, cases: &[Value]) -> Vec<Value> {
        parse(&self.ask_peft_about_each(&[[model, adapter]], cases)[0])
    }

    /// The same for several models, each with its adapter or `-`. Python takes seconds to start.
    pub(crate) fn ask_peft_about_each(&self, models: &[[&str; 2]], cases: &[Value]) -> Vec<Value> {
        self.write("cases.json", &Value::from(cases).to_string());
        let mut python = Command::new(from_test_script("TEST_PYTHON"));
        python.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/peft_logprobs.py"));
        for model in models {
            python.args(model).arg("cases.json");
        }
        json_lines(&self.launch(&mut python).succeeds().stdout())
    }

    /// Without the timings.
    pub(crate) fn metrics(&self, out: &str) -> Vec<Value> {
        let mut rows = self.rows(&format!("{out}/metrics.jsonl"));
        rows.iter_mut()
            .for_each(|row| row.as_object_mut().unwrap().retain(|name, _| !name.contains("time/")));
        rows
    }

    /// One metric, from the rows that have it.
    pub(crate) fn series(&self, out: &str, name: &str) -> Vec<f64> {
        self.metrics(out).iter().filter_map(|row| row[name].as_f64()).collect()
    }

    /// Digests of what a run leaves that has to repeat.
    pub(crate) fn outcome(&self, out: &str) -> [String; 4] {
        let read = |file| fs::read(self.path(out).join(file)).unwrap();
        let metrics = Value::from(self.metrics(out)).to_string().into_bytes();
        [
            read("adapter/adapter_model.safetensors"),
            read("samples/train.jsonl"),
            read("samples/eval.jsonl"),
            metrics,
        ]
        .map(|bytes| rollcage_proto::weights::digest(&bytes))
    }

    /// A copy of a tiny model, with its adapter, for a test to damage or change.
    pub(crate) fn copy_model(&self, name: &str) -> String {
        assert!(
            Command::new("cp")
                .args(["-R", &tiny_model(name), "model"])
                .current_dir(&self.0)
                .status()
                .unwrap()
                .success()
        );
        self.path("model").display().to_string()
    }

    pub(crate) fn edit_json(&self, name: &str, edit: impl FnOnce(&mut Value)) {
        let mut json = read_json(self.path(name));
        edit(&mut json);
        self.write(name, &json.to_string());
    }
}

/// A worker process and a client of it.
pub(crate) struct Sampler {
    pub(crate) client: InferenceClient<Channel>,
    pub(crate) process: Process,
}

pub(crate) fn ids(ids: &[u32]) -> Kind {
    Kind::Tokens(Tokens { ids: ids.into() })
}

pub(crate) fn chat(messages: &Value, reply_prefix: &str, kwargs: Value) -> Kind {
    let message = |m: &Value| ChatMessage {
        role: parse(&m["role"]),
        content: parse(&m["content"]),
        ..Default::default()
    };
    let messages = messages.as_array().unwrap().iter().map(message).collect();
    Kind::Chat(Chat {
        messages,
        reply_prefix: reply_prefix.into(),
        template_kwargs_json: kwargs.to_string(),
    })
}

/// Exactly `max_new_tokens` tokens.
pub(crate) fn sampling(temperature: f32, max_new_tokens: u32) -> Sampling {
    Sampling { temperature, max_new_tokens, ignore_stop_tokens: true, ..Default::default() }
}

pub(crate) fn request(prompt: Kind, sampling: Sampling, completions: u32) -> GenerateRequest {
    GenerateRequest {
        prompt: Some(Prompt { kind: Some(prompt) }),
        sampling: Some(sampling),
        completions,
        ..Default::default()
    }
}

pub(crate) fn trajectories(response: GenerateResponse) -> Vec<Trajectory> {
    response.completions.into_iter().flat_map(|completion| completion.trajectory).collect()
}

impl Sampler {
    pub(crate) fn new(mut process: Process) -> Self {
        Self { client: rollcage_proto::client::worker(&process.grpc_address()).unwrap(), process }
    }

    pub(crate) async fn generate(
        &self,
        request: GenerateRequest,
    ) -> Result<GenerateResponse, Status> {
        Ok(self.client.clone().generate(request).await?.into_inner())
    }

    pub(crate) async fn score_with(
        &self,
        prompt: Kind,
        continuations: &[Vec<u32>],
        rest: ScoreRequest,
    ) -> Result<ScoreResponse, Status> {
        let continuations = continuations.iter().map(|ids| Tokens { ids: ids.clone() }).collect();
        let request =
            ScoreRequest { prompt: Some(Prompt { kind: Some(prompt) }), continuations, ..rest };
        Ok(self.client.clone().score(request).await?.into_inner())
    }

    /// The prompt's ids, and all the log-probabilities in one list.
    pub(crate) async fn score(
        &self,
        prompt: Kind,
        continuations: &[Vec<u32>],
    ) -> (Vec<u32>, Vec<f32>) {
        let response =
            self.score_with(prompt, continuations, ScoreRequest::default()).await.unwrap();
        (
            response.prompt,
            response.continuations.into_iter().flat_map(|logprobs| logprobs.values).collect(),
        )
    }
}
