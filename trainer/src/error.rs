use tonic::Status;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}", .0.message())]
    Server(#[from] Status),
    #[error("{0}")]
    Checkpoint(String),
    /// Too many steps in a row made no update.
    #[error("{0}")]
    NothingToLearn(String),
    #[error(transparent)]
    Model(#[from] rollcage_model::Error),
    #[error(transparent)]
    Log(#[from] rollcage_telemetry::WriteError),
}
