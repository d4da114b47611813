use tonic::Status;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("{}", .0.message())]
    Server(#[from] Status),
    #[error("{0}")]
    Checkpoint(String),
    /// Too many steps in a row made no update.
    #[error("{0}")]
    NothingToLearn(String),
    /// The gate cannot decide.
    #[error("{0}")]
    Gate(String),
    #[error(transparent)]
    Model(#[from] rollcage_model::Error),
    #[error(transparent)]
    Log(#[from] rollcage_telemetry::WriteError),
}
