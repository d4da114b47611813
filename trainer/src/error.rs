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
    /// A rank died, fell silent or never came. Starting them all again may help.
    #[error("{0}")]
    RankLost(String),
    /// The ranks cannot work together.
    #[error("{0}")]
    Ranks(String),
    #[error(transparent)]
    Model(#[from] rollcage_model::Error),
    #[error(transparent)]
    Log(#[from] rollcage_telemetry::WriteError),
}
