//! The run as Prometheus sees it.

use std::time::Duration;

use rollcage_proto::v1::Flow;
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

const ENVIRONMENT: [&str; 1] = ["environment"];
static RATE: Gauge<1> =
    Gauge::new("environment_groups_per_second", "Groups lately scored", ENVIRONMENT);
static IN_FLIGHT: Gauge<1> =
    Gauge::new("environment_groups_in_flight", "Rollouts under way", ENVIRONMENT);
static WAITING: Gauge<1> =
    Gauge::new("environment_groups_waiting", "Rollouts that wait for a host", ENVIRONMENT);
static FLAT_SHARE: Gauge<1> =
    Gauge::new("environment_flat_share", "Of the rollouts that lately ended", ENVIRONMENT);
static FAILED_SHARE: Gauge<1> =
    Gauge::new("environment_failed_share", "Of the rollouts that lately ended", ENVIRONMENT);
static BATCH_SHARE: Gauge<1> =
    Gauge::new("environment_batch_share", "Its share of each batch", ENVIRONMENT);
static SAMPLING: Gauge<1> =
    Gauge::new("environment_sampling_seconds", "Of one group's time", ENVIRONMENT);
static SCORING: Gauge<1> =
    Gauge::new("environment_scoring_seconds", "The rest of one group's time", ENVIRONMENT);
static STUCK: Gauge<1> =
    Gauge::new("environment_stuck", "Whether an error or a silent reward holds it up", ENVIRONMENT);
static FAILING_HOSTS: Gauge<1> =
    Gauge::new("environment_failing_hosts", "Hosts that cannot load it", ENVIRONMENT);
static POOL_WORKERS: Gauge<1> =
    Gauge::new("pool_workers", "Live workers of a frozen model that is needed", ["pool"]);

fn show_flows(flows: &[Flow]) {
    type Figure = fn(&Flow) -> f64;
    let figures: [(&Gauge<1>, Figure); 10] = [
        (&RATE, |flow| flow.groups_per_second),
        (&IN_FLIGHT, |flow| flow.in_flight as f64),
        (&WAITING, |flow| flow.waiting as f64),
        (&FLAT_SHARE, |flow| flow.flat_share),
        (&FAILED_SHARE, |flow| flow.failed_share),
        (&BATCH_SHARE, |flow| flow.batch_share),
        (&SAMPLING, |flow| flow.sampling_seconds),
        (&SCORING, |flow| flow.scoring_seconds),
        (&STUCK, |flow| flow.is_stuck.into()),
        (&FAILING_HOSTS, |flow| flow.failing_hosts.len() as f64),
    ];
    // An environment that has gone must not go on alerting.
    for (gauge, figure) in figures {
        gauge.clear();
        flows.iter().for_each(|flow| gauge.set([&flow.environment], figure(flow)));
    }
    POOL_WORKERS.clear();
    for (pool, &workers) in flows.iter().flat_map(|flow| &flow.pools) {
        POOL_WORKERS.set([pool], workers.into());
    }
}

pub(crate) async fn refresh(queue: Queue) {
    let census = timeout(PATIENCE, queue.apply(|ledger| ledger.census())).await;
    STORE_UP.set([], f64::from(matches!(census, Ok(Ok(_)))));
    WEIGHTS_SENT.add([], 0.0);
    let Ok(Ok(census)) = census else { return };
    let Census { counts, flows, .. } = &census;
    show_flows(flows);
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
