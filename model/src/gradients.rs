//! The gradients of a model's own weights, by their places in its table.
//!
//! Each `watch_` method takes an operation's input and output, and returns the output. The backward
//! pass then leaves the gradient of the operation's weights here as it goes by.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use burn::tensor::Tensor;
use rollcage_kernels::ops::{self, Activation, Watcher};
use rollcage_kernels::{Derivatives, Fused, Kernels, Matrix, Rotary, Target, read};

use crate::Transformer;
use crate::small::{PlacedNorm, Places};

struct Sums<K: Kernels> {
    matrices: BTreeMap<usize, Matrix<K>>,
    /// By their starts, each in the order in which its kernel reads it.
    small: BTreeMap<usize, (Places, Matrix<K>)>,
}

/// The sums over all backward passes since they were last taken. Clones share them.
#[derive(Clone)]
pub struct WeightGradients<K: Kernels> {
    /// It is hollow.
    model: Transformer<K>,
    sums: Arc<Mutex<Sums<K>>>,
}

impl<K: Kernels> WeightGradients<K> {
    pub fn new(model: &Transformer<K>) -> Self {
        let sums = Sums { matrices: BTreeMap::new(), small: BTreeMap::new() };
        Self { model: model.hollowed(), sums: Arc::new(Mutex::new(sums)) }
    }

    fn sums(&self) -> MutexGuard<'_, Sums<K>> {
        self.sums.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Of the matrices that have one, each as its block of the table.
    pub fn take_matrices(&self) -> Vec<(usize, Tensor<K, 1>)> {
        let all = std::mem::take(&mut self.sums().matrices).into_iter();
        all.map(|(matrix, sum)| (matrix, sum.flatten(0, 1))).collect()
    }

    /// As the table's first block.
    pub fn take_small(&self) -> Vec<f32> {
        let mut block = vec![0.0; self.model.table().small().len()];
        let all = std::mem::take(&mut self.sums().small);
        for (places, sum) in all.into_values() {
            for (index, slope) in read(sum).into_iter().enumerate() {
                block[places.of(index)] = slope;
            }
        }
        block
    }

    pub(crate) fn add_small(&self, places: &Places, mut gradient: Matrix<K>) {
        let earlier = self.sums().small.remove(&places.start);
        if let Some((_, earlier)) = earlier {
            gradient = earlier + gradient;
        }
        self.sums().small.insert(places.start, (places.clone(), gradient));
    }

    /// `add` gets the sum so far, and gives the new one.
    fn add(&self, matrix: usize, add: impl FnOnce(Option<Matrix<K>>) -> Matrix<K>) {
        let earlier = self.sums().matrices.remove(&matrix);
        let sum = add(earlier);
        self.sums().matrices.insert(matrix, sum);
    }

    /// The same, where the first sum is zero.
    fn add_to_zeros(&self, matrix: usize, add: impl FnOnce(Matrix<K>) -> Matrix<K>) {
        let zeros =
            || Matrix::zeros(self.model.table().products[matrix].shape, self.model.device());
        self.add(matrix, |sum| add(sum.unwrap_or_else(zeros)));
    }

    pub(crate) fn add_embedding(&self, matrix: usize, grad: Matrix<K>, scale: f32, tokens: &[u32]) {
        self.add_to_zeros(matrix, |sum| K::embedding_gradient(grad, scale, tokens, sum));
    }

    pub(crate) fn add_linear(&self, matrix: usize, grad: Matrix<K>, x: Matrix<K>) {
        let product = &self.model.table().products[matrix];
        let mut first = 0;
        for (part, bias) in product.parts.iter().zip(&product.biases) {
            if let Some(start) = *bias {
                let own = grad.clone().narrow(1, first, part.shape[0]);
                self.add_small(&Places::straight(start), K::bias_gradient(own));
            }
            first += part.shape[0];
        }
        self.add(matrix, |sum| K::weight_gradient(grad, x, sum));
    }

