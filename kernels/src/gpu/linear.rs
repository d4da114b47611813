//! A frozen linear layer with an optional low-rank update.

use burn::tensor::DType;
use burn_cubecl::CubeRuntime;
use cubecl::prelude::*;

use super::Gpu;
use super::buffer::{Dense, UNITS, cube, spread};
use super::product::product;
use super::rowwise::wide;
use super::weight::Weight;
use crate::{LinearGrads, Lora};

#[cube(launch)]
fn gather_kernel<E: Float, N: Size>(
    table: &Array<Vector<E, N>>,
    ids: &Array<u32>,
    out: &mut Array<Vector<E, N>>,
    len: usize,
    cols: usize,
    #[define(E)] _dtype: StorageType,
) {
    if ABSOLUTE_POS < len {
        out[ABSOLUTE_POS] = table[ids[ABSOLUTE_POS / cols] as usize * cols + ABSOLUTE_POS % cols];
    }
}

/// The rows of `table` that `ids` name.
pub(super) fn gather<R: CubeRuntime>(table: &Dense<R>, ids: &[u32]) -> Dense<R> {
    let (out, width) =
        (table.beside([ids.len(), table.cols], table.dtype()), table.width(table.cols));
    let len = out.len() / width;
    gather_kernel::launch(
        table.client(),
        spread(len),
        cube(UNITS),
        width,
        table.arg(),
        table.words(ids).arg(),
        out.arg(),
        len,
        table.cols / width,
        table.storage(),
    );
    out
}

/// `out += scale * term`, where `term` repeats after `period` vectors.
#[cube(launch)]
fn add_kernel<E: Float, T: Float, N: Size>(
    out: &mut Array<Vector<E, N>>,
    term: &Array<Vector<T, N>>,
    len: usize,
    period: usize,
    scale: f32,
    #[define(E, T)] _dtypes: [StorageType; 2],
) {
    if ABSOLUTE_POS < len {
        let scaled = wide(term[ABSOLUTE_POS % period]) * Vector::new(scale);
        out[ABSOLUTE_POS] = Vector::cast_from(wide(out[ABSOLUTE_POS]) + scaled);
    }
}

/// `term` is a matrix like `out`, or a row to add to each.
fn add<R: CubeRuntime>(out: &Dense<R>, term: &Dense<R>, scale: f32) {
    let width = out.width(out.cols).min(term.width(out.cols));
    let len = out.len() / width;
    add_kernel::launch(
        out.client(),
        spread(len),
        cube(UNITS),
        width,
        out.arg(),
        term.arg(),
        len,
        term.len() / width,
        scale,
        [out.storage(), term.storage()],
    );
}

/// Also returns `x · a`.
pub(super) fn forward<R: CubeRuntime>(
    x: &Dense<R>,
    weight: &Weight<R>,
    lora: Option<&Lora<Gpu<R>>>,
) -> (Dense<R>, Option<Dense<R>>) {
    let out = product(x.plain(), weight.matrix.transposed(), x.dtype());
    if let Some(bias) = &weight.bias {
        add(&out, bias, 1.0);
    }
    let reduced = lora.map(|Lora { a, b, scale }| {
        let reduced = product(x.plain(), Dense::new(a.clone()).plain(), x.dtype());
        add(&out, &product(reduced.plain(), Dense::new(b.clone()).plain(), x.dtype()), *scale);
        reduced
    });
    (out, reduced)
}

/// An update, with the forward pass's input and its reduced input.
type Saved<'a, R> = (&'a Lora<Gpu<R>>, [Dense<R>; 2]);

pub(super) fn backward<R: CubeRuntime>(
    grad: &Dense<R>,
    weight: &Weight<R>,
    lora: Option<Saved<R>>,
) -> LinearGrads<Gpu<R>> {
    let input = product(grad.plain(), weight.matrix.plain(), grad.dtype());
    let lora = lora.map(|(Lora { a, b, scale }, [x, reduced])| {
        let [a, b] = [a, b].map(|factor| Dense::new(factor.clone()).transposed());
        let by_reduced = product(grad.plain(), b, grad.dtype());
        add(&input, &product(by_reduced.plain(), a, grad.dtype()), *scale);
        [(&x, &by_reduced), (&reduced, grad)].map(|(before, after)| {
            product(before.transposed(), after.plain(), DType::F32).matrix() * *scale
        })
    });
    LinearGrads { input: input.matrix(), lora }
}
