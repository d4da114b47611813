//! What running a cluster takes: tokens and TLS, traces and metrics, S3, draining, and size.

mod access;
mod connections;
mod diagnosis;
mod draining;
mod fixtures;
#[cfg(target_os = "linux")]
mod partition;
mod restoring;
mod s3;
#[cfg(target_os = "linux")]
mod scale;
mod telemetry;
