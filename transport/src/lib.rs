//! Connections between processes, whatever they carry.
//!
//! - [`client`] connects, and says what is worth another try; [`server`] binds and serves.
//! - [`access`] holds the token and TLS for both.

pub mod access;
pub mod caller;
pub mod client;
pub mod server;
mod tls;
