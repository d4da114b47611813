//! The gradients of a model's own weights, under the names and in the shapes of its files.
//!
//! Each `watch_` method takes an operation's input and output, and returns the output. The backward
//! pass then leaves the gradient of the operation's weights here as it goes by.
//!
//! It covers the families whose layers are all plain attention and a dense feed-forward, with no cap
//! on the logits.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use rollcage_kernels::ops::{self, Activation};
use rollcage_kernels::{Fused, Heads, Kernels, Matrix, Rotary, Target};

use crate::architecture::Stored;
use crate::architecture::names::{EMBEDDING, HEAD};
use crate::loader::NamedNorm;
use crate::{Architecture, Transformer};

/// Clones share their sums.
#[derive(Clone)]
pub struct WeightGradients<K: Kernels> {
    /// A norm's or a bias's is one row.
    sums: Arc<Mutex<BTreeMap<String, Matrix<K>>>>,
    heads: Heads,
}

impl<K: Kernels> WeightGradients<K> {
    pub fn new(model: &Architecture) -> Self {
        Self { sums: Arc::default(), heads: model.heads }
    }

    /// The sums over all backward passes so far. New ones then start from nothing.
    pub fn take(&self) -> BTreeMap<String, Matrix<K>> {
        std::mem::take(&mut self.sums.lock().unwrap_or_else(PoisonError::into_inner))
    }

    fn add(&self, name: &str, mut gradient: Matrix<K>) {
        let mut sums = self.sums.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(earlier) = sums.remove(name) {
            gradient = earlier + gradient;
        }
        sums.insert(name.into(), gradient);
    }

    /// `grad` is that of the stream that enters the first layer.
    pub fn add_embedding(&self, model: &Architecture, tokens: &[u32], grad: Matrix<K>) {
        let scale = model.embedding_scale;
        self.add(EMBEDDING, K::embedding_gradient(grad, scale, tokens, model.vocab_size));
    }

    pub fn watch_head<B: Fused<Base = K>>(
        &self,
        hidden: Matrix<B>,
        scores: Matrix<B>,
        model: &Transformer<K>,
        targets: &[Target],
    ) -> Matrix<B> {
        let sums = self.clone();
        let name = if model.architecture().tied_head { EMBEDDING } else { HEAD };
        let hidden = B::untracked(hidden);
        let head = model.head().clone();
        let targets = targets.to_vec();
        ops::watch(scores, move |grad| {
            sums.add(name, K::head_gradient(grad, hidden.clone(), &head, &targets));
        })
    }

    pub(crate) fn watch_linear<B: Fused<Base = K>>(
        &self,
        x: &Activation<B>,
        output: Matrix<B>,
        parts: &[Stored],
    ) -> Matrix<B> {
        let sums = self.clone();
        let input = x.again();
        let parts = parts.to_vec();
        ops::watch(output, move |grad| {
            let x = input();
            let mut start = 0;
            for Stored { name, shape: [outputs, _], is_biased, .. } in &parts {
                let own = grad.clone().narrow(1, start, *outputs);
                start += outputs;
                if *is_biased {
                    sums.add(&format!("{name}.bias"), K::bias_gradient(own.clone()));
                }
                sums.add(&format!("{name}.weight"), K::weight_gradient(own, x.clone()));
            }
        })
    }

    pub(crate) fn watch_norm<B: Fused<Base = K>>(
        &self,
        x: Matrix<B>,
        normed: Matrix<B>,
        NamedNorm { name, norm }: &NamedNorm<K>,
    ) -> Matrix<B> {
        let sums = self.clone();
        let x = B::untracked(x);
        let name = name.clone();
        let norm = norm.clone();
        ops::watch(normed, move |grad| sums.add(&name, K::norm_gradient(grad, x.clone(), &norm)))
    }

