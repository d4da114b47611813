//! The recurrence token by token, from states that outlast a pass.

use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

use pulp::Simd;
use rayon::prelude::*;

use super::Inputs;
use super::block::Block;
use super::head::{KeyHead, Tokens, decay};
use crate::cpu::Cpu;
use crate::cpu::simd::{lanes, load, store, vectorize};
use crate::{Carry, Matrix, RecurrentHeads};

/// A state is kept in strips of this many vectors' columns, each of which fits the nearest cache.
const STRIP_VECTORS: usize = 4;

/// One key head's part of a slot.
#[derive(Default)]
struct State {
    /// The latest inputs of the convolution, the earliest first.
    tail: Vec<f32>,
    /// `[value head][strip][key_dim][column of the strip]`
    memory: Vec<f32>,
}

/// A slot takes memory only once it is written.
pub struct States {
    heads: RecurrentHeads,
    /// `[slot][key head]`
    all: Vec<Mutex<State>>,
}

fn strip_width() -> usize {
    STRIP_VECTORS * vectorize!(|simd| lanes(simd))
}

/// Takes one strip, whose first column is `first`, through all the tokens.
#[inline(always)]
fn advance<S: Simd>(simd: S, strip: &mut [f32], first: usize, tokens: &Tokens, output: &mut Block) {
    let lines = S::as_mut_simd_f32s(strip).0.as_chunks_mut::<STRIP_VECTORS>().0;
    let zeros = [simd.splat_f32s(0.0); STRIP_VECTORS];
    let vectors = (output.cols - first).div_ceil(S::F32_LANES).min(STRIP_VECTORS);
    for row in 0..output.rows() {
        let keys = tokens.keys.row(row);
        let decay = simd.splat_f32s(decay(tokens.log_decays[row]));
        let mut recalled = zeros;
        for (line, &key) in lines.iter().zip(keys) {
            for i in 0..STRIP_VECTORS {
                recalled[i] = simd.mul_add_e_f32s(simd.splat_f32s(key), line[i], recalled[i]);
            }
        }
        let mut written = zeros;
        for i in 0..vectors {
            let value = load(simd, tokens.values.row(row), first + i * S::F32_LANES, 0.0);
            let surprise = simd.sub_f32s(value, simd.mul_f32s(decay, recalled[i]));
            written[i] = simd.mul_f32s(surprise, simd.splat_f32s(tokens.strengths[row]));
        }
        let mut answers = zeros;
        for ((line, &key), &query) in lines.iter_mut().zip(keys).zip(tokens.queries.row(row)) {
            for i in 0..STRIP_VECTORS {
                let faded = simd.mul_f32s(decay, line[i]);
                line[i] = simd.mul_add_e_f32s(simd.splat_f32s(key), written[i], faded);
                answers[i] = simd.mul_add_e_f32s(simd.splat_f32s(query), line[i], answers[i]);
            }
        }
        for (i, &answer) in answers[..vectors].iter().enumerate() {
            store(simd, output.row_mut(row), first + i * S::F32_LANES, answer);
        }
    }
}

impl State {
    /// Keeps its buffers, since new ones are slow to touch.
    fn copy_from(&mut self, other: &Self) {
        self.tail.clone_from(&other.tail);
        self.memory.clone_from(&other.memory);
    }

    fn reset(&mut self, heads: RecurrentHeads) {
        self.tail.clear();
        self.tail.resize((heads.convolution - 1) * heads.channels() / heads.key, 0.0);
        let columns = heads.value_dim.next_multiple_of(strip_width());
        self.memory.clear();
        self.memory.resize(heads.group() * columns * heads.key_dim, 0.0);
    }

    /// Takes in some `rows` of the batch, and appends to the output of each value head.
    fn absorb(&mut self, head: &KeyHead, rows: Range<usize>, outputs: &mut [Block]) {
        let mut raw = head.raw(rows.clone());
        raw.values.splice(..0, self.tail.iter().copied());
        let own = raw.rows() - rows.len()..raw.rows();
        let (ready, _) = head.activate(head.convolve(&raw, own, |row| row.checked_sub(1)));
        self.tail.copy_from_slice(&raw.values[rows.len() * raw.cols..]);

        let width = strip_width();
        let len = self.memory.len() / outputs.len();
        let memories = self.memory.chunks_exact_mut(len);
        for ((member, memory), all) in head.members().zip(memories).zip(outputs) {
            let tokens = head.tokens(&ready, member, rows.clone());
            let mut output = Block::zeros(rows.len(), all.cols);
            let strips = memory.chunks_exact_mut(width * tokens.keys.shape()[1]);
            for (first, strip) in (0..).step_by(width).zip(strips) {
                vectorize!(|simd| advance(simd, strip, first, &tokens, &mut output));
            }
            all.values.extend(output.values);
        }
    }
}

impl States {
    pub(in crate::cpu) fn new(heads: RecurrentHeads, slots: usize) -> Self {
        Self { heads, all: (0..slots * heads.key).map(|_| Mutex::default()).collect() }
    }

    fn part(&self, slot: usize, head: &KeyHead) -> MutexGuard<'_, State> {
        let state = &self.all[slot * self.heads.key + head.index];
        state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The output of each of the head's members, for the run that starts at the row `first`.
    fn run(&self, head: &KeyHead, carry: &Carry, first: usize) -> Vec<Block> {
        let last = carry.saves.last().expect("a run's end is saved").slot;
        let mut state = self.part(last, head);
        match carry.from {
            None => state.reset(self.heads),
            Some(from) if from != last => state.copy_from(&self.part(from, head)),
            Some(_) => {}
        }
        let mut outputs = vec![Block::empty(self.heads.value_dim); self.heads.group()];
        let mut done = 0;
        for save in &carry.saves {
            state.absorb(head, first + done..first + save.after, &mut outputs);
            done = save.after;
            if save.slot != last {
                self.part(save.slot, head).copy_from(&state);
            }
        }
        outputs
    }

    pub(in crate::cpu) fn carry(&mut self, inputs: &Inputs, carries: &[Carry]) -> Matrix<Cpu> {
        let mut firsts = vec![0];
        for carry in carries {
            firsts.push(firsts[firsts.len() - 1] + carry.rows);
        }
        inputs.output(inputs.each_head(|head| {
            let runs = carries.par_iter().zip(&firsts);
            let runs: Vec<_> = runs.map(|(carry, &first)| self.run(&head, carry, first)).collect();
            let joined = |member: usize| Block {
                values: runs.iter().flat_map(|run| &run[member].values).copied().collect(),
                cols: self.heads.value_dim,
            };
            (0..self.heads.group()).map(joined).collect()
        }))
    }
}