    fn add_experts(&self, matrix: usize, grad: Matrix<K>, x: Matrix<K>, choices: &K::Choices) {
        /// A bias is a weight whose input is 1. A GPU's products want this many inputs.
        const ONES: usize = 8;
        let product = &self.model.table().products[matrix];
        if let [Some(start)] = product.biases[..] {
            let device = self.model.device();
            let ones = K::narrowed(Matrix::ones([grad.dims()[0], ONES], device));
            let zeros = Matrix::zeros([product.shape[0], ONES], device);
            let of_bias = K::expert_gradient(grad.clone(), ones, choices, zeros);
            self.add_small(&Places::straight(start), of_bias.narrow(1, 0, 1));
        }
        self.add_to_zeros(matrix, |sum| K::expert_gradient(grad, x, choices, sum));
    }

    /// Is shown the gradients of small tensors, which belong in these places.
    pub(crate) fn watcher<const N: usize>(&self, places: [Places; N]) -> Watcher<[Matrix<K>; N]> {
        let sums = self.clone();
        Box::new(move |gradients| {
            places
                .iter()
                .zip(gradients)
                .for_each(|(places, gradient)| sums.add_small(places, gradient));
        })
    }

    pub fn watch_head<B: Fused<Base = K>>(
        &self,
        hidden: Matrix<B>,
        scores: Matrix<B>,
        head: &K::Frozen,
        targets: &[Target],
        derivatives: Derivatives,
    ) -> Matrix<B> {
        let sums = self.clone();
        let hidden = B::untracked(hidden);
        let head = head.clone();
        let targets = targets.to_vec();
        ops::watch(scores, move |grad| {
            sums.add_to_zeros(sums.model.table().head, |sum| {
                K::head_gradient(grad, hidden.clone(), &head, &targets, derivatives, sum)
            });
        })
    }

    /// Experts come with the `choices` of them.
    pub(crate) fn watch_product<B: Fused<Base = K>>(
        &self,
        matrix: usize,
        x: &Activation<B>,
        output: Matrix<B>,
        choices: Option<K::Choices>,
    ) -> Matrix<B> {
        let sums = self.clone();
        let input = x.again();
        ops::watch(output, move |grad| match &choices {
            Some(choices) => sums.add_experts(matrix, grad, input(), choices),
            None => sums.add_linear(matrix, grad, input()),
        })
    }

    pub(crate) fn watch_norm<B: Fused<Base = K>>(
        &self,
        x: Matrix<B>,
        normed: Matrix<B>,
        PlacedNorm { places, norm }: &PlacedNorm<K>,
    ) -> Matrix<B> {
        let sums = self.clone();
        let x = B::untracked(x);
        let places = places.clone();
        let norm = norm.clone();
        ops::watch(normed, move |grad| {
            sums.add_small(&places, K::norm_gradient(grad, x.clone(), &norm))
        })
    }

    /// For the norms of queries and of keys, which are part of the rotation's kernel.
    pub(crate) fn watch_rotation<B: Fused<Base = K>>(
        &self,
        qkv: Matrix<B>,
        rotated: Matrix<B>,
        rotary: Rotary<K>,
        norms: &[PlacedNorm<K>; 2],
        batch: &K::Batch,
    ) -> Matrix<B> {
        let sums = self.clone();
        let qkv = B::untracked(qkv);
        let norms = norms.each_ref().map(|placed| (placed.places.clone(), placed.norm.clone()));
        let turn_alone = Rotary { norms: None, normalizes_values: false, ..rotary };
        let batch = batch.clone();
        ops::watch(rotated, move |grad| {
            let by_normed = K::rotate_backward(grad, None, &turn_alone, &batch);
            for ((places, norm), columns) in norms.iter().zip(turn_alone.heads.columns()) {
                let own = |all: &Matrix<K>| all.clone().narrow(1, columns.start, columns.len());
                sums.add_small(places, K::norm_gradient(own(&by_normed), own(&qkv), norm));
            }
        })
    }
}
