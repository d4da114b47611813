//! How roles, and a run that resumes, tell that they have the same model.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, OnceLock};

use rollcage_kernels::Nonlinearity;
use serde_json::{Value, json};

use crate::architecture::{Layer, Norms};
use crate::checkpoint::Checkpoint;
use crate::inventory::{EMBEDDING, HEAD};
use crate::{Architecture, Error, ModelFiles, Module};

/// A digest of the weights, the vocabulary, and the settings that change outputs. Runs store it, so
/// what it is for a given model must never change.
#[derive(Clone, Debug)]
pub struct Fingerprint {
    digest: String,
    files: Arc<ModelFiles>,
    in_format_1: Arc<OnceLock<String>>,
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.digest)
    }
}

/// All that outputs depend on, besides the tensors. The context's length only limits them.
fn settings(model: &Architecture) -> Value {
    let of_layer = |Layer { mixer, feed }: &Layer| {
        let norms = [mixer.norms, feed.norms].map(|Norms { before, after }| [before, after]);
        let nonlinearity = match feed.nonlinearity {
            Nonlinearity::Silu => "silu",
            Nonlinearity::GeluTanh => "gelu_tanh",
        };
        json!({
            "norms": norms,
            "rope": model.ropes[mixer.rope].settings(),
            "scale": mixer.scale,
            "window": model.window.filter(|_| mixer.is_windowed),
            "nonlinearity": nonlinearity,
        })
    };
    json!({
        "sizes": [model.hidden_size, model.intermediate_size, model.vocab_size],
        "heads": [model.heads.query, model.heads.key_value, model.heads.dim],
        "embedding_scale": model.embedding_scale,
        "norm_epsilon": model.norm_epsilon,
        "norm_offset": model.norm_offset,
        "layers": Vec::from_iter(model.layers.iter().map(of_layer)),
    })
}

fn short(hasher: &blake3::Hasher) -> String {
    hasher.finalize().to_hex()[..32].to_owned()
}

impl Fingerprint {
    /// `tensors` has the digest of each tensor that the model uses.
    pub(crate) fn new(
        files: &ModelFiles,
        tensors: &BTreeMap<String, blake3::Hash>,
        vocabulary: impl IntoIterator<Item = (String, u32)>,
    ) -> Self {
        let mut hasher = blake3::Hasher::new();
        hasher.update(settings(&files.architecture).to_string().as_bytes());
        hasher.update(json!(BTreeMap::from_iter(vocabulary)).to_string().as_bytes());
        for (name, digest) in tensors {
            hasher.update(name.as_bytes()).update(digest.as_bytes());
        }
        Self { digest: short(&hasher), files: Arc::new(files.clone()), in_format_1: Arc::default() }
    }

    /// What a checkpoint or published weights in this `format` know the model by.
    pub fn in_format(&self, format: u32) -> Result<&str, Error> {
        if format > 1 {
            return Ok(&self.digest);
        }
        if let Some(known) = self.in_format_1.get() {
            return Ok(known);
        }
        let digest = in_format_1(&self.files)?;
        Ok(self.in_format_1.get_or_init(|| digest))
    }
}

/// Format 1 took the tensors' bytes alone, in this order. It costs a second reading of the weights.
fn in_format_1(files: &ModelFiles) -> Result<String, Error> {
    const NORMS: [&str; 4] =
        ["input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm"];
    const PIECE: usize = 1 << 20;
    let mut names = vec![EMBEDDING.to_owned()];
    if !files.claims_tied_head {
        names.push(HEAD.into());
    }
    for (index, layer) in files.architecture.layers.iter().enumerate() {
        let name = |part: &str, kind: &str| format!("model.layers.{index}.{part}.{kind}");
        for module in Module::ALL {
            names.extend(["weight", "bias"].map(|kind| name(module.path(), kind)));
        }
        let norms = NORMS.into_iter().filter(|&norm| layer.norm_names().any(|own| own == norm));
        names.extend(norms.map(|norm| name(norm, "weight")));
    }
    names.push("model.norm.weight".into());

    let checkpoint = Checkpoint::open(files)?;
    let shapes = checkpoint.shapes();
    let mut hasher = blake3::Hasher::new();
    for (name, shape) in names.iter().filter_map(|name| shapes.get_key_value(name)) {
        let mut tensor = checkpoint.tensor(name, shape)?;
        while tensor.left > 0 {
            hasher.update(tensor.next(PIECE)?.as_bytes());
        }
    }
    Ok(short(&hasher))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::files::read_json;
    use crate::testing::{edited, fingerprint, original};

    #[test]
    #[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
    fn only_the_settings_that_change_outputs_count() {
        let usual = fingerprint(&original("qwen3"));
        for (key, value, changes_outputs) in [
            ("rope_theta", json!(5e5), true),
            ("rope_scaling", json!({"type": "linear", "factor": 2}), true),
            ("rms_norm_eps", json!(1e-3), true),
            ("hidden_act", json!("gelu_new"), true),
            ("rope_theta", json!(1_000_000), false),
            ("rope_scaling", json!({"rope_type": "default"}), false),
            ("sliding_window", json!(8), false),
            ("max_position_embeddings", json!(4096), false),
            ("transformers_version", json!("9.0"), false),
        ] {
            let (_folder, files) = edited("qwen3", |config, _| config[key] = value);
            assert_eq!(fingerprint(&files) != usual, changes_outputs, "{key}");
        }
    }

    #[test]
    #[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
    fn tensors_that_swap_names_and_tokens_that_swap_ids_make_another_model() {
        let usual = fingerprint(&original("qwen3"));
        let (_folder, files) = edited("qwen3", |_, tensors| {
            let [gate, up] =
                ["gate", "up"].map(|it| format!("model.layers.0.mlp.{it}_proj.weight"));
            let of_up = tensors.insert(up, tensors[&gate].clone()).unwrap();
            tensors.insert(gate, of_up);
        });
        assert_ne!(fingerprint(&files), usual);

        let (folder, files) = edited("qwen3", |_, _| {});
        let path = folder.path().join("tokenizer.json");
        let mut tokenizer: Value = read_json(&path).unwrap();
        fs::write(&path, tokenizer.to_string()).unwrap();
        assert_eq!(fingerprint(&files), usual);
        let vocabulary = &mut tokenizer["model"]["vocab"];
        let of_seven = vocabulary["7"].take();
        vocabulary["7"] = std::mem::replace(&mut vocabulary["8"], of_seven);
        fs::write(&path, tokenizer.to_string()).unwrap();
        assert_ne!(fingerprint(&files), usual);
    }
}
