//! What a checkpoint's tensors say that its `config.json` does not.

use std::collections::BTreeSet;

use crate::architecture::names::{EMBEDDING, HEAD};
use crate::architecture::{Kept, Linear, Stored, names};
use crate::checkpoint::Checkpoint;
use crate::{Architecture, Error};

/// transformers does not tie a head that is stored with values of its own, whatever the config says.
pub(crate) fn has_own_head(checkpoint: &Checkpoint, model: &Architecture) -> Result<bool, Error> {
    let table = [model.vocab_size, model.hidden_size];
    Ok(checkpoint.contains(HEAD) && !checkpoint.are_equal([EMBEDDING, HEAD], &table)?)
}

/// A tensor that holds some whole rows of a linear layer.
pub(crate) struct Piece {
    pub(crate) name: String,
    pub(crate) shape: Vec<usize>,
}

impl Stored {
    /// In the order of their rows. Experts are stacked in some files, and one by one in others.
    pub(crate) fn pieces(&self, checkpoint: &Checkpoint) -> Vec<Piece> {
        let [outputs, inputs] = self.shape;
        if !self.linear.is_of_experts() {
            return vec![Piece { name: format!("{}.weight", self.name), shape: self.shape.into() }];
        }
        let (experts, _) = self.name.rsplit_once('.').expect("experts are within a layer");
        if !checkpoint.contains(&format!("{experts}.0.down_proj.weight")) {
            let shape = vec![self.copies, outputs, inputs];
            return vec![Piece { name: self.name.clone(), shape }];
        }
        let parts = match self.linear {
            Linear::ExpertsGateUp => &["gate_proj", "up_proj"][..],
            _ => &["down_proj"],
        };
        let of_expert = |expert| {
            parts.iter().map(move |part| Piece {
                name: format!("{experts}.{expert}.{part}.weight"),
                shape: vec![outputs / parts.len(), inputs],
            })
        };
        (0..self.copies).flat_map(of_expert).collect()
    }

    pub(crate) fn bias(&self) -> Piece {
        match self.linear.is_of_experts() {
            true => Piece {
                name: format!("{}_bias", self.name),
                shape: vec![self.copies, self.shape[0]],
            },
            false => Piece { name: format!("{}.bias", self.name), shape: vec![self.shape[0]] },
        }
    }
}

