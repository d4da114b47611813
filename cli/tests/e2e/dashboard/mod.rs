//! The dashboard and the metric sinks.
