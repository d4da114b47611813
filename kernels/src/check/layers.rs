//! The operations between products, which treat each token alone.

use burn::tensor::Tensor;

use super::bench::{Bench, EPSILON, ONE_HEAD, Tracked, constant, error, worst};
use crate::cpu::Cpu;
use crate::{Clamp, Heads, Kernels, Matrix, Nonlinearity, Rotary, Rotation, ops, reference};

pub(super) fn rms_norm<K: Kernels>(bench: &mut Bench<K>) -> Vec<f32> {
    let (of_heads, weight) = bench.norm(24);
    let in_runs = bench.compare(
        [[5, 72]],
        |[x]| ops::rms_norm(x.into(), &of_heads).value,
        |[x]| reference::rms_norm(x, constant(&weight), EPSILON),
    );
    let whole_rows = [[1, 5], [9, 96], [70, 577], [3, 2560]].map(|shape| {
        let (norm, weight) = bench.norm(shape[1]);
        let plain = |x| reference::rms_norm(x, constant(&weight), EPSILON);
        let alone =
            bench.compare([shape], |[x]| ops::rms_norm(x.into(), &norm).value, |[x]| plain(x));
        let fused = |[residual, branch]: [Tracked<K>; 2]| {
            let (sum, normed) = ops::add_and_norm(residual, branch.into(), &norm);
            Tensor::cat(vec![sum, normed.value], 0)
        };
        let both = |sum: Tracked<Cpu>| Tensor::cat(vec![sum.clone(), plain(sum)], 0);
        let added = bench.compare([shape; 2], fused, |[residual, branch]| both(residual + branch));

        let residual = bench.matrix(shape);
        let branch = bench.matrix(shape);
        let terms = bench.projection(&branch);
        let sum = residual.clone() + branch.clone();
        let actual = K::add_and_norm(bench.activation(&residual), terms.clone(), &norm);
        worst([
            alone,
            added,
            bench.compare([shape; 2], |[a, b]| ops::add(a, b.into()), |[a, b]| a + b),
            error(Tensor::cat(actual.into(), 0), both(constant(&sum)).inner()),
            error(K::add(bench.activation(&residual), terms.clone()), sum),
            error(K::rms_norm(terms, &norm), plain(constant(&branch)).inner()),
        ])
    });
    whole_rows.into_iter().chain([in_runs]).collect()
}

/// What the norms of queries and keys take together.
#[derive(Clone, Copy)]
pub(super) enum Normed {
    Nothing,
    EachHead,
    /// The values too. Queries then also get angles of their own.
    EveryHead,
    AllHeads,
}

/// Random angles and norms, on the device and for the reference.
pub(super) struct Turning<K: Kernels> {
    pub(super) rotary: Rotary<K>,
    angles: Matrix<Cpu>,
    weights: Option<[Matrix<Cpu>; 2]>,
}

impl<K: Kernels> Turning<K> {
    pub(super) fn new(
        bench: &mut Bench<K>,
        heads: Heads,
        positions: usize,
        normed: Normed,
    ) -> Self {
        let normalizes_values = matches!(normed, Normed::EveryHead);
        let query_offset = if normalizes_values { positions } else { 0 };
        let angles = bench.matrix([positions + query_offset, heads.dim / 2]) * 3.0;
        let cos = bench.upload(&angles.clone().cos());
        let sin = bench.upload(&angles.clone().sin());
        let heads_in_a_norm = match normed {
            Normed::Nothing => None,
            Normed::EachHead | Normed::EveryHead => Some([1, 1]),
            Normed::AllHeads => Some([heads.query, heads.key_value]),
        };
        let pairs = heads_in_a_norm.map(|counts| counts.map(|count| bench.norm(count * heads.dim)));
        let norms = pairs.clone().map(|pairs| pairs.map(|(norm, _)| norm));
        let weights = pairs.map(|pairs| pairs.map(|(_, weight)| weight));
        let rotation = Rotation { cos, sin, query_offset };
        Self { rotary: Rotary { heads, norms, normalizes_values, rotation }, angles, weights }
    }

    pub(super) fn plain(&self, qkv: Tracked<Cpu>, positions: &[usize]) -> Tracked<Cpu> {
        let angles = |offset: usize| {
            let rows = positions.iter().map(|at| self.angles.clone().narrow(0, at + offset, 1));
            constant(&Tensor::cat(rows.collect(), 0))
        };
        let [mut queries, mut keys, mut values] = reference::split(qkv, self.rotary.heads);
        if let Some([of_queries, of_keys]) = &self.weights {
            queries = reference::rms_norm(queries, constant(of_queries), EPSILON);
            keys = reference::rms_norm(keys, constant(of_keys), EPSILON);
            if self.rotary.normalizes_values {
                values = reference::rms_norm(values, constant(&of_keys.ones_like()), EPSILON);
            }
        }
        let queries = reference::rope(queries, angles(self.rotary.rotation.query_offset));
        Tensor::cat(vec![queries, reference::rope(keys, angles(0)), values], 1)
    }
}

