use std::fmt::Display;
use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "no model `{0}`: it is neither a folder nor a public model on the Hugging Face hub; \
         check the name, or set HF_TOKEN if the model is gated or private"
    )]
    NotFound(String),
    #[error(
        "cannot download {file} of `{model}`: {cause}; check the network, or give a local folder"
    )]
    Download { model: String, file: String, cause: String },
    #[error("{}: {problem}", path.display())]
    File { path: PathBuf, problem: String },
    #[error("the adapter does not fit this model: {0}")]
    Adapter(String),
    #[error("the chat template failed: {0}")]
    Template(String),
    #[error("the tokenizer failed: {0}")]
    Tokenizer(String),
}

impl Error {
    pub(crate) fn file(path: &Path, problem: impl Display) -> Self {
        Self::File { path: path.to_owned(), problem: problem.to_string() }
    }
}
