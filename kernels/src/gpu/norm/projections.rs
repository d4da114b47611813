//! One norm over all of a token's queries, and one over all its keys. The values pass unchanged.

use burn_cubecl::CubeRuntime;
use cubecl::prelude::*;

use super::row::{Deal, read_row, read_weights, write_norm_gradient, write_normed, write_own};
use crate::gpu::Gpu;
use crate::gpu::buffer::{Dense, cube, grid};
use crate::gpu::directive::await_inputs;
use crate::gpu::values::Terms;
use crate::{Heads, Norm};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Deals {
    queries: Deal,
    keys: Deal,
    values: Deal,
}

impl Deals {
    fn new<R: CubeRuntime>(qkv: &Dense<R>, heads: Heads) -> Self {
        let row = Deal::new(qkv, heads.dim);
        let [queries, keys, values] = heads.columns().map(|columns| row.only(columns));
        Self { queries, keys, values }
    }
}

#[derive(CubeType, CubeLaunch)]
struct Norms<N: Size> {
    query_weight: Array<Vector<f32, N>>,
    key_weight: Array<Vector<f32, N>>,
    query_epsilon: f32,
    key_epsilon: f32,
}

fn norms<R: CubeRuntime, N: Size>([queries, keys]: &[Norm<Gpu<R>>; 2]) -> NormsLaunch<N, R> {
    let weight = |norm: &Norm<Gpu<R>>| Dense::new(norm.weight.clone()).arg();
    NormsLaunch::new(weight(queries), weight(keys), queries.epsilon, keys.epsilon)
}

#[cube]
fn write_row<E: Float, N: Size>(
    out: &mut Array<Vector<E, N>>,
    x: &Array<Vector<f32, N>>,
    #[comptime] d: Deal,
) {
    #[unroll]
    for turn in 0..comptime!(d.turns()) {
        write_own(out, x[turn], turn, d);
    }
}

#[cube(launch)]
fn projection_norm_kernel<T: Float, E: Float, N: Size>(
    qkv: &Array<Vector<T, N>>,
    norms: &Norms<N>,
    out: &mut Array<Vector<E, N>>,
    rows: usize,
    #[comptime] terms: usize,
    #[comptime] d: Deals,
    #[define(T, E)] _dtypes: [StorageType; 2],
) {
    if CUBE_POS >= rows {
        terminate!();
    }
    let query_weights = read_weights(&norms.query_weight, d.queries);
    let key_weights = read_weights(&norms.key_weight, d.keys);
    await_inputs();
    let queries = read_row(qkv, CUBE_POS, rows, terms, d.queries);
    write_normed(out, &queries, &query_weights, norms.query_epsilon, d.queries);
    let keys = read_row(qkv, CUBE_POS, rows, terms, d.keys);
    write_normed(out, &keys, &key_weights, norms.key_epsilon, d.keys);
    write_row(out, &read_row(qkv, CUBE_POS, rows, terms, d.values), d.values);
}

pub(in crate::gpu) fn forward<R: CubeRuntime>(
    qkv: &Terms<R>,
    both: &[Norm<Gpu<R>>; 2],
    heads: Heads,
) -> Dense<R> {
    let out = qkv.output(qkv.values.cols);
    let d = Deals::new(&qkv.values, heads);
    projection_norm_kernel::launch(
        out.client(),
        grid(out.rows),
        cube(d.queries.units),
        d.queries.width,
        qkv.values.arg(),
        norms(both),
        out.arg(),
        out.rows,
        qkv.count,
        d,
        [qkv.values.storage(), out.storage()],
    );
    out
}

#[cube(launch)]
fn projection_norm_backward_kernel<E: Float, N: Size>(
    grad: &Array<Vector<E, N>>,
    qkv: &Array<Vector<E, N>>,
    norms: &Norms<N>,
    out: &mut Array<Vector<E, N>>,
    rows: usize,
    #[comptime] d: Deals,
    #[define(E)] _dtype: StorageType,
) {
    if CUBE_POS >= rows {
        terminate!();
    }
    write_norm_gradient(out, grad, qkv, &norms.query_weight, norms.query_epsilon, d.queries);
    write_norm_gradient(out, grad, qkv, &norms.key_weight, norms.key_epsilon, d.keys);
    write_row(out, &read_row(grad, CUBE_POS, rows, 1usize, d.values), d.values);
}

pub(in crate::gpu) fn backward<R: CubeRuntime>(
    grad: &Dense<R>,
    qkv: &Dense<R>,
    both: &[Norm<Gpu<R>>; 2],
    heads: Heads,
) -> Dense<R> {
    let out = grad.twin();
    let d = Deals::new(grad, heads);
    projection_norm_backward_kernel::launch(
        out.client(),
        grid(out.rows),
        cube(d.queries.units),
        d.queries.width,
        grad.arg(),
        qkv.arg(),
        norms(both),
        out.arg(),
        out.rows,
        d,
        out.storage(),
    );
    out
}
