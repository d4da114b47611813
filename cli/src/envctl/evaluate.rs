//! `envctl evaluate`: an evaluation now, between a run's usual ones.

use anyhow::{Result, bail, ensure};
use rollcage_proto::v1::environment_status::State;
use rollcage_proto::v1::{EnvironmentStatus, RequestedEvaluation};
use rollcage_transport::client::Backoff;
use serde_json::json;

use super::cluster::Registry;
use crate::args;
use crate::terminal::Terminal;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The name that it is registered under [default: all that have held-out items]
    name: Option<String>,
    #[command(flatten)]
    server: args::Server,
}

fn can_be_evaluated(status: &&EnvironmentStatus) -> bool {
    status.state() == State::Running
        && status.profile.is_some_and(|profile| profile.evaluation_items > 0)
}

async fn answer(registry: &Registry, name: &str) -> Result<RequestedEvaluation> {
    let mut backoff = Backoff::default();
    loop {
        match registry.require(name).await?.evaluation {
            Some(evaluation) => return Ok(evaluation),
            None => backoff.pause().await,
        }
    }
}

pub(super) async fn evaluate(args: Args, terminal: &Terminal) -> Result<()> {
    let registry = Registry::at(&args.server)?;
    let names = match args.name {
        Some(name) => vec![name],
        None => registry
            .all()
            .await?
            .iter()
            .filter(can_be_evaluated)
            .map(|status| status.name().into())
            .collect(),
    };
    ensure!(!names.is_empty(), "no running environment has held-out items; see `envctl status`");
    for name in &names {
        registry.request_evaluation(name).await?;
    }
    tracing::info!("waiting for the trainer, which evaluates before its next step");
    for name in &names {
        let RequestedEvaluation { step, metrics, problem } = answer(&registry, name).await?;
        if metrics.is_empty() {
            bail!("{problem}");
        }
        if !problem.is_empty() {
            tracing::warn!("{problem}");
        }
        let lines = metrics
            .iter()
            .map(|(metric, value)| format!("\n  {metric:<40} {}", (value * 1e4).round() / 1e4));
        terminal.say(
            format!("{name}, at step {step}:{}", String::from_iter(lines)),
            json!({"name": name, "step": step, "metrics": metrics}),
        );
    }
    Ok(())
}
