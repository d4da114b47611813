//! What Prometheus sees of the workers in this process.

use rollcage_telemetry::prometheus::{Counter, Gauge};

pub(crate) static IN_FLIGHT: Gauge =
    Gauge::new("worker_requests_in_flight", "Requests that run or wait", []);
pub(crate) static TOKENS: Counter<1> =
    Counter::new("worker_tokens", "Tokens of finished requests", ["kind"]);
pub(crate) static COMPUTED_TOKENS: Counter<0> =
    Counter::new("worker_computed_tokens", "Tokens that went through the model", []);
pub(crate) static PAGES: Gauge = Gauge::new("worker_kv_pages", "Pages of the KV cache", []);
pub(crate) static PAGES_USED: Gauge =
    Gauge::new("worker_kv_pages_used", "Pages that requests hold", []);
pub(crate) static WEIGHTS_STEP: Gauge =
    Gauge::new("worker_weights_step", "The step of the weights that are served by default", []);

/// Shows them all before the first request.
pub(crate) fn add_worker(pages: usize) {
    PAGES.shift([], pages as f64);
    [&IN_FLIGHT, &PAGES_USED, &WEIGHTS_STEP].iter().for_each(|gauge| gauge.shift([], 0.0));
    COMPUTED_TOKENS.add([], 0.0);
    ["prompt", "completion"].iter().for_each(|kind| TOKENS.add([kind], 0.0));
}
