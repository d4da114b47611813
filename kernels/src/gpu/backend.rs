//! [`Kernels`] for any CubeCL runtime.

use std::convert::Infallible;

use burn::tensor::Tensor;
use burn_cubecl::CubeRuntime;

use super::attention::{KvCache, packed};
use super::buffer::Dense;
use super::weight::Weight;
use super::{Gpu, Mode, head, linear, memory, product, rowwise, sampling};
use crate::device::device_failed;
use crate::{
    Derivatives, Draw, Drawn, Heads, Kernels, Layout, LinearGrads, Lora, Matrix, MemoryPeaks,
    Rotation, Scores, Target,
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
        Mode::of::<R>().precision.bytes()
    }

    fn narrowed<const D: usize>(values: Tensor<Self, D>) -> Tensor<Self, D> {
        values.cast(Mode::of::<R>().precision.dtype())
    }

    /// CubeCL prepares a launch on the caller's thread and makes it on the device's. They wait for
    /// each other by spinning, which is many times slower if they have to share a core. So with one
    /// compute thread, the device's does both.
    fn enter<T: Send>(device: &Self::Device, work: impl FnOnce() -> T + Send) -> T {
        if crate::cpu::threads() > 1 {
            return work();
        }
        let mut result = None;
        let done = R::client(device).exclusive(|| result = Some(work()));
        done.unwrap_or_else(|error| device_failed(&error));
        result.expect("the work is done")
    }

    fn release_idle_memory(device: &Self::Device) {
        memory::release::<R>(device);
    }

    fn memory_peaks(device: &Self::Device) -> Option<MemoryPeaks> {
        Some(memory::peaks::<R>(device))
    }

    fn with_each_product(
        device: &Self::Device,
        work: &mut dyn FnMut() -> f32,
    ) -> Vec<(&'static str, f32)> {
        product::with_each::<R>(device, work)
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
        let mut values = weight.iter().copied();
        let next = |count| Ok::<_, Infallible>(values.by_ref().take(count).collect());
        let Ok(weight) = Weight::read(next, shape, bias, device);
        weight
    }

    fn freeze_from<Error>(
        next: impl FnMut(usize) -> Result<Vec<f32>, Error>,
        shape: [usize; 2],
        bias: Option<Vec<f32>>,
        device: &Self::Device,
    ) -> Result<Weight<R>, Error> {
        Weight::read(next, shape, bias, device)
    }

    fn embed(table: &Weight<R>, ids: &[u32]) -> Matrix<Self> {
        linear::gather(&table.matrix, ids).matrix()
    }

    /// burn's own kernel reads past the end of `rows` when there are more columns than that.
    fn select_rows(x: Matrix<Self>, rows: &[u32]) -> Matrix<Self> {
        if rows.is_empty() {
            return Matrix::empty([0, x.dims()[1]], (&x.device(), x.dtype()));
        }
        linear::gather(&Dense::new(x), rows).matrix()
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
