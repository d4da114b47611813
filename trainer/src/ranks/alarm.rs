//! The first thing to go wrong among the ranks, which ends every wait of this process.

use std::sync::{Arc, OnceLock};

use tokio_util::sync::CancellationToken;

use super::wire::Failure;
use crate::Error;

#[derive(Clone, Default)]
pub(crate) struct Alarm {
    failure: Arc<OnceLock<Failure>>,
    raised: CancellationToken,
    /// Another rank has asked for an orderly stop.
    pub(super) stop_asked: CancellationToken,
}

impl From<&Failure> for Error {
    fn from(Failure { message, is_loss }: &Failure) -> Self {
        if *is_loss { Self::RankLost(message.clone()) } else { Self::Ranks(message.clone()) }
    }
}

impl Alarm {
    /// Returns the first failure, which this one may only be a result of.
    pub(super) fn raise(&self, failure: Failure) -> Error {
        let first = self.failure.get_or_init(|| failure).into();
        self.raised.cancel();
        first
    }

    pub(super) fn lose(&self, what: &str) -> Error {
        let message = format!("{what}; start all ranks again to resume from the last checkpoint");
        self.raise(Failure { message, is_loss: true })
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        self.failure.get().map_or(Ok(()), |failure| Err(failure.into()))
    }

    pub(crate) async fn unless_raised<T>(&self, work: impl Future<Output = T>) -> Result<T, Error> {
        let outcome = self.raised.run_until_cancelled(work).await;
        outcome.ok_or_else(|| self.failure.wait().into())
    }
}
