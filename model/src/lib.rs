//! Hugging Face models on burn: finding their files, reading them, and running them with LoRA.
//!
//! A `family` turns a `config.json` into an [`Architecture`], which says what each layer does. A
//! [`Transformer`] is its weights on a device. The sampler and the trainer both run those by a
//! [`Pass`], so they cannot disagree on the maths. What is trained is a [`Table`], which is stored and
//! sent as a [`manifest`] with parts. A [`ModelTable`] is that of every weight, which is [`saved`] in
//! checkpoints and sent [`whole`].

mod adapter;
mod architecture;
mod arrangement;
mod chat_template;
mod checkpoint;
mod control_tokens;
mod device;
mod error;
mod family;
mod files;
mod fingerprint;
mod gradients;
mod hub;
mod inventory;
mod loader;
pub mod manifest;
mod merge;
mod model_table;
mod pass;
mod peft;
mod peft_config;
mod peft_tensors;
mod published;
mod random;
mod rope;
pub mod saved;
mod settings;
mod small;
mod table;
mod template;
#[cfg(test)]
mod testing;
mod tokenizer;
mod tokenizer_files;
mod trained;
mod transformer;
mod transpose;
pub mod whole;

pub use adapter::{Adapter, AdapterShape};
pub use architecture::{Architecture, Kept, Layer, Module, Widths};
pub use chat_template::{ChatTemplate, TRAINED_TEMPLATE};
pub use checkpoint::TensorDigests;
pub use device::Device;
pub use error::Error;
pub use files::ModelFiles;
pub use fingerprint::Fingerprint;
pub use gradients::WeightGradients;
pub use hub::split_revision;
pub use loader::WeightReader;
pub use merge::Precision;
pub use model_table::{ModelTable, Stage};
pub use pass::{Cache, Carried, Pass, Stream};
pub use peft::Base;
pub use rollcage_hub::DownloadProgress;
pub use settings::{LoraSettings, ModelSettings, Quantize};
pub use table::{Entry, Table};
pub use template::Message;
pub use tokenizer::{FormatSources, Tokenizer};
pub use trained::Pointer;
pub use transformer::{Rotations, Transformer};
