//! The best that a device does, as a yardstick for a workload.

use std::convert::Infallible;
use std::time::Instant;

use burn::tensor::{Tensor, TensorData};

use crate::{Kernels, Matrix, Nonlinearity, read};

/// Seconds for one `work`, at best, when several are queued together.
fn seconds<K: Kernels>(device: &K::Device, work: impl Fn() -> Matrix<K> + Sync) -> f64 {
    const QUEUED: usize = 4;
    let round = |_| {
        let start = Instant::now();
        let last = K::enter(device, || (0..QUEUED).map(|_| work()).reduce(|_, later| later));
        last.map(|last| read(last.slice([0..1, 0..1])));
        start.elapsed().as_secs_f64() / QUEUED as f64
    };
    // The first round also compiles and tunes.
    (0..3).map(round).fold(f64::INFINITY, f64::min)
}

/// Of a product of two square matrices of this side.
pub fn flops_per_second<K: Kernels>(side: usize, device: &K::Device) -> f64 {
    let values = Vec::from_iter((0..side * side).map(|i| (i % 251) as f32 / 256.0 - 0.5));
    let mut unread = values.iter().copied();
    let next = |count| {
        Ok::<_, Infallible>(TensorData::new(unread.by_ref().take(count).collect(), [count]))
    };
    let Ok(weight) = K::freeze(next, [side, side].into(), device);
    let x = K::narrowed(Tensor::from_data(TensorData::new(values, [side, side]), device));
    2.0 * (side as f64).powi(3)
        / seconds(device, || <K as Kernels>::linear(x.clone(), &weight, None).0)
}

/// Of an operation that writes this many bytes and reads twice as many.
pub fn bytes_per_second<K: Kernels>(bytes: usize, device: &K::Device) -> f64 {
    let shape = [bytes / K::element_bytes() / 4096, 2 * 4096];
    let gate_up = K::narrowed(Tensor::<K, 2>::ones(shape, device));
    3.0 * bytes as f64 / seconds(device, || K::gated(gate_up.clone().into(), Nonlinearity::Silu))
}
