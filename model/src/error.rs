use std::fmt::Display;
use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "no model `{0}`: it is neither a folder nor a public model on the Hugging Face hub; \
         check the name, or set HF_TOKEN if the model is private"
    )]
    NotFound(String),
    #[error("the model `{model}` is no folder, so it is sought on the hub: {cause}")]
    Hub { model: String, cause: rollcage_hub::Error },
    #[error(
        "the model `{model}` has no {lacks} on the hub; use a copy that transformers has saved"
    )]
    Incomplete { model: String, lacks: String },
    #[error("{}: {problem}", path.display())]
    File { path: PathBuf, problem: String },
    #[error(transparent)]
    Write(#[from] rollcage_storage::WriteError),
    #[error("the adapter does not fit this model: {0}")]
    Adapter(String),
    #[error(
        "this model's chat template leaves out tools or their calls, so the model would never see them; \
         use a model that calls tools, name them in the messages, or, where they are a column of the data, set hidden_columns = [\"tools\"]"
    )]
    LostTools,
    #[error("the chat template failed: {0}")]
    Template(String),
    #[error("the tokenizer failed: {0}")]
    Tokenizer(String),
}

impl Error {
    pub(crate) fn hub(model: &str, cause: rollcage_hub::Error) -> Self {
        match cause {
            rollcage_hub::Error::NotFound => Self::NotFound(model.into()),
            cause => Self::Hub { model: model.into(), cause },
        }
    }

    pub(crate) fn file(path: &Path, problem: impl Display) -> Self {
        Self::File { path: path.to_owned(), problem: problem.to_string() }
    }
}
