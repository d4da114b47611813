//! Health and metrics for the roles that have no port of their own.

use anyhow::Result;
use axum::Router;
use rollcage_telemetry::Metrics;
use rollcage_telemetry::prometheus::{Counter, Gauge};
use rollcage_trainer::Event;
use rollcage_transport::server::HttpListener;
use tokio::task::JoinSet;

use crate::args::Monitor;

static STEP: Gauge = Gauge::new("trainer_step", "The last step that the trainer took", []);
static LAST_STEP: Gauge = Gauge::new("trainer_last_step", "The step at which the run will end", []);
static SECONDS: Counter<1> = Counter::new("trainer_seconds", "Time spent in steps", ["part"]);
static LATEST: Gauge<1> =
    Gauge::new("trainer_metric", "The latest value of a run metric", ["name"]);

impl Monitor {
    /// Serves until the result is dropped.
    pub(crate) async fn serve(&self) -> Result<impl Sized + use<>> {
        let mut serving = JoinSet::new();
        if let Some(address) = self.http {
            let listener = HttpListener::bind(address).await?;
            tracing::info!("health and metrics: HTTP at {}", listener.url());
            serving.spawn(listener.serve(Router::new()));
        }
        Ok(serving)
    }
}

/// Shows the trainer's progress to Prometheus.
pub(crate) fn record(event: Event) {
    let show = |all: &Metrics| all.iter().for_each(|(name, &value)| LATEST.set([name], value));
    match event {
        Event::Started { step } => STEP.set([], step as f64),
        Event::Stepped { step, last_step, metrics, .. } => {
            STEP.set([], step as f64);
            LAST_STEP.set([], last_step as f64);
            for part in ["wait", "update", "publish"] {
                let seconds = metrics.get(&format!("time/{part}_seconds"));
                SECONDS.add([part], seconds.copied().unwrap_or_default());
            }
            show(metrics);
        }
        Event::Evaluated(evaluation) => show(&evaluation.metrics),
        _ => {}
    }
}
