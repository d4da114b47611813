//! The norms and the rotation of queries and keys. In sampling, the same kernel fills the KV cache.

mod head;

use burn_cubecl::CubeRuntime;
use cubecl::prelude::*;

use self::head::{
    Halves, Shape, mean_product, own_head, read_half, read_head, turn_by, weigh, write_head,
};
use super::Gpu;
use super::attention::pages::NONE;
use super::batch::Batch;
use super::buffer::{Dense, cube, grid};
use super::directive::await_inputs;
use super::norm::projections;
use super::values::Terms;
use crate::{Norm, Rotary};

/// Fewer than usual, so that a decode step has enough cubes.
const UNITS: usize = 128;

/// The kernels here hold a head at a time. So norms that span several heads are taken out of
/// `rotary`, and returned, for a kernel of their own.
fn take_wide_norms<R: CubeRuntime>(rotary: &mut Rotary<Gpu<R>>) -> Option<[Norm<Gpu<R>>; 2]> {
    let dim = rotary.heads.dim;
    rotary.norms.take_if(|[queries, _]| queries.weight.dims()[0] > dim)
}

/// `qkv` after any such norms, and what is left to do of `rotary`.
fn after_wide_norms<R: CubeRuntime>(
    qkv: &Terms<R>,
    rotary: &Rotary<Gpu<R>>,
) -> (Terms<R>, Rotary<Gpu<R>>) {
    let mut rest = rotary.clone();
    let qkv = match take_wide_norms(&mut rest) {
        Some(norms) => Terms { values: projections::forward(qkv, &norms, rest.heads), count: 1 },
        None => qkv.clone(),
    };
    (qkv, rest)
}

/// A [`Rotary`], and the batch's positions. With no norms, their weights are never read.
#[derive(CubeType, CubeLaunch)]
struct Tables<N: Size> {
    cos: Array<Vector<f32, N>>,
    sin: Array<Vector<f32, N>>,
    query_weight: Array<Vector<f32, N>>,
    key_weight: Array<Vector<f32, N>>,
    words: Array<u32>,
    query_epsilon: f32,
    key_epsilon: f32,
    positions: usize,
    query_offset: usize,
    tokens: usize,
}

fn tables<R: CubeRuntime, N: Size>(
    rotary: &Rotary<Gpu<R>>,
    batch: &Batch<R>,
) -> TablesLaunch<N, R> {
    let cos = Dense::new(rotary.rotation.cos.clone());
    let sin = Dense::new(rotary.rotation.sin.clone());
    let [(query_weight, query_epsilon), (key_weight, key_epsilon)] = match rotary.norms.clone() {
        Some(norms) => norms.map(|norm| (Dense::new(norm.weight).arg(), norm.epsilon)),
        None => [(cos.arg(), 0.0), (cos.arg(), 0.0)],
    };
    TablesLaunch::new(
        cos.arg(),
        sin.arg(),
        query_weight,
        key_weight,
        batch.words.arg(),
        query_epsilon,
        key_epsilon,
        batch.positions,
        rotary.rotation.query_offset,
        batch.rows,
    )
}

/// What the tables hold for this unit's head.
#[derive(CubeType)]
struct Own<N: Size> {
    /// Counted over all tokens.
    index: usize,
    is_real: bool,
    /// It is a query's or a key's.
    is_turned: bool,
    is_normed: bool,
    angles: Halves<N>,
    weights: Halves<N>,
    epsilon: f32,
}

