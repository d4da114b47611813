//! The `rollcage` binary as users run it: real processes, real gRPC and real models.
#![cfg(unix)]

mod atropos_clients;
mod atropos_routes;
mod cluster;
mod conversations;
mod dashboard;
mod deployment;
mod devices;
mod distillation;
mod download;
mod environments;
mod errors;
mod faults;
mod first_hour;
mod formats;
mod gate;
mod generating;
mod golf;
mod harness;
mod judges;
mod operations;
mod outside_host;
mod phases;
mod proofs;
mod python;
mod ranks;
mod real_model;
mod redis_servers;
mod refinement;
mod registrations;
mod runs;
mod safety;
mod sampling;
mod sandbox;
mod services;
mod weights;
