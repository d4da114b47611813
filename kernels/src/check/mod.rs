//! Compares a device's kernels, forward and backward, with their plain burn versions on the CPU,
//! on seeded shapes that include single rows and sizes that fit no tile.

mod attention;
mod bench;
mod decode;
mod experts;
mod gradients;
mod head;
mod layers;
mod linear;
mod products;
mod recurrent;

use self::bench::{Bench, worst};
use crate::Kernels;

/// The worst error of one operation over all its shapes, outputs and gradients.
#[derive(Clone, Debug)]
pub struct Check {
    pub operation: String,
    /// Which of the device's sets of kernels ran.
    pub mode: String,
    /// As a share of the largest reference value.
    pub error: f32,
    pub tolerance: f32,
}

impl Check {
    pub fn passed(&self) -> bool {
        self.error <= self.tolerance
    }
}

/// Checks every kernel, in each of the device's modes, and tells `report` as it goes.
pub fn kernels<K: Kernels>(device: &K::Device, report: &mut dyn FnMut(Check)) {
    type Case<K> = fn(&mut Bench<K>) -> Vec<f32>;
    let cases: [(&str, Case<K>); 19] = [
        ("linear + LoRA", linear::linear),
        ("linear in NF4", linear::quantized),
        ("residual + RMSNorm", layers::rms_norm),
        ("query and key norms + RoPE", layers::rotate),
        ("gates", layers::gated),
        ("scaling, joining and picking", layers::columns),
        ("selection of outputs", layers::select_outputs),
        ("packed attention", attention::packed),
        ("paged attention", attention::paged),
        ("recurrence in chunks", recurrent::packed),
        ("carried recurrence", recurrent::carried),
        ("routing + mixing of experts", experts::routing),
        ("grouped product + LoRA", experts::grouped),
        ("head + log-softmax", head::score),
        ("embedding + sampling", head::embed_and_sample),
        ("gradients of weights", gradients::of_weights),
        ("gradients of sinks and decays", |bench| {
            [attention::sinks(bench), recurrent::weights(bench)].concat()
        }),
        ("AdamW", gradients::adamw),
        ("replayed decode step", decode::replayed),
    ];
    let mut is_usual_mode = true;
    K::in_each_mode(device, &mut |mode| {
        let mut bench = Bench::new(device);
        let tolerance = bench.tolerance();
        let mut tell = |operation: String, error| {
            report(Check { operation, mode: mode.clone(), error, tolerance });
            K::release_idle_memory(device);
        };
        for (operation, case) in cases {
            tell(operation.into(), worst(case(&mut bench)));
        }
        if std::mem::take(&mut is_usual_mode) {
            tell("large products".into(), products::large(&mut bench));
            for (name, error) in K::with_each_product(device, &mut || products::large(&mut bench)) {
                tell(format!("product `{name}`"), error);
            }
        }
    });
}

#[cfg(test)]
mod tests {
    use super::bench::Tracked;
    use super::*;
    use crate::cpu::Cpu;

    /// The GPU's kernels are checked through `rollcage doctor`.
    #[test]
    fn every_cpu_kernel_equals_its_plain_version() {
        let mut checks = Vec::new();
        kernels::<Cpu>(&Default::default(), &mut |check| checks.push(check));
        assert!(checks.len() == 20 && checks.iter().all(Check::passed), "{checks:#?}");
    }

    #[test]
    fn a_wrong_gradient_or_a_nan_fails_the_check() {
        let mut bench = Bench::<Cpu>::new(&Default::default());
        let same_value = |[x]: [Tracked<Cpu>; 1]| x.clone() * 0.999 + x.detach() * 0.001;
        assert!(bench.compare([[4, 4]], same_value, |[x]| x * 1.0) > bench.tolerance());
        let error = worst([0.0, f32::NAN, 0.0]);
        assert!(
            !Check { operation: String::new(), mode: String::new(), error, tolerance: 1.0 }
                .passed()
        );
    }
}
