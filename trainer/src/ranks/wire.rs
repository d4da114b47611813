//! The messages of `ranks.proto`.

pub(super) use self::generated::note::Body;
pub(super) use self::generated::*;
pub(crate) use self::generated::{Loaded, Order};
use crate::PassLimits;

#[allow(clippy::all, unreachable_pub, reason = "generated code")]
mod generated {
    tonic::include_proto!("rollcage.ranks");
}

impl From<PassLimits> for Limits {
    fn from(limits: PassLimits) -> Self {
        Self { micro_batch: limits.micro_batch as u64, longest: limits.longest as u64 }
    }
}

impl From<Limits> for PassLimits {
    fn from(limits: Limits) -> Self {
        Self { micro_batch: limits.micro_batch as usize, longest: limits.longest as usize }
    }
}
