//! The run as Prometheus sees it.

use std::time::Duration;

use rollcage_telemetry::prometheus::{Counter, Gauge};
use tokio::time::timeout;

use crate::ledger::Census;
use crate::queue::Queue;

/// Well within the time that Prometheus gives a scrape.
const PATIENCE: Duration = Duration::from_secs(3);
/// Shown from the start, so that the first drop is an increase.
const USUAL_DROPS: [&str; 2] = ["flat", "stale"];

pub(crate) static WEIGHTS_SENT: Counter =
    Counter::new("weights_sent_bytes", "Weights sent to workers", []);
static STORE_UP: Gauge = Gauge::new("store_up", "Whether the queue can be read", []);
static ACCEPTED: Counter = Counter::new("groups_accepted", "Groups stored", []);
static QUEUED: Gauge = Gauge::new("groups_queued", "Groups that are in no batch yet", []);
static LEASED: Gauge =
    Gauge::new("groups_leased", "Groups in batches that no checkpoint holds yet", []);
static TRAINED: Counter = Counter::new("groups_trained", "Groups in committed batches", []);
static DROPPED: Counter<1> =
    Counter::new("groups_dropped", "Groups that are not trained", ["reason"]);
static OPEN: Gauge = Gauge::new("tickets_open", "Rollouts that wait for a host", []);
static HELD: Gauge = Gauge::new("tickets_held", "Rollouts under way", []);
static FAILED: Counter = Counter::new("tickets_failed", "Tickets that ended with no group", []);
static RESERVED: Gauge =
    Gauge::new("queue_reserved_bytes", "What uncommitted batches may take", []);
static BUDGET: Gauge = Gauge::new("queue_budget_bytes", "Room for uncommitted batches", []);
static HEAD: Gauge = Gauge::new("weights_step", "The step of the published weights", []);
static COMMITTED: Gauge = Gauge::new("committed_step", "The step of the committed checkpoint", []);
static COMPLETE: Gauge = Gauge::new("run_complete", "Whether the run has ended", []);
static WORKERS: Gauge = Gauge::new("workers", "Live inference workers of the policy", []);
static HOSTS: Gauge = Gauge::new("hosts", "Live environment hosts", []);

pub(crate) async fn refresh(queue: Queue) {
    let census = timeout(PATIENCE, queue.apply(|ledger| ledger.census())).await;
    STORE_UP.set([], f64::from(matches!(census, Ok(Ok(_)))));
    WEIGHTS_SENT.add([], 0.0);
    let Ok(Ok(census)) = census else { return };
    let Census { counts, .. } = &census;
    for (counter, total) in
        [(&ACCEPTED, counts.accepted), (&TRAINED, counts.trained), (&FAILED, counts.failed_tickets)]
    {
        counter.mirror([], total as f64);
    }
    USUAL_DROPS.iter().for_each(|reason| DROPPED.add([reason], 0.0));
    for (reason, &total) in &counts.dropped_by_reason {
        DROPPED.mirror([reason], total as f64);
    }
    for (gauge, value) in [
        (&QUEUED, counts.queued),
        (&LEASED, counts.leased),
        (&OPEN, census.open_tickets),
        (&HELD, census.held_tickets),
        (&RESERVED, census.reserved_bytes),
        (&BUDGET, census.budget_bytes),
        (&HEAD, census.head_step),
        (&COMMITTED, census.committed_step),
        (&COMPLETE, census.is_complete.into()),
        (&WORKERS, census.workers),
        (&HOSTS, census.hosts),
    ] {
        gauge.set([], value as f64);
    }
}
