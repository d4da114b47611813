//! How roles, and a run that resumes, tell that they have the same model.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, OnceLock};

use rollcage_kernels::Nonlinearity;
use serde_json::{Value, json};

use crate::architecture::names::{EMBEDDING, HEAD};
use crate::architecture::{Layer, Mixer, Norms};
use crate::{Architecture, Error, ModelFiles, TensorDigests};

/// A digest of the weights, the vocabulary, and the settings that change outputs. Runs store it, so
/// what it is for a given model must never change.
#[derive(Clone, Debug)]
pub struct Fingerprint {
    digest: String,
    pub(crate) files: Arc<ModelFiles>,
    in_format_1: Arc<OnceLock<String>>,
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.digest)
    }
}

/// Adds those of `more` that are not null. So a setting changes no digest of a model that lacks it.
fn with_present(mut all: Value, more: Value) -> Value {
    for (key, value) in more.as_object().into_iter().flatten().filter(|(_, it)| !it.is_null()) {
        all[key] = value.clone();
    }
    all
}

fn layer_settings(model: &Architecture, index: usize) -> Value {
    let Layer { mixer, mixer_norms, feed, feed_norms } = &model.layers[index];
    let norms = [mixer_norms, feed_norms].map(|Norms { before, after }| [before, after]);
    let nonlinearity = match feed.nonlinearity {
        Nonlinearity::Silu => json!("silu"),
        Nonlinearity::GeluTanh => json!("gelu_tanh"),
        Nonlinearity::Sigmoid => json!("sigmoid"),
        Nonlinearity::Clamped(clamp) => json!([clamp.steepness(), clamp.limit()]),
    };
    let usual = match mixer {
        Mixer::Attention(attention) => json!({
            "norms": norms,
            "rope": model.ropes[attention.rope].settings(),
            "scale": attention.scale,
            "window": model.window.filter(|_| attention.is_windowed),
            "nonlinearity": nonlinearity,
        }),
        Mixer::Recurrent { .. } => json!({"norms": norms, "nonlinearity": nonlinearity}),
    };
    let more = json!({
        "key_source": Some(model.key_source(index)).filter(|&source| source != index),
        "renormalizes": feed.experts.map(|experts| experts.renormalizes),
    });
    with_present(usual, more)
}

/// All that outputs depend on, besides the tensors. The context's length only limits them.
fn settings(model: &Architecture) -> Value {
    let inner_size = model.layers[0].feed.dense.map(|dense| dense.size);
    let layers = (0..model.layers.len()).map(|index| layer_settings(model, index));
    let usual = json!({
        "sizes": [model.hidden_size, inner_size, model.vocab_size],
        "heads": [model.heads.query, model.heads.key_value, model.heads.dim],
        "embedding_scale": model.embedding_scale,
        "norm_epsilon": model.norm_epsilon,
        "norm_offset": model.norm_offset,
        "layers": Vec::from_iter(layers),
    });
    let unless_one = |scale: f32| (scale != 1.0).then_some(scale);
    let more = json!({
        "branch_scale": unless_one(model.branch_scale),
        "logit_scale": unless_one(model.logit_scale),
        "logit_cap": model.logit_cap,
        "recurrent_heads": model.recurrent_heads.map(|heads| [heads.key, heads.value]),
        "chosen_experts": model.routing.map(|routing| routing.chosen),
        "quantize": model.is_nf4.then_some("nf4"),
    });
    with_present(usual, more)
}

fn short(hasher: &blake3::Hasher) -> String {
    hasher.finalize().to_hex()[..32].to_owned()
}

impl Fingerprint {
    /// `tensors` has the digest of each tensor that the model uses.
    pub(crate) fn new(
        files: &ModelFiles,
        tensors: &TensorDigests,
        vocabulary: impl IntoIterator<Item = (String, u32)>,
    ) -> Self {
        let mut hasher = blake3::Hasher::new();
        hasher.update(settings(&files.architecture).to_string().as_bytes());
        hasher.update(json!(BTreeMap::from_iter(vocabulary)).to_string().as_bytes());
        for (name, digest) in tensors {
            hasher.update(name.as_bytes()).update(digest);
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
        for stored in files.architecture.matrices_of(index) {
            names.extend(["weight", "bias"].map(|kind| format!("{}.{kind}", stored.name)));
        }
        let norms = NORMS.into_iter().filter(|&norm| layer.norm_names().any(|own| own == norm));
        names.extend(norms.map(|norm| name(norm, "weight")));
    }
    names.push("model.norm.weight".into());

    let checkpoint = files.checkpoint()?;
    let mut hasher = blake3::Hasher::new();
    // That format knew no quantised model, so none may pass for the one that it was made from.
    if files.architecture.is_nf4 {
        hasher.update(b"nf4");
    }
    for (name, entry) in names.iter().filter_map(|name| checkpoint.entries().get_key_value(name)) {
        let mut tensor = checkpoint.tensor(name, &entry.shape)?;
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
