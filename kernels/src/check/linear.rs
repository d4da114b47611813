//! Linear layers and their low-rank updates.

use std::ops::Range;
use std::sync::Arc;

use super::bench::{Bench, HALF, constant, differentiate, error, freeze, in_nf4, summed, worst};
use crate::cpu::Cpu;
use crate::ops::Activation;
use crate::{AdapterLayout, Freezing, Kernels, Matrix, Part, Site, Update, ops, read, reference};

/// An adapter for linear layers of these inputs, outputs, and adapted outputs.
pub(super) fn layout(
    sites: &[(usize, usize, &[Range<usize>])],
    rank: usize,
    scale: f32,
) -> Arc<AdapterLayout> {
    let mut end = 0;
    let mut take = |len: usize| {
        end += len;
        end - len..end
    };
    let sites = sites.iter().map(|&(inputs, outputs, parts)| {
        let parts = parts.iter().map(|outputs| Part {
            outputs: outputs.clone(),
            a: take(inputs * rank),
            b: take(rank * outputs.len()),
        });
        Site { inputs, outputs, parts: parts.collect() }
    });
    Arc::new(AdapterLayout { rank, scale, sites: sites.collect() })
}

/// The worst error in the output, with a backward pass and without, and in each gradient.
pub(super) fn adapted<K: Kernels>(
    bench: &mut Bench<K>,
    rows: usize,
    weight: &Matrix<Cpu>,
    bias: Option<Matrix<Cpu>>,
    layout: &Arc<AdapterLayout>,
) -> f32 {
    let frozen = bench.freeze(weight, bias.clone());
    compare_adapted(bench, rows, &frozen, weight, bias, layout)
}

fn compare_adapted<K: Kernels>(
    bench: &mut Bench<K>,
    rows: usize,
    frozen: &K::Frozen,
    weight: &Matrix<Cpu>,
    bias: Option<Matrix<Cpu>>,
    layout: &Arc<AdapterLayout>,
) -> f32 {
    let site = &layout.sites[0];
    let x = bench.matrix([rows, site.inputs]);
    let flat = bench.matrix([1, layout.parameters()]);
    let upstream = bench.matrix([rows, site.outputs]);
    let plain = |[x, flat]: [_; 2]| {
        reference::linear(x, constant(weight), bias.as_ref().map(constant), Some((layout, flat)))
    };
    let expected = differentiate([x.clone(), flat.clone()], plain, |_| upstream.clone());

    let adapter = K::adapter(layout, bench.upload(&flat).flatten(0, 1));
    let update = Update { adapter: adapter.clone(), site: 0 };
    let x = bench.activation(&x);
    let fused =
        |[x]: [_; 1]| ops::linear(&Activation::kept(x), frozen, Some(update.clone())).values;
    let actual = differentiate([x.clone()], fused, |_| bench.activation(&upstream));
    let mut errors = vec![
        error(actual[0].clone(), expected[0].clone()),
        error(actual[1].clone(), expected[2].clone()),
        error(summed(K::project(x, frozen, Some(&update))), expected[2].clone()),
    ];
    let gradient: Matrix<K> = K::adapter_gradient(adapter).unsqueeze();
    for range in site.parts.iter().flat_map(|part| [&part.a, &part.b]) {
        let actual = gradient.clone().narrow(1, range.start, range.len());
        errors.push(error(actual, expected[1].clone().narrow(1, range.start, range.len())));
    }
    worst(errors)
}

#[expect(clippy::single_range_in_vec_init, reason = "a layer may have one adapted part")]
pub(super) fn linear<K: Kernels>(bench: &mut Bench<K>) -> Vec<f32> {
    // Rows, inputs, outputs and rank. A GPU has a kernel of its own for shapes like the last three.
    let cases: [([usize; 4], &[Range<usize>]); 8] = [
        ([1, 1, 1, 1], &[0..1]),
        ([7, 33, 19, 4], &[0..5, 11..19]),
        ([13, 64, 96, 16], &[0..96]),
        ([205, 401, 133, 37], &[0..133]),
        ([16, 90, 790, 8], &[0..500, 500..645, 645..790]),
        ([3, 64, 192, 5], &[64..128]),
        ([29, 3200, 64, 16], &[0..64]),
        ([70, 192, 256, 24], &[0..128, 128..192, 192..256]),
    ];
    let mut errors = Vec::new();
    for (case, ([rows, inputs, outputs, rank], parts)) in cases.into_iter().enumerate() {
        for mask in [u32::MAX, HALF] {
            let weight = bench.rounded([outputs, inputs], mask);
            let bias = (case % 2 == 1).then(|| bench.matrix([1, outputs]));
            let layout = layout(&[(inputs, outputs, parts)], rank, 0.3);
            errors.push(adapted(bench, rows, &weight, bias.clone(), &layout));

            let frozen = bench.freeze(&weight, bias.clone());
            let plain =
                |x| reference::linear(x, constant(&weight), bias.as_ref().map(constant), None);
            errors.push(bench.compare(
                [[rows, inputs]],
                |[x]| ops::linear(&Activation::kept(x), &frozen, None).values,
                |[x]| plain(x),
            ));
            let x = bench.matrix([rows, inputs]);
            let projected = K::project(bench.activation(&x), &frozen, None);
            errors.push(error(summed(projected), plain(constant(&x)).inner()));
        }
    }
    errors
}

pub(super) fn quantized<K: Kernels>(bench: &mut Bench<K>) -> Vec<f32> {
    // Rows, inputs and outputs. A GPU reads the codes of the last in its kernel for few rows.
    Vec::from([[1, 32, 1], [101, 288, 37], [9, 192, 128]].map(|[rows, inputs, outputs]| {
        let weight = bench.matrix([outputs, inputs]);
        let bias = bench.matrix([1, outputs]);
        let freezing =
            Freezing { bias: Some(read(bias.clone())), is_nf4: true, ..weight.dims().into() };
        let frozen = freeze::<K>(&weight, freezing, &bench.device);
        let layout = layout(&[(inputs, outputs, std::slice::from_ref(&(0..outputs)))], 4, 0.3);
        compare_adapted(bench, rows, &frozen, &in_nf4(&weight), Some(bias), &layout)
    }))
}
