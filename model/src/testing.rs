//! The tiny models of `tests/oracle.py`, and edited copies of them.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use rollcage_kernels::cpu::Cpu;
use safetensors::SafeTensors;
use safetensors::tensor::TensorView;
use serde_json::Value;
use tempfile::TempDir;

use crate::files::{CONFIG, WEIGHTS, read_json};
use crate::{ModelFiles, Transformer};

/// Each one's shape and bytes.
pub(crate) type Tensors = BTreeMap<String, (Vec<usize>, Vec<u8>)>;

pub(crate) fn original(name: &str) -> ModelFiles {
    let models = std::env::var_os("TEST_MODELS").expect("run the tests with scripts/test");
    ModelFiles::open(&Path::new(&models).join(name)).unwrap()
}

pub(crate) fn all_originals() -> impl Iterator<Item = ModelFiles> {
    let models = fs::read_dir(original("qwen3").folder.parent().unwrap()).unwrap();
    models.map(|entry| ModelFiles::open(&entry.unwrap().path()).unwrap())
}

pub(crate) fn tensors_in(path: &Path) -> Tensors {
    let bytes = fs::read(path).unwrap();
    let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
    tensors.map(|(name, view)| (name, (view.shape().into(), view.data().into()))).collect()
}

/// A copy of a test model whose weights are f32.
pub(crate) fn edited(
    name: &str,
    edit: impl FnOnce(&mut Value, &mut Tensors),
) -> (TempDir, ModelFiles) {
    let from = original(name);
    let mut tensors = tensors_in(&from.folder.join(WEIGHTS));
    let mut config = read_json(&from.folder.join(CONFIG)).unwrap();
    edit(&mut config, &mut tensors);

    let folder = TempDir::new().unwrap();
    let views = tensors.iter().map(|(name, (shape, data))| {
        (name, TensorView::new(safetensors::Dtype::F32, shape.clone(), data).unwrap())
    });
    safetensors::serialize_to_file(views, None, &folder.path().join(WEIGHTS)).unwrap();
    fs::write(folder.path().join(CONFIG), config.to_string()).unwrap();
    from.copy_tokenizer(folder.path()).unwrap();
    let files = ModelFiles::open(folder.path()).unwrap();
    (folder, files)
}

pub(crate) fn load(files: &ModelFiles) -> Transformer<Cpu> {
    Transformer::load(files, &Default::default()).unwrap()
}

pub(crate) fn fingerprint(files: &ModelFiles) -> String {
    load(files).fingerprint().to_string()
}
