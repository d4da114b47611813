use std::io::{self, ErrorKind};

use rollcage_transport::server::ServeError;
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
    #[error(
        "another trainer has attached to this run, or the queue was restored from an old copy, so this one stops"
    )]
    Fenced,
    #[error("the queue's history is not this trainer's")]
    Diverged,
    #[error("{0}")]
    NotFound(String),
    #[error("Redis is full; raise its maxmemory, or lower --budget-mib")]
    StoreFull,
    #[error("{}", storage_failure(.0))]
    Storage(String),
    #[error(transparent)]
    Serve(#[from] ServeError),
}

/// Whether `message` quotes the system's error for a full disk or an exhausted quota. By the time an
/// error has passed through a store's library or over the network, its text is all that is left.
pub fn is_disk_full(message: &str) -> bool {
    message.split("(os error ").skip(1).any(|rest| {
        let code = rest.split(')').next().and_then(|digits| digits.parse().ok());
        let kind = code.map(|code| io::Error::from_raw_os_error(code).kind());
        matches!(kind, Some(ErrorKind::StorageFull | ErrorKind::QuotaExceeded))
    })
}

fn storage_failure(cause: &str) -> String {
    if is_disk_full(cause) {
        format!("the queue's disk is full ({cause}); free some space on it")
    } else {
        format!("the queue's storage failed: {cause}")
    }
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

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn a_full_disk_is_named_and_is_waited_out() {
        let full = std::fs::write("/dev/full", "x").unwrap_err();
        let status = Status::from(Error::storage(redb::StorageError::Io(full)));
        assert!(status.message().starts_with("the queue's disk is full"), "{status}");
        assert!(rollcage_transport::client::is_transient(&status));
        let other = std::fs::write("/", "x").unwrap_err();
        assert!(Error::storage(other).to_string().starts_with("the queue's storage failed"));
    }
}