/// The stored tensors that are no part of the model, in order of name. Those that are known to be
/// skipped are left out.
pub(crate) fn unused(checkpoint: &Checkpoint, model: &Architecture) -> Vec<String> {
    let mut used = BTreeSet::from([EMBEDDING, HEAD, "model.norm.weight"].map(String::from));
    if model.layer_input_size.is_some() {
        let parts = [names::LAYER_EMBEDDING, names::LAYER_PROJECTION, names::LAYER_PROJECTION_NORM];
        used.extend(parts.map(|part| format!("{part}.weight")));
    }
    for (index, layer) in model.layers.iter().enumerate() {
        used.extend(model.small_tensors(index).iter().map(|name| names::in_layer(index, name)));
        // Published files have these even in a layer that reads another's keys and values.
        if layer.kept() == Kept::Nothing {
            let spare = ["self_attn.k_proj.weight", "self_attn.v_proj.weight"];
            used.extend(spare.map(|name| names::in_layer(index, name)));
        }
    }
    for stored in model.matrices() {
        used.extend(stored.pieces(checkpoint).into_iter().map(|piece| piece.name));
        used.extend(stored.is_biased.then(|| stored.bias().name));
    }
    // Older checkpoints store the rotary frequencies, which follow from the config.
    let is_unused = |name: &str| !used.contains(name) && !name.ends_with("rotary_emb.inv_freq");
    let entries = checkpoint.entries().iter();
    let unused = entries.filter(|(name, entry)| !entry.is_outside && is_unused(name));
    unused.map(|(_, entry)| entry.stored_name.clone()).collect()
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::sync::Arc;

    use rollcage_kernels::cpu::Cpu;
    use rollcage_kernels::{Extent, Kernels, Layout, Run};
    use serde_json::{Value, json};
    use tempfile::TempDir;

    use super::*;
    use crate::files::{CONFIG, WEIGHTS, WEIGHTS_INDEX, read_json};
    use crate::testing::{all_originals, edited, fingerprint, load, original};
    use crate::{Adapter, ModelFiles, Precision};

    fn unused_in(files: &ModelFiles) -> Vec<String> {
        unused(&files.checkpoint().unwrap(), &files.architecture)
    }

    #[test]
    #[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
    fn a_tied_table_may_be_stored_under_either_name_or_both() {
        for keeps_embedding in [true, false] {
            let (_folder, files) = edited("llama-tied", |_, tensors| {
                tensors.insert(HEAD.into(), tensors[EMBEDDING].clone());
                tensors.retain(|name, _| keeps_embedding || name != EMBEDDING);
            });
            assert!(files.architecture.tied_head && unused_in(&files).is_empty());
            assert_eq!(fingerprint(&files), fingerprint(&original("llama-tied")));
        }
    }

    #[test]
    #[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
    fn a_head_that_differs_in_one_value_is_not_tied_and_stored_runs_still_know_the_model() {
        let (_folder, files) = edited("llama-tied", |_, tensors| {
            let (shape, mut data) = tensors[EMBEDDING].clone();
            *data.last_chunk_mut().unwrap() = 7f32.to_le_bytes();
            tensors.insert(HEAD.into(), (shape, data));
        });
        let tied = original("llama-tied");
        let model = load(&files);
        let last = [files.architecture.vocab_size as u32 - 1];
        let run = Run { rows: 1, context: vec![Extent { slot: 0, len: 1 }] };
        let layout = &Arc::new(Layout::new(&[run]));
        let rows = model.rows(&last, layout, &[0]);
        let row = Cpu::embed(model.head(), 1.0, &Cpu::packed_batch(rows, model.device()));
        assert_eq!(row.into_data().to_vec::<f32>().unwrap().last(), Some(&7.0));
        assert_ne!(fingerprint(&files), fingerprint(&tied));
        let stored = load(&tied).fingerprint().clone();
        assert_eq!(model.fingerprint().in_format(1).unwrap(), stored.in_format(1).unwrap());

        let merged = TempDir::new().unwrap();
        let adapter = Adapter::load(&tied.folder.join("adapter"), &tied.architecture).unwrap();
        adapter.merge(&files, merged.path(), Precision::F32).unwrap();
        let config: Value = read_json(&merged.path().join(CONFIG)).unwrap();
        assert_eq!(config["tie_word_embeddings"], false);
    }

    #[test]
    #[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
    fn tensors_that_the_config_has_no_place_for_are_found() {
        for files in all_originals() {
            assert_eq!(unused_in(&files), [""; 0], "{:?}", files.folder);
        }
        let (_folder, files) = edited("llama-biased", |config, tensors| {
            config["mlp_bias"] = false.into();
            for name in ["v_head.weight", "model.layers.0.self_attn.rotary_emb.inv_freq"] {
                tensors.insert(name.into(), (vec![1], vec![0; 4]));
            }
        });
        let unused = unused_in(&files);
        assert_eq!(unused.len(), 3 * files.architecture.layers.len() + 1);
        assert_eq!(unused[0], "model.layers.0.mlp.down_proj.bias");
        let (_folder, without) = edited("llama-biased", |config, tensors| {
            config["mlp_bias"] = false.into();
            tensors.retain(|name, _| !unused.contains(name));
        });
        assert_eq!(fingerprint(&files), fingerprint(&without));
    }

    #[test]
    #[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
    fn a_whole_file_comes_before_an_index_and_a_file_that_the_config_names_before_both() {
        let (folder, files) = edited("llama-tied", |_, _| {});
        let path = |name: &str| folder.path().join(name);
        let index = json!({"weight_map": {EMBEDDING: "gone.safetensors"}});
        fs::write(path(WEIGHTS_INDEX), index.to_string()).unwrap();
        let expected = fingerprint(&original("llama-tied"));
        assert_eq!(fingerprint(&files), expected);

        fs::rename(path(WEIGHTS), path("own.safetensors")).unwrap();
        fs::write(path(WEIGHTS), "stale").unwrap();
        let mut config: Value = read_json(&path(CONFIG)).unwrap();
        config["transformers_weights"] = "own.safetensors".into();
        fs::write(path(CONFIG), config.to_string()).unwrap();
        assert_eq!(fingerprint(&files), expected);
    }
}
