//! The arguments of the long-lived roles.

use std::net::SocketAddr;
use std::num::{NonZeroU16, NonZeroU32};
use std::path::PathBuf;

use clap::builder::{BoolishValueParser, NonEmptyStringValueParser};
use rollcage_model::Device;
use rollcage_rollout_server::QueueSettings;
use rollcage_storage::Location;

use super::{ATROPOS_ADDRESS, GROUPS_PER_WORKER, OPENAI_ADDRESS, Overrides, Server};

#[derive(clap::Args)]
pub(crate) struct Monitor {
    /// Where to serve GET /health and GET /metrics
    #[arg(long, value_name = "ADDR", env = "ROLLCAGE_HTTP")]
    pub(crate) http: Option<SocketAddr>,
}

#[derive(clap::Args)]
pub(crate) struct Drain {
    /// After SIGTERM, take no new work, and go on with what is in hand for up to this long
    #[arg(long, value_name = "SECONDS", env = "ROLLCAGE_DRAIN_SECONDS", default_value_t = 0)]
    pub(crate) drain_seconds: u32,
}

#[derive(clap::Args)]
pub(crate) struct RolloutServer {
    /// Where to serve gRPC
    #[arg(long, value_name = "ADDR", env = "ROLLCAGE_GRPC", default_value = "127.0.0.1:50051")]
    pub(crate) grpc: SocketAddr,
    /// Where to serve the Atropos routes, the dashboard, GET /health and GET /metrics
    #[arg(long, value_name = "ADDR", env = "ROLLCAGE_HTTP", default_value = ATROPOS_ADDRESS)]
    pub(crate) http: SocketAddr,
    /// The folder that holds the queue, without --redis, and the weights, without --weights
    #[arg(long, value_name = "DIR", env = "ROLLCAGE_DATA", default_value = "rollcage-queue")]
    pub(crate) data: PathBuf,
    /// Keep the weights in this folder, or in s3://BUCKET/PREFIX
    #[arg(long, value_name = "URL", env = "ROLLCAGE_WEIGHTS")]
    pub(crate) weights: Option<Location>,
    /// A run's folder, or a folder of them, to show on the dashboard
    #[arg(long, value_name = "DIR", env = "ROLLCAGE_RUNS")]
    pub(crate) runs: Vec<PathBuf>,
    /// Keep the queue in Redis: redis://, rediss:// or redis+sentinel://HOSTS/MASTER
    #[arg(long, value_name = "URL", env = "ROLLCAGE_REDIS", hide_env_values = true)]
    pub(crate) redis: Option<String>,
    /// The run's name in Redis, which may hold many [default: default]
    #[arg(long, value_name = "NAME", env = "ROLLCAGE_NAMESPACE", requires = "redis")]
    pub(crate) namespace: Option<String>,
    /// Use a Redis that could lose acknowledged groups: one that does not persist, may evict, hides its settings, or under Sentinel has no replica
    #[arg(long, env = "ROLLCAGE_ACCEPT_REDIS_RISK", value_parser = BoolishValueParser::new())]
    pub(crate) accept_redis_risk: bool,
    /// Room for the batches that no checkpoint contains yet
    #[arg(long, env = "ROLLCAGE_BUDGET_MIB", default_value_t = QueueSettings::default().budget_mib)]
    pub(crate) budget_mib: NonZeroU32,
    /// The longest that one rollout may take
    #[arg(long, env = "ROLLCAGE_ROLLOUT_TIMEOUT_SECONDS", default_value_t = QueueSettings::default().rollout_timeout_seconds)]
    pub(crate) rollout_timeout_seconds: NonZeroU32,
    /// A host, a worker or an environment that is silent for this long is taken for dead
    #[arg(long, env = "ROLLCAGE_SILENCE_SECONDS", default_value_t = QueueSettings::default().silence_seconds)]
    pub(crate) silence_seconds: NonZeroU32,
    #[command(flatten)]
    pub(crate) drain: Drain,
}

#[derive(clap::Args)]
pub(crate) struct InferenceWorker {
    /// A name on the Hugging Face hub, or the folder of a model, an adapter or a run
    #[arg(long, env = "ROLLCAGE_MODEL", required_unless_present = "recipe")]
    pub(crate) model: Option<String>,
    /// Serve this recipe's model, in place of --model
    #[arg(long)]
    pub(crate) recipe: Option<String>,
    #[command(flatten)]
    pub(crate) overrides: Overrides,
    /// auto, cpu, cuda, cuda:N or wgpu
    #[arg(long, env = "ROLLCAGE_DEVICE", default_value = "auto")]
    pub(crate) device: Device,
    /// A PEFT adapter to serve until the trainer publishes weights
    #[arg(long, value_name = "DIR", env = "ROLLCAGE_ADAPTER")]
    pub(crate) adapter: Option<PathBuf>,
    /// A Jinja file, or `plain` [default: the one that the adapter was trained with, or else the model's]
    #[arg(long, value_name = "FILE", env = "ROLLCAGE_CHAT_TEMPLATE")]
    pub(crate) chat_template: Option<String>,
    /// `nf4` shrinks the frozen weights as they load, and `none` does not [default: as the adapter was trained]
    #[arg(long, value_name = "HOW", env = "ROLLCAGE_QUANTIZE")]
    pub(crate) quantize: Option<rollcage_model::Quantize>,
    /// Where to serve gRPC
    #[arg(long, value_name = "ADDR", env = "ROLLCAGE_GRPC", default_value = "127.0.0.1:50052")]
    pub(crate) grpc: SocketAddr,
    /// Where to serve the OpenAI-style routes, GET /health and GET /metrics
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
    /// Where environment hosts reach this worker: a URL, or a host or IP address [default: the --grpc address; for 0.0.0.0, the one that leads to --server]
    #[arg(long, value_name = "ADDRESS", env = "ROLLCAGE_ADVERTISE")]
    pub(crate) advertise: Option<String>,
    /// Memory for keys and values; work that does not fit waits its turn [default: by the free memory]
    #[arg(long, env = "ROLLCAGE_KV_CACHE_MIB")]
    pub(crate) kv_cache_mib: Option<NonZeroU32>,
    /// The most tokens in one pass through the model [default: by the free memory]
    #[arg(long, env = "ROLLCAGE_BATCH_TOKENS")]
    pub(crate) batch_tokens: Option<NonZeroU32>,
    /// In a run that trains every weight, keep the untrained ones too, for the default judge [default: if --recipe uses them]
    #[arg(long, value_name = "BOOL", env = "ROLLCAGE_KEEP_UNTRAINED", value_parser = BoolishValueParser::new(), num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub(crate) keep_untrained: Option<bool>,
    #[command(flatten)]
    pub(crate) drain: Drain,
}

#[derive(clap::Args)]
pub(crate) struct EnvHost {
    #[command(flatten)]
    pub(crate) server: Server,
    /// Rollouts in flight for each inference worker
    #[arg(long, env = "ROLLCAGE_GROUPS_PER_WORKER", default_value_t = GROUPS_PER_WORKER)]
    pub(crate) groups_per_worker: NonZeroU16,
    /// Registered environments may name files only under these folders [default: anywhere]
    #[arg(long, value_name = "DIR", env = "ROLLCAGE_DATA_ROOT", value_delimiter = ',')]
    pub(crate) data_root: Vec<PathBuf>,
    #[command(flatten)]
    pub(crate) monitor: Monitor,
    #[command(flatten)]
    pub(crate) drain: Drain,
}
