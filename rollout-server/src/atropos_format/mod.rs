//! Atropos's data, which both its routes and the ledger hold.

mod group;
mod numbers;

pub(crate) use self::group::{Group, Temperature};
pub(crate) use self::numbers::{Float, Int};
