//! The `rollcage` binary as users run it: real processes, real gRPC and real models.
#![cfg(unix)]

mod atropos_clients;
mod atropos_routes;
mod cluster;
mod distillation;
mod download;
mod environments;
mod errors;
mod faults;
mod gate;
mod golf;
mod harness;
mod phases;
mod proofs;
mod real_model;
mod redis_servers;
mod refinement;
mod registrations;
mod runs;
mod sampling;
mod sandbox;
mod services;
mod weights;