    /// For the norms of queries and of keys, which are part of the rotation's kernel.
    pub(crate) fn watch_rotation<B: Fused<Base = K>>(
        &self,
        qkv: Matrix<B>,
        rotated: Matrix<B>,
        rotary: Rotary<K>,
        norms: &[NamedNorm<K>; 2],
        batch: &K::Batch,
    ) -> Matrix<B> {
        let sums = self.clone();
        let qkv = B::untracked(qkv);
        let norms = norms.each_ref().map(|named| (named.name.clone(), named.norm.clone()));
        let turn_alone = Rotary { norms: None, ..rotary };
        let batch = batch.clone();
        ops::watch(rotated, move |grad| {
            let by_normed = K::rotate_backward(grad, None, &turn_alone, &batch);
            for ((name, norm), columns) in norms.iter().zip(sums.heads.columns()) {
                let own = |all: &Matrix<K>| all.clone().narrow(1, columns.start, columns.len());
                sums.add(name, K::norm_gradient(own(&by_normed), own(&qkv), norm));
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use burn::backend::Autodiff;
    use burn::tensor::TensorData;
    use rollcage_kernels::cpu::Cpu;
    use rollcage_kernels::{Derivatives, Extent, Layout, Run, read};
    use serde_json::Value;

    use super::*;
    use crate::Pass;
    use crate::files::read_json;
    use crate::testing::{load, original, tensors_in};

    /// Adds the gradient of the loss that `tests/oracle.py` describes under `weight_grads`.
    fn backward(model: &Transformer<Cpu>, ids: &[u32], gradients: &WeightGradients<Cpu>) {
        let tokens = &ids[..ids.len() - 1];
        let len = tokens.len();
        let run = Run { rows: len, context: vec![Extent { slot: 0, len }] };
        let layout = Arc::new(Layout::new(&[run]));
        let outputs = Vec::from_iter(len / 2..len);
        let target = |row: &usize| Target { token: ids[row + 1], temperature: 0.8, allowed: None };
        let targets = Vec::from_iter(outputs.iter().map(target));
        let batch = &Cpu::packed_batch(model.rows(tokens, &layout, &outputs), model.device());
        let rotations = &model.rotations(len);
        let mut pass = Pass::new(model, None, batch, rotations);
        pass.gradients = Some(gradients);

        let input = Matrix::<Autodiff<Cpu>>::from_inner(pass.embed()).require_grad();
        let layers = 0..model.architecture().layers.len();
        let first = pass.enter(0, input.clone().into());
        let hidden =
            layers.fold(first, |stream, index| pass.packed_layer(index, stream)).normed.value;
        let derivatives = Derivatives::LogprobAndEntropy;
        let scores = ops::score(hidden.clone(), model.head(), &targets, derivatives);
        let scores = gradients.watch_head(hidden, scores, model, &targets);
        let slopes = TensorData::new([-1f32, -0.3].repeat(targets.len()), [targets.len(), 2]);
        let grads = ops::seed(scores, Matrix::from_data(slopes, model.device())).backward();
        gradients.add_embedding(model.architecture(), tokens, input.grad(&grads).unwrap());
    }

    #[test]
    #[cfg_attr(not(feature = "installed"), ignore = "scripts/test runs it")]
    fn the_gradient_of_every_weight_equals_pytorchs() {
        let length = |values: &[f32]| values.iter().map(|value| value * value).sum::<f32>().sqrt();
        for name in ["llama-tied", "llama-biased", "qwen3", "smollm3", "olmo2", "gemma3"] {
            let files = original(name);
            let model = load(&files);
            let gradients = WeightGradients::new(model.architecture());
            let expected: Value = read_json(&files.folder.join("expected.json")).unwrap();
            for sequence in expected["logprobs"].as_array().unwrap() {
                let ids: Vec<u32> = serde_json::from_value(sequence["ids"].clone()).unwrap();
                backward(&model, &ids, &gradients);
            }

            let ours = gradients.take();
            let theirs = tensors_in(&files.folder.join(expected["weight_grads"].as_str().unwrap()));
            assert_eq!(Vec::from_iter(ours.keys()), Vec::from_iter(theirs.keys()), "{name}");
            let mut worst = 0f32;
            for ((tensor, ours), (_, bytes)) in ours.into_iter().zip(theirs.values()) {
                let ours = read(ours);
                let theirs: Vec<f32> = bytemuck::pod_collect_to_vec(bytes);
                assert_eq!(ours.len(), theirs.len(), "{name}: {tensor}");
                let errors = Vec::from_iter(ours.iter().zip(&theirs).map(|(a, b)| a - b));
                let error = length(&errors) / length(&theirs);
                assert!(error < 1e-3, "{name}: {tensor} is off by {error}");
                worst = worst.max(error);
            }
            println!("{name}: the worst of {} tensors is off by {worst:.1e}", theirs.len());
        }
    }
}
