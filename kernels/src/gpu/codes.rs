//! Weights in NF4, and the tiles that kernels make of weights in either format.
//!
//! A word of codes has eight weights, the first in its lowest bits. The buffer of scales starts with
//! the sixteen levels, and then has two blocks' scales in each word.

use burn::tensor::{DType, TensorData};
use burn_cubecl::CubeRuntime;
use cubecl::prelude::*;

use super::Mode;
use super::buffer::{Dense, UNITS, cube, place_words, spread};
use super::tile::{Tiles, Window, copy};
use super::weight::{BLOCK_VALUES, Weight};
use crate::nf4::{self, BLOCK, LEVELS, WORD_CODES};

const FIRST_SCALE: usize = LEVELS.len();

/// See [`crate::Kernels::freeze`].
pub(super) fn read<R: CubeRuntime, Error>(
    mut next: impl FnMut(usize) -> Result<TensorData, Error>,
    [outputs, inputs]: [usize; 2],
    device: &R::Device,
) -> Result<Weight<R>, Error> {
    let codes = Dense::empty(device, [outputs, inputs / WORD_CODES], DType::U32);
    let mut scales = Vec::from(LEVELS.map(f32::to_bits));
    let mut values = Vec::new();
    for start in (0..outputs * inputs).step_by(BLOCK_VALUES) {
        let len = BLOCK_VALUES.min(outputs * inputs - start);
        values.clear();
        while values.len() < len {
            let more = next(len - values.len())?.convert::<f32>();
            values.extend_from_slice(more.as_slice().expect("it was just converted"));
        }
        let blocks = nf4::encode(&values);
        let word = |codes: &[u8]| codes.iter().rfold(0, |word, &code| word << 4 | u32::from(code));
        let words = blocks.iter().flat_map(|block| block.codes.chunks_exact(WORD_CODES).map(word));
        place_words(&Dense::words(device, &Vec::from_iter(words)), &codes, start / WORD_CODES);
        for pair in blocks.chunks(2) {
            let second = pair.get(1).map_or(0, |block| block.scale.to_bits());
            scales.push(pair[0].scale.to_bits() >> 16 | second);
        }
    }
    Ok(Weight { scales: Some(Dense::words(device, &scales)), ..codes.into() })
}

/// The vector `at` of a matrix, which has `width` weights.
#[cube]
fn unpack<E: Float, N: Size>(
    codes: &Array<u32>,
    scales: &Array<u32>,
    at: usize,
    #[comptime] width: usize,
) -> Vector<E, N> {
    let in_word = comptime!(WORD_CODES / width);
    let word = codes[at / in_word] >> (at % in_word * comptime!(4 * width)) as u32;
    let block = at / comptime!(BLOCK / width);
    let pair = scales[FIRST_SCALE + block / 2];
    let scale = f32::reinterpret((pair >> (block % 2 * 16) as u32) << 16);
    let mut weights = Vector::<E, N>::empty();
    #[unroll]
    for i in 0..width {
        let code = (word >> comptime!(4 * i as u32)) & 15;
        let bits = u32::reinterpret(f32::reinterpret(scales[code as usize]) * scale);
        let narrowed = ((bits + 0x7fff + ((bits >> 16) & 1)) >> 16) << 16;
        weights[i] = E::cast_from(f32::reinterpret(narrowed));
    }
    weights
}

#[cube(launch)]
fn widen_kernel<E: Float, N: Size>(
    codes: &Array<u32>,
    scales: &Array<u32>,
    out: &mut Array<Vector<E, N>>,
    len: usize,
    #[comptime] width: usize,
    #[define(E)] _dtype: StorageType,
) {
    if ABSOLUTE_POS < len {
        out[ABSOLUTE_POS] = unpack::<E, N>(codes, scales, ABSOLUTE_POS, width);
    }
}

pub(super) fn widen<R: CubeRuntime>(codes: &Dense<R>, scales: &Dense<R>) -> Dense<R> {
    let dtype = Mode::of::<R>().precision.dtype();
    let out = codes.beside([codes.rows, codes.cols * WORD_CODES], dtype);
    let width = out.width(WORD_CODES);
    let len = out.len() / width;
    widen_kernel::launch(
        out.client(),
        spread(len),
        cube(UNITS),
        width,
        codes.arg(),
        scales.arg(),
        out.arg(),
        len,
        width,
        out.storage(),
    );
    out
}

/// A [`Weight`]'s matrix, for a kernel that is compiled for one of its formats. What belongs to the
/// other is never read.
#[derive(CubeType, CubeLaunch)]
pub(super) struct Stored<E: Float, N: Size> {
    pub(super) values: Array<Vector<E, N>>,
    codes: Array<u32>,
    scales: Array<u32>,
}

impl<R: CubeRuntime> Weight<R> {
    pub(super) fn stored<E: Float, N: Size>(&self) -> StoredLaunch<E, N, R> {
        let scales = self.scales.as_ref().unwrap_or(&self.matrix);
        StoredLaunch::new(self.matrix.arg(), self.matrix.arg(), scales.arg())
    }
}

/// The cube fills `rows` rows of `tile`, from row `at` on. Past the window's rows, and past this
/// many vectors of each, they are zero.
#[cube]
pub(super) fn load_weights<E: Float, N: Size>(
    tile: &mut SharedMemory<Vector<E, N>>,
    at: usize,
    #[comptime] rows: usize,
    source: &Stored<E, N>,
    window: Window,
    vectors: usize,
    #[comptime] is_nf4: bool,
    #[comptime] t: Tiles,
) {
    let across = comptime!(t.across());
    let units = comptime!(t.units());
    #[unroll(t.tensor_cores)]
    for turn in 0..comptime!(rows * across / units) {
        let row = (turn * units + UNIT_POS_X as usize) / across;
        let column = (turn * units + UNIT_POS_X as usize) % across;
        let to = (at + row) * comptime!(t.stride()) + column;
        let from = window.start + row * window.stride + column;
        if row < window.rows && column < vectors {
            if is_nf4 {
                tile[to] =
                    unpack::<E, N>(&source.codes, &source.scales, from, comptime!(t.width()));
            } else {
                copy(tile, to, &source.values, from, comptime!(t.width()), t);
            }
        } else {
            tile[to] = Vector::new(E::new(0.0));
        }
    }
}
