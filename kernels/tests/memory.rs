//! A process of its own, so that its peak memory is this test's.
#![cfg(target_os = "linux")]

use std::convert::Infallible;

use burn::tensor::{Tensor, TensorData};
use rollcage_kernels::cpu::Cpu;
use rollcage_kernels::{Derivatives, Kernels, Target};

#[test]
fn the_head_never_holds_a_long_sequences_logits() {
    let (rows, vocab, device) = (4096, 150_000, Default::default());
    let halves = |count| Ok::<_, Infallible>(TensorData::new(vec![0.5f32; count], [count]));
    let Ok(head) = Cpu::freeze(halves, [vocab, 2].into(), &device);
    let targets = vec![Target { token: 7, temperature: 1.0, allowed: None }; rows];
    let scores =
        Cpu::score(Tensor::ones([rows, 2], &device), &head, &targets, Derivatives::Logprob);

    let uniform = (vocab as f32).ln();
    assert!(
        scores.values.into_data().iter::<f32>().all(|value| (value.abs() - uniform).abs() < 1e-4)
    );
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let peak_kib: usize =
        status.split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap();
    assert!(peak_kib * 1024 < rows * vocab * size_of::<f32>() / 10, "{peak_kib} KiB");
}