#[cube]
fn look_up<N: Size>(tables: &Tables<N>, #[comptime] s: Shape) -> Own<N> {
    let all = comptime!(s.heads.all());
    let index = own_head(tables.tokens, s);
    let is_query = index % all < s.heads.query;
    let is_turned = index % all < comptime!(s.heads.query + s.heads.key_value);
    let position = tables.words[tables.positions + index / all] as usize;
    let start = (position + select(is_query, tables.query_offset, 0usize)) * comptime!(s.half());
    let angles = Halves::<N> {
        low: read_half(&tables.cos, start, 0usize, 1usize, s),
        high: read_half(&tables.sin, start, 0usize, 1usize, s),
    };
    let turns = comptime!(s.turns());
    let mut weights = Halves::<N> { low: Array::new(turns), high: Array::new(turns) };
    if s.has_norms {
        let of_queries = read_head(&tables.query_weight, 0usize, 0usize, 1usize, s);
        let of_keys = read_head(&tables.key_weight, 0usize, 0usize, 1usize, s);
        #[unroll]
        for turn in 0..turns {
            weights.low[turn] = select(is_query, of_queries.low[turn], of_keys.low[turn]);
            weights.high[turn] = select(is_query, of_queries.high[turn], of_keys.high[turn]);
            if s.normalizes_values {
                weights.low[turn] = select(is_turned, weights.low[turn], Vector::new(1f32));
                weights.high[turn] = select(is_turned, weights.high[turn], Vector::new(1f32));
            }
        }
    }
    Own::<N> {
        index,
        is_real: ABSOLUTE_POS / s.lanes == index,
        is_turned,
        is_normed: index % all < comptime!(s.normed_heads()),
        angles,
        weights,
        epsilon: select(is_query, tables.query_epsilon, tables.key_epsilon),
    }
}

#[cube]
fn rotated<T: Float, N: Size>(
    qkv: &Array<Vector<T, N>>,
    own: &Own<N>,
    tokens: usize,
    #[comptime] terms: usize,
    #[comptime] s: Shape,
) -> Halves<N> {
    let mut x = read_head(qkv, own.index, tokens * comptime!(s.heads.all()), terms, s);
    if s.has_norms {
        let inverse = 1f32 / (mean_product(&x, &x, s) + own.epsilon).sqrt();
        if own.is_normed {
            weigh(&mut x, &own.weights, inverse, s);
        }
    }
    if own.is_turned {
        turn_by(&mut x, &own.angles, 1f32, s);
    }
    x
}

fn cubes(tokens: usize, s: Shape) -> CubeCount {
    grid((tokens * s.heads.all() * s.lanes).div_ceil(UNITS))
}

#[cube(launch)]
fn rotate_kernel<T: Float, E: Float, N: Size>(
    qkv: &Array<Vector<T, N>>,
    tables: &Tables<N>,
    out: &mut Array<Vector<E, N>>,
    #[comptime] terms: usize,
    #[comptime] s: Shape,
    #[define(T, E)] _dtypes: [StorageType; 2],
) {
    let own = look_up(tables, s);
    let x = rotated(qkv, &own, tables.tokens, terms, s);
    if own.is_real {
        write_head(out, own.index, &x, s);
    }
}

pub(super) fn forward<R: CubeRuntime>(
    qkv: &Terms<R>,
    rotary: &Rotary<Gpu<R>>,
    batch: &Batch<R>,
) -> Dense<R> {
    let (qkv, rotary) = &after_wide_norms(qkv, rotary);
    let out = qkv.output(qkv.values.cols);
    let s = Shape::new(&qkv.values, rotary);
    rotate_kernel::launch(
        out.client(),
        cubes(out.rows, s),
        cube(UNITS),
        s.width,
        qkv.values.arg(),
        tables(rotary, batch),
        out.arg(),
        qkv.count,
        s,
        [qkv.values.storage(), out.storage()],
    );
    out
}

