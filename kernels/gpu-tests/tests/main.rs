//! What `rollcage doctor` cannot reach on software Vulkan.
#![cfg(target_os = "linux")]

mod nvrtc;

use burn::tensor::Tensor;
use burn_wgpu::WgpuRuntime;
use rollcage_kernels::gpu::Mode;
use rollcage_kernels::gpu::wgpu::{self, Wgpu};
use rollcage_kernels::{Kernels, read};

#[test]
fn the_products_that_hardware_gets_are_right_tuned_or_not() {
    Mode { is_software: false, ..wgpu::open().unwrap().mode }.choose::<WgpuRuntime>();
    for side in [5, 256] {
        let weight = Vec::from_iter((0..side * side).map(|i| f32::from(i % side < i / side)));
        let weight = Wgpu::freeze(&weight, [side, side], None, &Default::default());
        let ones = Wgpu::narrowed(Tensor::ones([side, side], &Default::default()));
        let sums = read(Wgpu::linear(ones, &weight, None).0);
        assert_eq!(sums, Vec::from_iter((0..side * side).map(|i| (i % side) as f32)));
    }
}
