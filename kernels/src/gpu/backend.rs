//! [`Kernels`] for any CubeCL runtime.

use burn::tensor::Tensor;
use burn_cubecl::CubeRuntime;

use super::attention::{KvCache, packed};
use super::buffer::Dense;
use super::linear::{self, Weight};
use super::{Gpu, Mode, head, rowwise, sampling};
use crate::{
    Derivatives, Draw, Drawn, Heads, Kernels, Layout, LinearGrads, Lora, Matrix, Rotation, Scores,
    Target,
};

fn angles<R: CubeRuntime>(rotation: &Rotation<Gpu<R>>) -> [Dense<R>; 2] {
    [rotation.cos.clone(), rotation.sin.clone()].map(Dense::new)
}

impl<R: CubeRuntime> Kernels for Gpu<R> {
    type Frozen = Weight<R>;
    type KvCache = KvCache<R>;
    /// The output, and the logarithm of each softmax's denominator.
    type Attended = [Dense<R>; 2];

    fn element_bytes() -> usize {
        Mode::of::<R>().precision.dtype().size()
    }

    fn narrowed<const D: usize>(values: Tensor<Self, D>) -> Tensor<Self, D> {
        values.cast(Mode::of::<R>().precision.dtype())
    }

    fn peak_bytes(device: &Self::Device) -> Option<u64> {
        // The pools never shrink.
        R::client(device).memory_usage().ok().map(|usage| usage.bytes_reserved)
    }

    fn in_each_mode(device: &Self::Device, work: &mut dyn FnMut(String)) {
        Mode::each(&R::client(device), |mode| work(mode.to_string()));
    }

    fn freeze(
        weight: &[f32],
        shape: [usize; 2],
        bias: Option<Vec<f32>>,
        device: &Self::Device,
    ) -> Weight<R> {
        Weight::new(weight, shape, bias, device)
    }

    fn embed(table: &Weight<R>, ids: &[u32]) -> Matrix<Self> {
        linear::gather(&table.matrix, ids).matrix()
    }

    fn linear(
        x: Matrix<Self>,
        weight: &Weight<R>,
        lora: Option<&Lora<Self>>,
    ) -> (Matrix<Self>, Option<Matrix<Self>>) {
        let (output, reduced) = linear::forward(&Dense::new(x), weight, lora);
        (output.matrix(), reduced.map(Dense::matrix))
    }

    fn linear_backward(
        grad: Matrix<Self>,
        weight: &Weight<R>,
        lora: Option<(&Lora<Self>, Matrix<Self>, Matrix<Self>)>,
    ) -> LinearGrads<Self> {
        let lora = lora.map(|(lora, x, reduced)| (lora, [x, reduced].map(Dense::new)));
        linear::backward(&Dense::new(grad), weight, lora)
    }

    fn rms_norm(x: Matrix<Self>, weight: Tensor<Self, 1>, epsilon: f32) -> Matrix<Self> {
        rowwise::rms_norm(&Dense::new(x), None, &Dense::new(weight), epsilon).matrix()
    }

    fn rms_norm_backward(
        grad: Matrix<Self>,
        x: Matrix<Self>,
        weight: Tensor<Self, 1>,
        epsilon: f32,
    ) -> Matrix<Self> {
        let [grad, x] = [grad, x].map(Dense::new);
        rowwise::rms_norm(&x, Some(&grad), &Dense::new(weight), epsilon).matrix()
    }

    fn rope(x: Matrix<Self>, rotation: &Rotation<Self>) -> Matrix<Self> {
        rowwise::rope(&Dense::new(x), angles(rotation), 1.0).matrix()
    }

    fn rope_backward(grad: Matrix<Self>, rotation: &Rotation<Self>) -> Matrix<Self> {
        rowwise::rope(&Dense::new(grad), angles(rotation), -1.0).matrix()
    }

    fn swiglu(gate: Matrix<Self>, up: Matrix<Self>) -> Matrix<Self> {
        rowwise::swiglu(&Dense::new(gate), &Dense::new(up)).matrix()
    }

    fn swiglu_backward(
        grad: Matrix<Self>,
        gate: Matrix<Self>,
        up: Matrix<Self>,
    ) -> [Matrix<Self>; 2] {
        rowwise::swiglu_backward([grad, gate, up].map(Dense::new)).map(Dense::matrix)
    }

    fn attention(
        qkv: [Matrix<Self>; 3],
        heads: Heads,
        layout: &Layout,
    ) -> (Matrix<Self>, Self::Attended) {
        let attended = packed::forward(&qkv.map(Dense::new), heads, layout);
        (attended[0].clone().matrix(), attended)
    }

    fn attention_backward(
        grad: Matrix<Self>,
        qkv: [Matrix<Self>; 3],
        attended: &Self::Attended,
        heads: Heads,
        layout: &Layout,
    ) -> [Matrix<Self>; 3] {
        packed::backward(&Dense::new(grad), &qkv.map(Dense::new), attended, heads, layout)
            .map(Dense::matrix)
    }

    fn kv_cache(heads: Heads, pages: usize, device: &Self::Device) -> KvCache<R> {
        KvCache::new(heads, pages, device)
    }

    fn paged_attention(
        qkv: [Matrix<Self>; 3],
        cache: &mut KvCache<R>,
        layout: &Layout,
    ) -> Matrix<Self> {
        cache.attend(&qkv.map(Dense::new), layout).matrix()
    }

    fn score(
        hidden: Matrix<Self>,
        head: &Weight<R>,
        targets: &[Target],
        derivatives: Derivatives,
    ) -> Scores<Self> {
        head::score(hidden, &head.matrix, targets, derivatives)
    }

    fn sample(hidden: Matrix<Self>, head: &Weight<R>, draws: &[Draw]) -> Vec<Drawn> {
        sampling::sample(hidden, &head.matrix, draws)
    }
}
