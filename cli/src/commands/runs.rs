//! `rollcage runs`: the runs that one Redis holds.

use std::time::Duration;

use anyhow::Result;
use indicatif::HumanDuration;
use rollcage_rollout_server::{StoredRun, Weights, list_runs, remove_run};
use rollcage_storage::Location;
use serde_json::json;

use crate::terminal::Terminal;

#[derive(clap::Args)]
pub(crate) struct Redis {
    /// As for rollout-server
    #[arg(long, value_name = "URL", env = "ROLLCAGE_REDIS", hide_env_values = true)]
    redis: String,
}

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Show each run, with its step and the place of its published weights
    List(Redis),
    /// Remove a run's queue and published weights. Its own folder and its checkpoints stay
    Rm {
        /// Its --namespace
        name: String,
        #[command(flatten)]
        redis: Redis,
        /// The --weights or --data of its servers, as this machine sees it [default: what its last server had]
        #[arg(long, value_name = "URL", env = "ROLLCAGE_WEIGHTS")]
        weights: Option<Location>,
        /// Leave the weights, as when they are out of reach or gone already
        #[arg(long)]
        keep_weights: bool,
    },
}

fn line(run: &StoredRun, width: usize) -> String {
    let idle = HumanDuration(Duration::from_secs(run.idle_seconds));
    let state = match run {
        StoredRun { is_half_removed: true, .. } => "half removed".into(),
        StoredRun { is_live: true, .. } => "live".into(),
        StoredRun { is_complete: true, .. } => format!("complete, {idle} ago"),
        _ => format!("stopped, {idle} ago"),
    };
    let step = run.step.map_or("no step".into(), |step| format!("step {step}"));
    format!(
        "{:width$}  {state:<26}  {step:<11}  {}",
        run.name,
        run.weights.as_deref().unwrap_or_default()
    )
}

impl Command {
    pub(crate) async fn run(self, terminal: &Terminal) -> Result<()> {
        match self {
            Self::List(Redis { redis }) => {
                let runs = list_runs(&redis)?;
                if runs.is_empty() {
                    tracing::info!("this Redis holds no run");
                }
                let width = runs.iter().map(|run| run.name.len()).max().unwrap_or(0);
                runs.iter().for_each(|run| terminal.say(line(run, width), json!(run)));
            }
            Self::Rm { name, redis: Redis { redis }, weights, keep_weights } => {
                let weights = if keep_weights { Weights::Kept } else { Weights::Removed(weights) };
                let place =
                    remove_run(&redis, &name, weights).await?.map(|place| place.to_string());
                let also = place
                    .as_ref()
                    .map(|place| format!(", and its weights in {place}"))
                    .unwrap_or_default();
                terminal.say(
                    format!("Removed the run {name}{also}."),
                    json!({"removed": name, "weights": place}),
                );
            }
        }
        Ok(())
    }
}
