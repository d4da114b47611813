//! The recurrence token by token, from states that outlast a pass.

use burn::tensor::DType;
use burn_cubecl::CubeRuntime;
use cubecl::prelude::*;

use super::pairs::{log_decay, places};
use crate::gpu::Gpu;
use crate::gpu::attention::pages::NONE;
use crate::gpu::batch::{Batch, Words};
use crate::gpu::buffer::{Dense, UNITS, cube};
use crate::gpu::directive::await_inputs;
use crate::gpu::tile::{WARP, filled};
use crate::gpu::values::{Terms, logistic, summed_element};
use crate::recurrence::LENGTH_EPSILON;
use crate::{Carry, Recurrence, RecurrentHeads};

/// The fields of a [`Run`].
const RUN_WORDS: usize = 3;

/// Places among a batch's words.
#[derive(Clone, Copy, Debug)]
pub(in crate::gpu) struct Carries {
    runs: usize,
    count: usize,
    /// For each row, the slot that gets the state after it, or [`NONE`].
    saves: usize,
}

impl Carries {
    /// With a number of `padded` rows, there are as many runs. Each added row has one to itself.
    pub(in crate::gpu) fn write(
        words: &mut Words,
        carries: &[Carry],
        padded: Option<usize>,
    ) -> Self {
        let none = NONE as usize;
        let real: usize = carries.iter().map(|carry| carry.rows).sum();
        let rows = padded.unwrap_or(real);
        let count = padded.unwrap_or(carries.len());
        let saves = words.append_padded([], rows, NONE);
        let mut runs = Vec::new();
        let mut start = 0;
        for carry in carries {
            runs.extend([start, start + carry.rows, carry.from.unwrap_or(none)]);
            for save in &carry.saves {
                words.set(saves + start + save.after - 1, [save.slot]);
            }
            start += carry.rows;
        }
        runs.extend((real..rows).flat_map(|row| [row, row + 1, none]));
        Self { runs: words.append_padded(runs, count * RUN_WORDS, NONE), count, saves }
    }
}

#[derive(CubeType, Clone, Copy)]
struct Run {
    start: usize,
    end: usize,
    from: u32,
}

#[cube]
fn own_run(words: &Array<u32>, runs: usize) -> Run {
    let at = runs + CUBE_POS_X as usize * RUN_WORDS;
    Run { start: words[at] as usize, end: words[at + 1] as usize, from: words[at + 2] }
}

pub struct States<R: CubeRuntime> {
    /// `[slot][earlier token, the latest first][channel]`
    tails: Dense<R>,
    /// `[slot][value head][key_dim][value_dim]`
    memories: Dense<R>,
}

/// Cubes count runs, and then stretches of channels.
#[cube(launch)]
fn carried_convolve_kernel<T: Float>(
    raw: &Array<T>,
    taps: &Array<f32>,
    words: &Array<u32>,
    tails: &mut Array<f32>,
    out: &mut Array<f32>,
    runs: usize,
    saves: usize,
    rows: usize,
    #[comptime] terms: usize,
    #[comptime] h: RecurrentHeads,
    #[define(T)] _dtype: StorageType,
) {
    let run = own_run(words, runs);
    let channels = comptime!(h.channels());
    let channel = CUBE_POS_Y as usize * UNITS + UNIT_POS as usize;
    let kept = comptime!(h.convolution - 1);
    await_inputs();
    if channel < channels {
        let mut window = filled(h.convolution, 0f32);
        if run.from != NONE {
            #[unroll]
            for back in 0..kept {
                window[back + 1] = tails[(run.from as usize * kept + back) * channels + channel];
            }
        }
        for row in run.start..run.end {
            window[0] = summed_element(raw, row * channels + channel, rows * channels, terms);
            let mut sum = 0f32;
            #[unroll]
            for tap in 0..h.convolution {
                sum += taps[tap * channels + channel] * window[tap];
            }
            out[row * channels + channel] = sum * logistic(sum);
            #[unroll]
            for moved in 0..kept {
                window[comptime!(kept - moved)] = window[comptime!(kept - moved - 1)];
            }
            let slot = words[saves + row];
            if slot != NONE {
                #[unroll]
                for back in 0..kept {
                    tails[(slot as usize * kept + back) * channels + channel] = window[back + 1];
                }
            }
        }
    }
}

