//! The arguments of `run` and `trainer`.

use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::str::FromStr;

use clap::builder::BoolishValueParser;
use rollcage_model::Device;
use rollcage_storage::Location;

use super::{Monitor, RecipeChoice, Server};

#[derive(clap::Args)]
pub(crate) struct Run {
    #[command(flatten)]
    pub(crate) recipe: RecipeChoice,
    /// The run's folder [default: runs/<recipe name>]
    #[arg(long, value_name = "DIR", env = "ROLLCAGE_OUT")]
    pub(crate) out: Option<PathBuf>,
    /// Keep checkpoints in this folder, or in s3://BUCKET/PREFIX [default: checkpoints/ in the run's folder]
    #[arg(long, value_name = "URL", env = "ROLLCAGE_CHECKPOINTS")]
    pub(crate) checkpoints: Option<Location>,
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
    /// Begin with the weights of another run, such as RUN@STEP or RUN@best
    #[arg(long, value_name = "RUN@STEP", env = "ROLLCAGE_FROM")]
    pub(crate) from: Option<PathBuf>,
    /// Check the recipe, the data, the chat template and memory, and train nothing
    #[arg(long, env = "ROLLCAGE_DRY_RUN", value_parser = BoolishValueParser::new())]
    pub(crate) dry_run: bool,
    /// Sample in one supervised process for each of these devices, such as cuda:0-3
    #[arg(long, value_name = "LIST", env = "ROLLCAGE_WORKER_DEVICES", help_heading = SEVERAL)]
    pub(crate) worker_devices: Option<Devices>,
    #[command(flatten)]
    pub(crate) ranks: RankOptions,
}

const SEVERAL: &str = "Several devices";

#[derive(clap::Args)]
pub(crate) struct RankOptions {
    /// Train with one rank on each of these devices, such as cuda:4-7
    #[arg(long, value_name = "LIST", env = "ROLLCAGE_TRAINER_DEVICES", help_heading = SEVERAL)]
    pub(crate) trainer_devices: Option<Devices>,
    /// What sums the ranks' gradients [default: nccl on CUDA, else mpi under mpirun, else grpc]
    #[arg(long, env = "ROLLCAGE_COLLECTIVE", help_heading = SEVERAL)]
    pub(crate) collective: Option<CollectiveName>,
    /// A rank that is silent for this long ends them all
    #[arg(long, value_name = "N", env = "ROLLCAGE_RANK_TIMEOUT_SECONDS", default_value = "60", help_heading = SEVERAL)]
    pub(crate) rank_timeout_seconds: NonZeroU32,
    /// How long the ranks wait for each other at the start
    #[arg(long, value_name = "N", env = "ROLLCAGE_JOIN_TIMEOUT_SECONDS", default_value = "900", help_heading = SEVERAL)]
    pub(crate) join_timeout_seconds: NonZeroU32,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub(crate) enum CollectiveName {
    Nccl,
    Mpi,
    Grpc,
}

/// Never empty.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Devices(pub(crate) Vec<Device>);

impl FromStr for Devices {
    type Err = String;

    /// A bare number is a GPU's, as in `CUDA_VISIBLE_DEVICES`.
    fn from_str(list: &str) -> Result<Self, String> {
        let mut devices = Vec::new();
        for item in list.split(',').map(str::trim) {
            let numbers = item.strip_prefix("cuda:").unwrap_or(item);
            let (first, last) = numbers.split_once('-').unwrap_or((numbers, numbers));
            match (first.parse::<u8>(), last.parse::<u8>(), item.parse()) {
                (Ok(first), Ok(last), _) if first <= last => {
                    devices.extend((first..=last).map(|number| Device::Cuda(number.into())))
                }
                (.., Ok(device)) => devices.push(device),
                _ => {
                    return Err(format!(
                        "`{item}` is no device; write a list such as cuda:0-3,6 or cpu,cpu"
                    ));
                }
            }
        }
        Ok(Self(devices))
    }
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
pub(crate) struct Trainer {
    #[command(flatten)]
    pub(crate) run: Run,
    #[command(flatten)]
    pub(crate) server: Server,
    #[command(flatten)]
    pub(crate) monitor: Monitor,
    #[command(flatten)]
    pub(crate) ranks: RankOptions,
    /// The `rollcage run` that started this holds the run's folder
    #[arg(long, hide = true)]
    pub(crate) supervised: bool,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn device_lists_take_ranges_and_bare_numbers() {
        assert_eq!(
            "cuda:0-2, 5,6-7".parse(),
            Ok(Devices([0, 1, 2, 5, 6, 7].map(Device::Cuda).into()))
        );
        assert_eq!("cpu,cpu".parse(), Ok(Devices(vec![Device::Cpu; 2])));
        for list in ["", "cuda:3-1", "cuda:0-", "cpu,,cpu", "gpu0", "0-99999"] {
            assert!(list.parse::<Devices>().unwrap_err().contains("is no device"), "{list}");
        }
    }
}
