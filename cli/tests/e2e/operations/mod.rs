//! Access, object stores, traces and metrics.