/// Cubes count runs, and then value heads. Each unit keeps a column of the state in its registers.
#[cube(launch)]
fn carried_recur_kernel<T: Float, E: Float>(
    opened: &Array<f32>,
    gates: &Array<T>,
    decay: &Array<f32>,
    words: &Array<u32>,
    memories: &mut Array<f32>,
    out: &mut Array<E>,
    runs: usize,
    saves: usize,
    rows: usize,
    #[comptime] terms: usize,
    #[comptime] h: RecurrentHeads,
    #[define(T, E)] _dtypes: [StorageType; 2],
) {
    let run = own_run(words, runs);
    let head = CUBE_POS_Y as usize;
    let unit = UNIT_POS as usize;
    let column = unit.min(comptime!(h.value_dim - 1));
    let head_floats = comptime!(h.key_dim * h.value_dim);
    // The compiler reads four at a time, also at the end.
    let mut queries = SharedMemory::<f32>::new(comptime!(h.key_dim.next_multiple_of(4)));
    let mut keys = SharedMemory::<f32>::new(comptime!(h.key_dim.next_multiple_of(4)));
    await_inputs();
    let mut state = filled(h.key_dim, 0f32);
    if run.from != NONE {
        let start = (run.from as usize * h.value + head) * head_floats + column;
        #[unroll]
        for d in 0..h.key_dim {
            state[d] = memories[start + comptime!(d * h.value_dim)];
        }
    }
    for row in run.start..run.end {
        let own = places(row, head, h);
        sync_cube();
        for d in range_stepped(unit, h.key_dim, CUBE_DIM as usize) {
            queries[d] = opened[own.query + d];
            keys[d] = opened[own.key + d];
        }
        sync_cube();
        let len = rows * comptime!(2 * h.value);
        let strength = logistic(summed_element(gates, own.gate, len, terms));
        let a = summed_element(gates, own.gate + h.value, len, terms);
        let fade = log_decay(a, decay, head, h).exp();

        let mut key_squares = f32::new(LENGTH_EPSILON);
        let mut recalled = 0f32;
        #[unroll]
        for d in 0..h.key_dim {
            key_squares += keys[d] * keys[d];
            recalled += keys[d] * state[d];
        }
        let key_factor = 1f32 / key_squares.sqrt();
        let surprise = opened[own.value + column] - fade * recalled * key_factor;
        let written = strength * surprise * key_factor;
        // Past this barrier the keys are read again, and not kept in registers beside the state.
        sync_cube();

        let mut query_squares = f32::new(LENGTH_EPSILON);
        let mut answer = 0f32;
        #[unroll]
        for d in 0..h.key_dim {
            state[d] = fade * state[d] + keys[d] * written;
            query_squares += queries[d] * queries[d];
            answer += queries[d] * state[d];
        }
        if unit < h.value_dim {
            let query_factor = f32::new(comptime!(h.query_length())) / query_squares.sqrt();
            out[own.output + unit] = E::cast_from(answer * query_factor);
            let slot = words[saves + row];
            if slot != NONE {
                let start = (slot as usize * h.value + head) * head_floats + unit;
                #[unroll]
                for d in 0..h.key_dim {
                    memories[start + comptime!(d * h.value_dim)] = state[d];
                }
            }
        }
    }
}

impl<R: CubeRuntime> States<R> {
    pub(in crate::gpu) fn new(heads: RecurrentHeads, slots: usize, device: &R::Device) -> Self {
        let floats = |cols: usize| Dense::empty(device, [slots.max(1), cols], DType::F32);
        Self {
            tails: floats((heads.convolution - 1) * heads.channels()),
            memories: floats(heads.key_dim * heads.values()),
        }
    }

    pub(in crate::gpu) fn carry(
        &mut self,
        qkv: &Terms<R>,
        gates: &Terms<R>,
        layer: &Recurrence<Gpu<R>>,
        batch: &Batch<R>,
    ) -> Dense<R> {
        let heads = layer.heads;
        let carries = batch.carries.expect("the batch is paged, for a recurrent model");
        let cubes = |across: usize| CubeCount::Static(carries.count as u32, across as u32, 1);
        let opened = qkv.values.beside([qkv.rows(), heads.channels()], DType::F32);
        carried_convolve_kernel::launch(
            opened.client(),
            cubes(opened.cols.div_ceil(UNITS)),
            cube(UNITS),
            qkv.values.arg(),
            Dense::new(layer.taps.clone()).arg(),
            batch.words.arg(),
            self.tails.arg(),
            opened.arg(),
            carries.runs,
            carries.saves,
            opened.rows,
            qkv.count,
            heads,
            qkv.values.storage(),
        );
        let out = qkv.output(heads.values());
        carried_recur_kernel::launch(
            out.client(),
            cubes(heads.value),
            cube(heads.value_dim.next_multiple_of(WARP)),
            opened.arg(),
            gates.values.arg(),
            Dense::new(layer.decay.clone()).arg(),
            batch.words.arg(),
            self.memories.arg(),
            out.arg(),
            carries.runs,
            carries.saves,
            out.rows,
            gates.count,
            heads,
            [gates.values.storage(), out.storage()],
        );
        out
    }
}
