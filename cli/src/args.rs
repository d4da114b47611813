//! The command line.

use std::net::SocketAddr;
use std::num::{NonZeroU16, NonZeroU32};
use std::path::PathBuf;

use clap::builder::{BoolishValueParser, NonEmptyStringValueParser};
use clap::{Parser, Subcommand, ValueEnum};
use rollcage_inference_worker::WorkerSettings;
use rollcage_rollout_server::QueueSettings;

pub(crate) const ATROPOS_ADDRESS: &str = "127.0.0.1:8000";
pub(crate) const OPENAI_ADDRESS: &str = "127.0.0.1:9001";
pub(crate) const GROUPS_PER_WORKER: NonZeroU16 = NonZeroU16::new(32).unwrap();

/// Reinforcement-learning post-training for language models.
#[derive(Parser)]
#[command(name = "rollcage", version)]
pub(crate) struct Args {
    #[command(subcommand)]
    pub(crate) command: Command,
    #[command(flatten)]
    pub(crate) output: Output,
    /// Compute threads [default: one for each core]
    #[arg(long, global = true, env = "ROLLCAGE_THREADS")]
    pub(crate) threads: Option<NonZeroU16>,
    /// Vector instructions: avx512, avx2, neon or portable [default: the best available]
    #[arg(long, global = true, env = "ROLLCAGE_SIMD")]
    pub(crate) simd: Option<String>,
}

#[derive(clap::Args)]
pub(crate) struct Output {
    /// Print JSON alone on standard output, one object a line
    #[arg(long, global = true, env = "ROLLCAGE_JSON", value_parser = BoolishValueParser::new())]
    pub(crate) json: bool,
    /// Log level, or a tracing filter
    #[arg(long, global = true, env = "ROLLCAGE_LOG", default_value = "warn,rollcage=info")]
    pub(crate) log: String,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Run the whole training loop in this process; run it again to resume
    Run(WholeLoop),
    /// Evaluate the base model, or an adapter, on a recipe's held-out items
    Eval(Eval),
    /// Search for proofs of a recipe's held-out problems, or else of its training ones, and train nothing
    Search(Eval),
    /// Keep the queue of scored groups and the published weights
    RolloutServer(RolloutServer),
    /// Sample from a model, following the trainer's weights
    InferenceWorker(InferenceWorker),
    /// Run the environments that are registered on a rollout server
    EnvHost(EnvHost),
    /// Train on the groups in a rollout server's queue
    Trainer(Trainer),
    /// Show a rollout server's roles, versions and counts
    Status(Server),
    /// Time training steps on a reference workload
    Bench(Bench),
    /// Check this machine, and every kernel against its plain reference
    Doctor(Doctor),
    /// Run a program with no network, no files but its own, and limits on what it uses
    Sandbox(crate::commands::sandbox::Args),
}

#[derive(clap::Args)]
pub(crate) struct Overrides {
    /// Change one key of the recipe; an empty VALUE restores its default [env: ROLLCAGE_SET, one a line]
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
}

impl Overrides {
    /// Those from the environment come first, so the command line wins.
    pub(crate) fn all(&self) -> Vec<String> {
        let inherited = std::env::var("ROLLCAGE_SET").unwrap_or_default();
        inherited
            .lines()
            .filter(|line| !line.trim().is_empty())
            .map(str::to_owned)
            .chain(self.set.clone())
            .collect()
    }
}

#[derive(clap::Args)]
pub(crate) struct RecipeChoice {
    /// A TOML file, or a built-in recipe such as `quickstart`
    #[arg(env = "ROLLCAGE_RECIPE")]
    pub(crate) recipe: String,
    #[command(flatten)]
    pub(crate) overrides: Overrides,
}

#[derive(clap::Args)]
pub(crate) struct Run {
    #[command(flatten)]
    pub(crate) recipe: RecipeChoice,
    /// The run's folder [default: runs/<recipe name>]
    #[arg(long, value_name = "DIR", env = "ROLLCAGE_OUT")]
    pub(crate) out: Option<PathBuf>,
    /// If the queue is empty, go on from the folder's newest checkpoint
    #[arg(long, env = "ROLLCAGE_RESTORE", value_parser = BoolishValueParser::new())]
    pub(crate) restore: bool,
}

