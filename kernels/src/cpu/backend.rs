//! Hands burn's tensors to the CPU kernels and back, without copies.

use std::sync::Arc;

use burn::backend::flex::FlexTensor;
use burn::tensor::{Tensor, TensorData, TensorPrimitive};

use super::buffer::{View, fill_rows};
use super::kv_cache::KvCache;
use super::linear::{self, Update, Weight};
use super::{Cpu, attention, bf16, head, is_bf16, pool, rowwise, sampling};
use crate::{
    Derivatives, Draw, Drawn, Heads, Kernels, Layout, LinearGrads, Lora, Matrix, Rotation, Scores,
    Target,
};

/// A tensor's floats, contiguous. A vector counts as one row.
struct Dense {
    tensor: FlexTensor,
    cols: usize,
}

impl Dense {
    fn new<const D: usize>(tensor: Tensor<Cpu, D>) -> Self {
        let cols = tensor.dims()[D - 1];
        let tensor = tensor.into_primitive().tensor();
        Self { tensor: if tensor.is_contiguous() { tensor } else { tensor.to_contiguous() }, cols }
    }

    fn values(&self) -> &[f32] {
        self.tensor.as_slice().expect("the tensor is contiguous f32")
    }

    fn view(&self) -> View<'_> {
        View::new(self.values(), self.cols)
    }

    fn shape(&self) -> [usize; 2] {
        self.view().shape()
    }

    /// A function from a row's number to its floats.
    fn rows<'a>(&'a self) -> impl Fn(usize) -> &'a [f32] + Sync {
        let (values, cols) = (self.values(), self.cols);
        move |row| &values[row * cols..][..cols]
    }
}

fn matrix(values: Vec<f32>, cols: usize) -> Matrix<Cpu> {
    let shape = [values.len() / cols, cols];
    let tensor = FlexTensor::from_data(TensorData::new(values, shape));
    Tensor::from_primitive(TensorPrimitive::Float(tensor))
}

fn map_rows(shape: [usize; 2], fill: impl Fn(usize, &mut [f32]) + Sync) -> Matrix<Cpu> {
    let [values] = fill_rows(shape, |row, [out]| fill(row, out));
    matrix(values, shape[1])
}

/// As the KV cache and the head's product see it, for the paths that go past them.
fn as_stored(x: Matrix<Cpu>) -> Dense {
    let x = Dense::new(x);
    if !is_bf16() {
        return x;
    }
    let rows = x.rows();
    Dense::new(map_rows(x.shape(), |row, out| bf16::round(out, rows(row))))
}

fn with_update<T>(lora: &Lora<Cpu>, work: impl FnOnce(Update) -> T) -> T {
    let (a, b) = (Dense::new(lora.a.clone()), Dense::new(lora.b.clone()));
    work(Update { a: a.view(), b: b.view(), scale: lora.scale })
}

fn rotate(x: Matrix<Cpu>, rotation: &Rotation<Cpu>, direction: f32) -> Matrix<Cpu> {
    let [x, cos, sin] = [x, rotation.cos.clone(), rotation.sin.clone()].map(Dense::new);
    let (shape, x, cos, sin) = (x.shape(), x.rows(), cos.rows(), sin.rows());
    map_rows(shape, |row, out| rowwise::rope(out, x(row), cos(row), sin(row), direction))
}

impl Kernels for Cpu {
    type Frozen = Arc<Weight>;
    type KvCache = KvCache;
    type Attended = ();

    fn stored_bytes() -> usize {
        if is_bf16() { 2 } else { 4 }
    }

    /// burn keeps a running sum in f32, which small terms no longer move once there are millions.
    fn norm(vector: Tensor<Self, 1>) -> f64 {
        let vector = Dense::new(vector);
        let squares = vector.values().iter().map(|&value| f64::from(value).powi(2));
        // Past f32's range the length is infinite, as on a GPU.
        f64::from(squares.sum::<f64>() as f32).sqrt()
    }

    fn in_each_mode(_: &Self::Device, work: &mut dyn FnMut(String)) {
        work(if is_bf16() { "bf16" } else { "f32" }.into());
    }

    fn enter<T: Send>(_: &Self::Device, work: impl FnOnce() -> T + Send) -> T {
        pool::enter(work)
    }

    fn freeze(
        weight: &[f32],
        shape: [usize; 2],
        bias: Option<Vec<f32>>,
        _: &Self::Device,
    ) -> Arc<Weight> {
        Arc::new(Weight::new(weight, shape, bias))
    }

    fn embed(table: &Arc<Weight>, ids: &[u32]) -> Matrix<Cpu> {
        map_rows([ids.len(), table.inputs()], |row, out| table.copy_row(ids[row], out))
    }

    fn linear(
        x: Matrix<Cpu>,
        weight: &Arc<Weight>,
        lora: Option<&Lora<Cpu>>,
    ) -> (Matrix<Cpu>, Option<Matrix<Cpu>>) {
        let x = Dense::new(x);
        let (output, reduced) = match lora {
            Some(lora) => with_update(lora, |update| weight.apply(x.view(), Some(update))),
            None => weight.apply(x.view(), None),
        };
        let reduced = reduced.zip(lora).map(|(values, lora)| matrix(values, lora.a.dims()[1]));
        (matrix(output, weight.outputs()), reduced)
    }