pub(super) fn rotate<K: Kernels>(bench: &mut Bench<K>) -> Vec<f32> {
    let cases = [
        (1, ONE_HEAD, Normed::Nothing),
        (5, Heads { query: 3, key_value: 1, dim: 20 }, Normed::EachHead),
        (7, Heads { query: 3, key_value: 1, dim: 20 }, Normed::AllHeads),
        (6, Heads { query: 2, key_value: 2, dim: 32 }, Normed::EveryHead),
        (33, Heads { query: 3, key_value: 3, dim: 64 }, Normed::Nothing),
        (90, Heads { query: 4, key_value: 2, dim: 128 }, Normed::EachHead),
        (3, Heads { query: 16, key_value: 4, dim: 128 }, Normed::AllHeads),
    ];
    Vec::from(cases.map(|(rows, heads, normed)| {
        let turning = Turning::new(bench, heads, rows, normed);
        let positions = Vec::from_iter(0..rows);
        let batch = bench.sequence(&vec![0; rows], &positions, heads);
        let shape = [rows, heads.all() * heads.dim];
        let whole = bench.compare(
            [shape],
            |[qkv]| ops::rotate(qkv.into(), &turning.rotary, &batch),
            |[qkv]| turning.plain(qkv, &positions),
        );
        let qkv = bench.matrix(shape);
        let actual = K::rotate(bench.projection(&qkv), &turning.rotary, &batch);
        worst([whole, error(actual, turning.plain(constant(&qkv), &positions).inner())])
    }))
}

pub(super) fn gated<K: Kernels>(bench: &mut Bench<K>) -> Vec<f32> {
    let mut errors = Vec::new();
    for kind in [Nonlinearity::Silu, Nonlinearity::GeluTanh] {
        for (shape, spread) in [([1, 1], 1.0), ([3, 37], 120.0), ([60, 768], 6.0)] {
            errors.push(bench.compare(
                [shape, shape],
                |[gate, up]| ops::gated(Tensor::cat(vec![gate * spread, up], 1).into(), kind).value,
                |[gate, up]| reference::gated(Tensor::cat(vec![gate * spread, up], 1), kind),
            ));
            let gate_up = bench.matrix([shape[0], 2 * shape[1]]);
            let actual = K::gated(bench.projection(&gate_up), kind);
            errors.push(error(actual, reference::gated(gate_up, kind)));
        }
    }
    // The limit is no bf16, so that no input lies just on it.
    for kind in [Nonlinearity::Sigmoid, Nonlinearity::Clamped(Clamp::new(1.702, 0.601))] {
        errors.push(bench.compare(
            [[7, 2 * 37]],
            |[gate_up]| ops::gated(gate_up.into(), kind).value,
            |[gate_up]| reference::gated(gate_up, kind),
        ));
    }
    errors
}

pub(super) fn columns<K: Kernels>(bench: &mut Bench<K>) -> Vec<f32> {
    let sources = [20, 3, 3, 0, 7, 3];
    let columns = K::columns(&sources, 24, &bench.device);
    let picked = |x| reference::pick(x, &sources);
    let x = bench.matrix([5, 24]);
    let other = bench.matrix([5, 8]);
    let terms = bench.projection(&x);
    let joined = K::side_by_side(terms.clone(), bench.activation(&other).into());
    vec![
        bench.compare([[5, 24]], |[x]| ops::pick(x.into(), &columns), |[x]| picked(x)),
        bench.compare([[5, 24]], |[x]| ops::scaled(x.into(), 0.22), |[x]| x * 0.22),
        bench.compare(
            [[3, 5], [3, 16]],
            |[left, right]| ops::side_by_side(left.into(), right.into()),
            |both| Tensor::cat(both.into(), 1),
        ),
        error(K::pick(terms.clone(), &columns), picked(constant(&x)).inner()),
        error(K::scaled(terms, 0.22), x.clone() * 0.22),
        error(joined, Tensor::cat(vec![x, other], 1)),
    ]
}

pub(super) fn select_outputs<K: Kernels>(bench: &mut Bench<K>) -> Vec<f32> {
    let cases: [(usize, &[usize]); 3] = [(1, &[0]), (21, &[4, 4, 0, 6, 4]), (64, &[6, 5, 1])];
    Vec::from(cases.map(|(cols, outputs)| {
        let rows = outputs.iter().max().map_or(0, |last| last + 1);
        let batch = bench.sequence(&vec![0; rows], outputs, ONE_HEAD);
        bench.compare(
            [[rows, cols]],
            |[x]| ops::select_outputs(x, &batch),
            |[x]| Tensor::cat(outputs.iter().map(|&row| x.clone().narrow(0, row, 1)).collect(), 0),
        )
    }))
}
