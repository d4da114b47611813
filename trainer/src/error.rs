use tonic::Status;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("{}", .0.message())]
    Server(Status),
    #[error("{0}")]
    Checkpoint(String),
    /// Too many steps in a row made no update.
    #[error("{0}")]
    NothingToLearn(String),
    /// A reward keeps failing.
    #[error("{0}")]
    Unscored(String),
    #[error(
        "a sequence has {tokens} tokens, and the device's memory plan has room for {room}; run \
         this again with --set envs.NAME.max_token_length={room}, which leaves longer ones out, or \
         on a device with more free memory"
    )]
    TooLong { tokens: usize, room: usize },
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
    Log(#[from] rollcage_storage::WriteError),
}

/// Not as a source, which would be printed again with its code.
impl From<Status> for Error {
    fn from(status: Status) -> Self {
        Self::Server(status)
    }
}