#[derive(clap::Args)]
pub(crate) struct WholeLoop {
    #[command(flatten)]
    pub(crate) run: Run,
    #[command(flatten)]
    pub(crate) ports: Ports,
}

#[derive(Clone, Copy, Default, clap::Args)]
pub(crate) struct Ports {
    /// Where `envctl` and `rollcage status` reach the run [default: any free port]
    #[arg(long, value_name = "ADDR", env = "ROLLCAGE_GRPC")]
    pub(crate) grpc: Option<SocketAddr>,
    /// Where Atropos environments push [default: 127.0.0.1:8000 if the recipe has any]
    #[arg(long, value_name = "ADDR", env = "ROLLCAGE_HTTP")]
    pub(crate) http: Option<SocketAddr>,
    /// Where Atropos environments sample [default: 127.0.0.1:9001 if the recipe has any]
    #[arg(long, value_name = "ADDR", env = "ROLLCAGE_WORKER_HTTP")]
    pub(crate) worker_http: Option<SocketAddr>,
}

#[derive(clap::Args)]
pub(crate) struct Server {
    /// The rollout server's gRPC address
    #[arg(
        long,
        value_name = "URL",
        env = "ROLLCAGE_SERVER",
        default_value = "http://127.0.0.1:50051"
    )]
    pub(crate) server: String,
}

#[derive(clap::Args)]
pub(crate) struct Trainer {
    #[command(flatten)]
    pub(crate) run: Run,
    #[command(flatten)]
    pub(crate) server: Server,
}

#[derive(clap::Args)]
pub(crate) struct Eval {
    #[command(flatten)]
    pub(crate) recipe: RecipeChoice,
    /// A PEFT adapter, such as a run's adapter/
    #[arg(long, value_name = "DIR", env = "ROLLCAGE_ADAPTER")]
    pub(crate) adapter: Option<PathBuf>,
    /// An empty folder for the samples and the metrics
    #[arg(long, value_name = "DIR")]
    pub(crate) out: Option<PathBuf>,
}

#[derive(clap::Args)]
pub(crate) struct RolloutServer {
    /// Where to serve gRPC
    #[arg(long, value_name = "ADDR", env = "ROLLCAGE_GRPC", default_value = "127.0.0.1:50051")]
    pub(crate) grpc: SocketAddr,
    /// Where to serve the Atropos routes and GET /health
    #[arg(long, value_name = "ADDR", env = "ROLLCAGE_HTTP", default_value = ATROPOS_ADDRESS)]
    pub(crate) http: SocketAddr,
    /// The folder that holds the weights and, without --redis, the queue
    #[arg(long, value_name = "DIR", env = "ROLLCAGE_DATA", default_value = "rollcage-queue")]
    pub(crate) data: PathBuf,
    /// Keep the queue in Redis: redis://, rediss:// or redis+sentinel://HOSTS/MASTER
    #[arg(long, value_name = "URL", env = "ROLLCAGE_REDIS", hide_env_values = true)]
    pub(crate) redis: Option<String>,
    /// The run's name in Redis, which may hold many [default: default]
    #[arg(long, value_name = "NAME", env = "ROLLCAGE_NAMESPACE", requires = "redis")]
    pub(crate) namespace: Option<String>,
    /// Room for the batches that no checkpoint contains yet
    #[arg(long, env = "ROLLCAGE_BUDGET_MIB", default_value_t = QueueSettings::default().budget_mib)]
    pub(crate) budget_mib: NonZeroU32,
    /// The longest that one rollout may take
    #[arg(long, env = "ROLLCAGE_ROLLOUT_TIMEOUT_SECONDS", default_value_t = QueueSettings::default().rollout_timeout_seconds)]
    pub(crate) rollout_timeout_seconds: NonZeroU32,
    /// A host, a worker or an environment that is silent for this long is taken for dead
    #[arg(long, env = "ROLLCAGE_SILENCE_SECONDS", default_value_t = QueueSettings::default().silence_seconds)]
    pub(crate) silence_seconds: NonZeroU32,
}