    fn linear_backward(
        grad: Matrix<Cpu>,
        weight: &Arc<Weight>,
        lora: Option<(&Lora<Cpu>, Matrix<Cpu>, Matrix<Cpu>)>,
    ) -> LinearGrads<Cpu> {
        let grad = Dense::new(grad);
        let Some((lora, x, reduced_x)) = lora else {
            let (input, _) = weight.apply_transposed(grad.view(), None);
            return LinearGrads { input: matrix(input, weight.inputs()), lora: None };
        };
        let (x, reduced_x) = (Dense::new(x), Dense::new(reduced_x));
        let rank = reduced_x.cols;
        let (input, reduced_grad) =
            with_update(lora, |update| weight.apply_transposed(grad.view(), Some(update)));
        let reduced_grad = reduced_grad.expect("an update yields its reduced input");
        let reduced_grad = View::new(&reduced_grad, rank);
        let [a, b] = linear::update_grads(x.view(), reduced_x.view(), grad.view(), reduced_grad);
        LinearGrads {
            input: matrix(input, weight.inputs()),
            lora: Some([matrix(a, rank), matrix(b, weight.outputs())]),
        }
    }

    fn rms_norm(x: Matrix<Cpu>, weight: Tensor<Cpu, 1>, epsilon: f32) -> Matrix<Cpu> {
        let (x, weight) = (Dense::new(x), Dense::new(weight));
        let (shape, x, weight) = (x.shape(), x.rows(), weight.values());
        map_rows(shape, |row, out| rowwise::rms_norm(out, x(row), weight, epsilon))
    }

    fn rms_norm_backward(
        grad: Matrix<Cpu>,
        x: Matrix<Cpu>,
        weight: Tensor<Cpu, 1>,
        epsilon: f32,
    ) -> Matrix<Cpu> {
        let (grad, x, weight) = (Dense::new(grad), Dense::new(x), Dense::new(weight));
        let (shape, grad, x, weight) = (x.shape(), grad.rows(), x.rows(), weight.values());
        map_rows(shape, |row, out| {
            rowwise::rms_norm_backward(out, grad(row), x(row), weight, epsilon)
        })
    }

    fn rope(x: Matrix<Cpu>, rotation: &Rotation<Cpu>) -> Matrix<Cpu> {
        rotate(x, rotation, 1.0)
    }

    fn rope_backward(grad: Matrix<Cpu>, rotation: &Rotation<Cpu>) -> Matrix<Cpu> {
        rotate(grad, rotation, -1.0)
    }

    fn swiglu(gate: Matrix<Cpu>, up: Matrix<Cpu>) -> Matrix<Cpu> {
        let [gate, up] = [gate, up].map(Dense::new);
        let (shape, gate, up) = (gate.shape(), gate.rows(), up.rows());
        map_rows(shape, |row, out| rowwise::swiglu(out, gate(row), up(row)))
    }

    fn swiglu_backward(grad: Matrix<Cpu>, gate: Matrix<Cpu>, up: Matrix<Cpu>) -> [Matrix<Cpu>; 2] {
        let [grad, gate, up] = [grad, gate, up].map(Dense::new);
        let (shape, grad, gate, up) = (gate.shape(), grad.rows(), gate.rows(), up.rows());
        fill_rows(shape, |row, out| rowwise::swiglu_backward(out, grad(row), gate(row), up(row)))
            .map(|values| matrix(values, shape[1]))
    }

    fn attention([q, k, v]: [Matrix<Cpu>; 3], heads: Heads, layout: &Layout) -> (Matrix<Cpu>, ()) {
        let (q, [k, v]) = (Dense::new(q), [k, v].map(as_stored));
        let batch = attention::Batch::new(k.view(), v.view(), heads);
        (matrix(attention::forward(q.values(), &batch, heads, layout), q.cols), ())
    }

    fn attention_backward(
        grad: Matrix<Cpu>,
        [q, k, v]: [Matrix<Cpu>; 3],
        (): &(),
        heads: Heads,
        layout: &Layout,
    ) -> [Matrix<Cpu>; 3] {
        let ([grad, q], [k, v]) = ([grad, q].map(Dense::new), [k, v].map(as_stored));
        let batch = attention::Batch::new(k.view(), v.view(), heads);
        let [dq, dk, dv] = attention::backward(grad.values(), q.values(), &batch, heads, layout);
        [matrix(dq, q.cols), matrix(dk, k.cols), matrix(dv, v.cols)]
    }

    fn kv_cache(heads: Heads, pages: usize, _: &Self::Device) -> KvCache {
        KvCache::new(heads, pages)
    }

    fn discard_pages(cache: &mut KvCache, pages: &[usize]) {
        cache.discard(pages);
    }

    fn paged_attention(qkv: [Matrix<Cpu>; 3], cache: &mut KvCache, layout: &Layout) -> Matrix<Cpu> {
        let [q, k, v] = qkv.map(Dense::new);
        cache.append(k.values(), v.values(), &layout.slots);
        matrix(attention::forward(q.values(), cache, cache.heads, layout), q.cols)
    }

    fn score(
        hidden: Matrix<Cpu>,
        head: &Arc<Weight>,
        targets: &[Target],
        derivatives: Derivatives,
    ) -> Scores<Cpu> {
        let hidden = as_stored(hidden);
        let (values, derivatives) = head::score(hidden.values(), head, targets, derivatives);
        Scores {
            values: matrix(values, 2),
            derivatives: derivatives
                .into_iter()
                .map(|values| matrix(values, hidden.cols))
                .collect(),
        }
    }

    fn sample(hidden: Matrix<Cpu>, head: &Arc<Weight>, draws: &[Draw]) -> Vec<Drawn> {
        sampling::sample(as_stored(hidden).values(), head, draws)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_values_count_in_a_long_vectors_norm() {
        let mut values = vec![0.001; 9_000_000];
        values[..64].fill(8.0);
        let vector = Tensor::from_data(TensorData::new(values, [9_000_000]), &Default::default());
        let expected = (64.0 * 64.0 + 9.0f64).sqrt();
        assert!((Cpu::norm(vector) / expected - 1.0).abs() < 1e-6);
    }
}