#[cube(launch)]
fn append_kernel<T: Float, E: Float, N: Size>(
    qkv: &Array<Vector<T, N>>,
    tables: &Tables<N>,
    queries: &mut Array<Vector<E, N>>,
    keys: &mut Array<Vector<E, N>>,
    values: &mut Array<Vector<E, N>>,
    slots: usize,
    #[comptime] terms: usize,
    #[comptime] s: Shape,
    #[define(T, E)] _dtypes: [StorageType; 2],
) {
    let own = look_up(tables, s);
    let token = own.index / comptime!(s.heads.all());
    let head = own.index % comptime!(s.heads.all());
    let slot = tables.words[slots + token];
    await_inputs();
    let x = rotated(qkv, &own, tables.tokens, terms, s);
    if own.is_real {
        if head < s.heads.query {
            write_head(queries, token * s.heads.query + head, &x, s);
        } else if slot != NONE {
            let place = (head - s.heads.query) % s.heads.key_value;
            let index = slot as usize * s.heads.key_value + place;
            if own.is_turned {
                write_head(keys, index, &x, s);
            } else {
                write_head(values, index, &x, s);
            }
        }
    }
}

/// Puts the keys and values in the cache, where the batch's words say from `slots` on. Returns the
/// queries.
pub(super) fn append<R: CubeRuntime>(
    qkv: &Terms<R>,
    rotary: &Rotary<Gpu<R>>,
    batch: &Batch<R>,
    slots: usize,
    keys: &Dense<R>,
    values: &Dense<R>,
) -> Dense<R> {
    let (qkv, rotary) = &after_wide_norms(qkv, rotary);
    let queries = qkv.output(rotary.heads.query * rotary.heads.dim);
    let s = Shape::new(&qkv.values, rotary);
    append_kernel::launch(
        queries.client(),
        cubes(queries.rows, s),
        cube(UNITS),
        s.width,
        qkv.values.arg(),
        tables(rotary, batch),
        queries.arg(),
        keys.arg(),
        values.arg(),
        slots,
        qkv.count,
        s,
        [qkv.values.storage(), queries.storage()],
    );
    queries
}

#[cube(launch)]
fn rotate_backward_kernel<E: Float, N: Size>(
    grad: &Array<Vector<E, N>>,
    qkv: &Array<Vector<E, N>>,
    tables: &Tables<N>,
    out: &mut Array<Vector<E, N>>,
    #[comptime] s: Shape,
    #[define(E)] _dtype: StorageType,
) {
    let own = look_up(tables, s);
    let mut slopes = read_head(grad, own.index, 0usize, 1usize, s);
    if own.is_turned {
        turn_by(&mut slopes, &own.angles, f32::new(-1.0), s);
    }
    if s.has_norms {
        let x = read_head(qkv, own.index, 0usize, 1usize, s);
        let inverse = 1f32 / (mean_product(&x, &x, s) + own.epsilon).sqrt();
        if own.is_normed {
            weigh(&mut slopes, &own.weights, inverse, s);
        }
        let along_x = Vector::new(mean_product(&slopes, &x, s) * inverse * inverse);
        if own.is_normed {
            #[unroll]
            for turn in 0..comptime!(s.turns()) {
                slopes.low[turn] -= x.low[turn] * along_x;
                slopes.high[turn] -= x.high[turn] * along_x;
            }
        }
    }
    if own.is_real {
        write_head(out, own.index, &slopes, s);
    }
}

pub(super) fn backward<R: CubeRuntime>(
    grad: &Dense<R>,
    qkv: Option<Dense<R>>,
    rotary: &Rotary<Gpu<R>>,
    batch: &Batch<R>,
) -> Dense<R> {
    let rotary = &mut rotary.clone();
    let wide_norms = take_wide_norms(rotary);
    let out = grad.twin();
    let s = Shape::new(grad, rotary);
    rotate_backward_kernel::launch(
        out.client(),
        cubes(out.rows, s),
        cube(UNITS),
        s.width,
        grad.arg(),
        qkv.as_ref().unwrap_or(grad).arg(),
        tables(rotary, batch),
        out.arg(),
        s,
        grad.storage(),
    );
    match wide_norms.zip(qkv) {
        Some((norms, qkv)) => projections::backward(&out, &qkv, &norms, rotary.heads),
        None => out,
    }
}
