//! The operations that treat each token alone.

use super::bench::{Bench, HALF, Tracked, constant};
use crate::ops::Activation;
use crate::{Kernels, Lora, Rotation, ops, reference};

pub(super) fn linear<K: Kernels>(bench: &mut Bench<K>) -> Vec<f32> {
    let mut errors = Vec::new();
    let shapes =
        [[1, 1, 1, 1], [7, 33, 19, 4], [13, 64, 96, 16], [205, 401, 133, 37], [16, 90, 790, 8]];
    for (case, [rows, from, to, rank]) in shapes.into_iter().enumerate() {
        for mask in [u32::MAX, HALF] {
            let weight = bench.rounded([to, from], mask);
            let bias = (case % 2 == 1).then(|| bench.matrix([1, to]));
            let frozen = bench.freeze(&weight, bias.clone());
            let plain = |x, lora| {
                reference::linear(x, constant(&weight), bias.as_ref().map(constant), lora)
            };
            errors.push(bench.compare(
                [[rows, from], [from, rank], [rank, to]],
                |[x, a, b]| {
                    ops::linear(&Activation::kept(x), &frozen, Some(&Lora { a, b, scale: 0.3 }))
                },
                |[x, a, b]| plain(x, Some(Lora { a, b, scale: 0.3 })),
            ));
            let fused = |[x]: [Tracked<K>; 1]| ops::linear(&Activation::kept(x), &frozen, None);
            errors.push(bench.compare([[rows, from]], fused, |[x]| plain(x, None)));
        }
    }
    errors
}

pub(super) fn rms_norm<K: Kernels>(bench: &mut Bench<K>) -> Vec<f32> {
    Vec::from([[1, 5, 5], [9, 96, 32], [70, 577, 577]].map(|[rows, cols, len]| {
        let weight = bench.matrix([1, len]);
        let uploaded = bench.upload(&weight).reshape([len]);
        bench.compare(
            [[rows, cols]],
            |[x]| ops::rms_norm(x, &uploaded, 1e-3).value,
            |[x]| reference::rms_norm(x, constant(&weight), 1e-3),
        )
    }))
}

pub(super) fn rope<K: Kernels>(bench: &mut Bench<K>) -> Vec<f32> {
    Vec::from([[1, 1, 1], [5, 3, 10], [90, 4, 64]].map(|[rows, heads, half]| {
        let angles = bench.matrix([rows, half]) * 3.0;
        let (cos, sin) = (angles.clone().cos(), angles.sin());
        let rotation = Rotation { cos: bench.upload(&cos), sin: bench.upload(&sin) };
        bench.compare(
            [[rows, heads * 2 * half]],
            |[x]| ops::rope(x, &rotation),
            |[x]| reference::rope(x, Rotation { cos: constant(&cos), sin: constant(&sin) }),
        )
    }))
}

pub(super) fn swiglu<K: Kernels>(bench: &mut Bench<K>) -> Vec<f32> {
    Vec::from([([1, 1], 1.0), ([3, 37], 120.0), ([60, 768], 6.0)].map(|(shape, spread)| {
        bench.compare(
            [shape, shape],
            |[gate, up]| ops::swiglu(gate * spread, up).value,
            |[gate, up]| reference::swiglu(gate * spread, up),
        )
    }))
}