#[derive(clap::Args)]
pub(crate) struct InferenceWorker {
    /// A name on the Hugging Face hub, or a folder
    #[arg(long, env = "ROLLCAGE_MODEL")]
    pub(crate) model: String,
    /// A PEFT adapter to serve until the trainer publishes weights
    #[arg(long, value_name = "DIR", env = "ROLLCAGE_ADAPTER")]
    pub(crate) adapter: Option<PathBuf>,
    /// Where to serve gRPC
    #[arg(long, value_name = "ADDR", env = "ROLLCAGE_GRPC", default_value = "127.0.0.1:50052")]
    pub(crate) grpc: SocketAddr,
    /// Where to serve the OpenAI-style routes and GET /health
    #[arg(long, value_name = "ADDR", env = "ROLLCAGE_HTTP", default_value = OPENAI_ADDRESS)]
    pub(crate) http: SocketAddr,
    /// The folder under which the LoRA routes may read adapters
    #[arg(long, value_name = "DIR", env = "ROLLCAGE_ADAPTER_ROOT", default_value = ".")]
    pub(crate) adapter_root: PathBuf,
    /// The rollout server to join and take weights from
    #[arg(long, value_name = "URL", env = "ROLLCAGE_SERVER")]
    pub(crate) server: Option<String>,
    /// Serve as a teacher, a target or a judge: keep these weights, whatever the trainer publishes
    #[arg(long, env = "ROLLCAGE_FROZEN", value_parser = BoolishValueParser::new())]
    pub(crate) frozen: bool,
    /// The frozen model as the recipe names it [default: MODEL, or MODEL+ADAPTER]
    #[arg(long, value_name = "NAME", env = "ROLLCAGE_POOL", requires = "frozen", value_parser = NonEmptyStringValueParser::new())]
    pub(crate) pool: Option<String>,
    /// Where environment hosts reach this worker [default: the --grpc address]
    #[arg(long, value_name = "URL", env = "ROLLCAGE_ADVERTISE")]
    pub(crate) advertise: Option<String>,
    /// Memory for keys and values; work that does not fit waits its turn
    #[arg(long, env = "ROLLCAGE_KV_CACHE_MIB", default_value_t = WorkerSettings::default().kv_cache_mib)]
    pub(crate) kv_cache_mib: NonZeroU32,
    /// The most tokens in one pass through the model
    #[arg(long, env = "ROLLCAGE_BATCH_TOKENS", default_value_t = WorkerSettings::default().batch_tokens)]
    pub(crate) batch_tokens: NonZeroU32,
}

#[derive(clap::Args)]
pub(crate) struct EnvHost {
    #[command(flatten)]
    pub(crate) server: Server,
    /// Rollouts in flight for each inference worker
    #[arg(long, env = "ROLLCAGE_GROUPS_PER_WORKER", default_value_t = GROUPS_PER_WORKER)]
    pub(crate) groups_per_worker: NonZeroU16,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Workload {
    /// 2 prompts of 384 tokens, each with 16 replies of 16
    Judge,
    /// 2 prompts of 64 tokens, each with 8 replies of 128
    Reason,
    /// The rollout server alone: groups for each second of its CPU time
    Queue,
}

#[derive(clap::Args)]
pub(crate) struct Bench {
    #[arg(env = "ROLLCAGE_WORKLOAD")]
    pub(crate) workload: Workload,
    #[command(flatten)]
    pub(crate) overrides: Overrides,
    /// For `queue`: use this Redis, and count its CPU time too
    #[arg(long, value_name = "URL", env = "ROLLCAGE_REDIS", hide_env_values = true)]
    pub(crate) redis: Option<String>,
    /// For `queue`: a Python that has atroposlib, whose server is then measured as well
    #[arg(long, value_name = "PROGRAM", env = "ROLLCAGE_ATROPOS_PYTHON")]
    pub(crate) atropos_python: Option<PathBuf>,
}

#[derive(clap::Args)]
pub(crate) struct Doctor {
    /// The device to check; both choices are the CPU
    #[arg(long, env = "ROLLCAGE_DEVICE", default_value = "auto", value_parser = ["auto", "cpu"])]
    device: String,
}
