//! The `rollcage` binary as users run it: real processes, real gRPC and real models.
#![cfg(unix)]

mod cluster;
mod download;
mod errors;
mod harness;
mod real_model;
mod runs;
mod sampling;
mod weights;
