use rollcage_proto::server::ServeError;
use tonic::Status;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The request is wrong in itself.
    #[error("{0}")]
    Invalid(String),
    /// The request cannot be met until a person changes something.
    #[error("{0}")]
    Unworkable(String),
    /// The same request may succeed later.
    #[error("{0}")]
    NotYet(String),
    #[error("another trainer has attached to this run, so this one stops")]
    Fenced,
    #[error("the queue's history is not this trainer's")]
    Diverged,
    #[error("{0}")]
    NotFound(String),
    #[error("Redis is full; raise its maxmemory, or lower --budget-mib")]
    StoreFull,
    #[error("the queue's storage failed: {0}")]
    Storage(String),
    #[error(transparent)]
    Serve(#[from] ServeError),
}

impl Error {
    pub(crate) fn storage(cause: impl ToString) -> Self {
        Self::Storage(cause.to_string())
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let message = error.to_string();
        match error {
            Error::Invalid(_) => Self::invalid_argument(message),
            Error::Unworkable(_) => Self::failed_precondition(message),
            Error::Fenced => Self::permission_denied(message),
            Error::Diverged => Self::aborted(message),
            Error::NotFound(_) => Self::not_found(message),
            Error::NotYet(_) | Error::StoreFull | Error::Storage(_) | Error::Serve(_) => {
                Self::unavailable(message)
            }
        }
    }
}
