//! Collectives through NCCL, which is loaded at run time. They work in the GPUs' memory.

#[cfg(any(test, feature = "cuda"))]
mod advice;
#[cfg(feature = "cuda")]
mod functions;
#[cfg(feature = "cuda")]
mod present;

#[cfg(not(feature = "cuda"))]
pub(super) use self::absent::{check, open, unique_id};
#[cfg(feature = "cuda")]
pub(super) use self::present::{check, open, unique_id};

#[cfg(not(feature = "cuda"))]
mod absent {
    use crate::ranks::Membership;
    use crate::ranks::alarm::Alarm;
    use crate::ranks::library::Opened;

    const ABSENT: &str = "this build has no NCCL; build it with `--features cuda`";

    pub(crate) fn check() -> Result<(), String> {
        Err(ABSENT.into())
    }

    pub(crate) fn unique_id() -> Result<Vec<u8>, String> {
        Err(ABSENT.into())
    }

    pub(in crate::ranks) fn open(_: &Membership, _: u16, _: &[u8], _: Alarm) -> Opened<()> {
        Err(ABSENT.into())
    }
}
