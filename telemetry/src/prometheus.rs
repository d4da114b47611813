//! The process's Prometheus metrics. Each is a `static` beside the code that it measures, and is
//! shown from its first use on.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{LazyLock, Mutex, OnceLock, PoisonError};
use std::time::Duration;

use prometheus_client::encoding::{EncodeMetric, prometheus_text};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::exponential_buckets;
use prometheus_client::metrics::{TypedMetric, counter, gauge, histogram};
use prometheus_client::registry::Registry;

pub use prometheus_text::CONTENT_TYPE;

/// Of one metric. Further combinations of labels are not recorded.
const MAX_SERIES: usize = 4096;

static REGISTRY: LazyLock<Mutex<Registry>> =
    LazyLock::new(|| Mutex::new(Registry::with_prefix("rollcage")));
static BUILD: Gauge<1> = Gauge::new("build_info", "The release", ["version"]);
static MEMORY: Gauge = Gauge::new("resident_memory_bytes", "Memory in use", []);

/// Its name gains `_total`.
pub type Counter<const LABELS: usize = 0> = Metric<counter::Counter<f64, AtomicU64>, LABELS>;
pub type Gauge<const LABELS: usize = 0> = Metric<gauge::Gauge<f64, AtomicU64>, LABELS>;
/// Of durations.
pub type Histogram<const LABELS: usize = 0> = Metric<histogram::Histogram, LABELS>;

pub struct Metric<M, const LABELS: usize> {
    name: &'static str,
    help: &'static str,
    labels: [&'static str; LABELS],
    family: OnceLock<Family<Vec<(&'static str, String)>, M>>,
    series: AtomicUsize,
}

impl<M, const LABELS: usize> Metric<M, LABELS>
where
    M: EncodeMetric + TypedMetric + std::fmt::Debug + Send + Sync + 'static,
{
    /// `name` gains `rollcage_`.
    pub const fn new(
        name: &'static str,
        help: &'static str,
        labels: [&'static str; LABELS],
    ) -> Self {
        Self { name, help, labels, family: OnceLock::new(), series: AtomicUsize::new(0) }
    }

    fn change(&self, values: [&str; LABELS], new: fn() -> M, change: impl FnOnce(&M)) {
        let family = self.family.get_or_init(|| {
            let family = Family::new_with_constructor(new);
            let mut registry = REGISTRY.lock().unwrap_or_else(PoisonError::into_inner);
            registry.register(self.name, self.help, family.clone());
            family
        });
        let labels = Vec::from_iter(self.labels.into_iter().zip(values.map(str::to_owned)));
        let is_known = family.get(&labels).is_some();
        if is_known || self.series.fetch_add(1, Ordering::Relaxed) < MAX_SERIES {
            change(&family.get_or_create(&labels));
        }
    }
}

impl<const LABELS: usize> Counter<LABELS> {
    pub fn add(&self, labels: [&str; LABELS], amount: f64) {
        self.change(labels, Default::default, |counter| _ = counter.inc_by(amount));
    }

    /// For a total that is kept elsewhere.
    pub fn mirror(&self, labels: [&str; LABELS], total: f64) {
        self.change(labels, Default::default, |counter| {
            counter.inner().store(total.to_bits(), Ordering::Relaxed)
        });
    }
}

impl<const LABELS: usize> Gauge<LABELS> {
    pub fn set(&self, labels: [&str; LABELS], value: f64) {
        self.change(labels, Default::default, |gauge| _ = gauge.set(value));
    }

    /// Forgets every combination of labels, for things that come and go.
    pub fn clear(&self) {
        if let Some(family) = self.family.get() {
            family.clear();
            self.series.store(0, Ordering::Relaxed);
        }
    }

    pub fn shift(&self, labels: [&str; LABELS], amount: f64) {
        self.change(labels, Default::default, |gauge| _ = gauge.inc_by(amount));
    }
}

impl Gauge {
    /// Adds one until the result is dropped.
    pub fn hold(&'static self) -> Held {
        self.shift([], 1.0);
        Held(self)
    }
}

pub struct Held(&'static Gauge);

impl Drop for Held {
    fn drop(&mut self) {
        self.0.shift([], -1.0);
    }
}

impl<const LABELS: usize> Histogram<LABELS> {
    pub fn observe(&self, labels: [&str; LABELS], duration: Duration) {
        // From a millisecond to half an hour.
        let new = || histogram::Histogram::new(exponential_buckets(0.001, 2.5, 17));
        self.change(labels, new, |histogram| histogram.observe(duration.as_secs_f64()));
    }
}

/// All the metrics, in Prometheus's text format.
pub fn render() -> String {
    BUILD.set([env!("CARGO_PKG_VERSION")], 1.0);
    if let Some(bytes) = crate::memory::resident() {
        MEMORY.set([], bytes as f64);
    }
    let (mut text, registry) =
        (String::new(), REGISTRY.lock().unwrap_or_else(PoisonError::into_inner));
    prometheus_text::encode(&mut text, &registry).expect("writing to a string cannot fail");
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_are_escaped_and_their_number_is_bounded() {
        static NAMED: Counter<1> = Counter::new("named", "By name", ["name"]);
        NAMED.add(["a\"b\n"], 1.0);
        (0..2 * MAX_SERIES).for_each(|number| NAMED.add([&number.to_string()], 1.0));
        NAMED.add(["a\"b\n"], 2.0);
        let text = render();
        assert!(text.contains(r#"rollcage_named_total{name="a\"b\n"} 3"#), "{text:.400}");
        assert_eq!(text.matches("rollcage_named_total{").count(), MAX_SERIES);
    }
}
