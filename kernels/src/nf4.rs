//! Weights in four and a half bits. Each is one of NF4's sixteen levels, times a scale that it
//! shares with its neighbours in a row.
//!
//! The published method has an f32 scale for 64 weights, which is their largest magnitude. The same
//! bits hold a bf16 scale for 32. It has the sign of the largest weight, since there are more
//! positive levels than negative ones, and is then fitted by least squares.
//!
//! Every machine finds the same codes: all sums have a fixed order, and none is fused.

use rayon::prelude::*;

/// The weights that share a scale.
pub const BLOCK: usize = 32;
pub(crate) const WORD_CODES: usize = 8;
/// Blocks that are worth a thread's while.
const TASK_BLOCKS: usize = 512;

/// Quantiles of the normal distribution, from Dettmers et al. (2023), "QLoRA".
pub(crate) const LEVELS: [f32; 16] = [
    -1.0,
    -0.696_192_8,
    -0.525_073_05,
    -0.394_917_5,
    -0.284_441_38,
    -0.184_773_43,
    -0.091_050_036,
    0.0,
    0.079_580_3,
    0.160_930_2,
    0.246_112_3,
    0.337_915_24,
    0.440_709_83,
    0.562_617,
    0.722_956_84,
    1.0,
];

/// The memory that this many weights take.
pub fn bytes(weights: usize) -> usize {
    weights / 2 + weights / BLOCK * size_of::<u16>()
}

/// The nearest bf16 to a finite value.
#[inline(always)]
pub(crate) fn narrowed(value: f32) -> f32 {
    let bits = value.to_bits();
    f32::from_bits(bits.wrapping_add(0x7fff + (bits >> 16 & 1)) & 0xffff_0000)
}

#[derive(Clone, Copy)]
pub(crate) struct Block {
    pub(crate) codes: [u8; BLOCK],
    /// A bf16.
    pub(crate) scale: f32,
}

impl Block {
    fn new(values: &[f32; BLOCK]) -> Self {
        let larger = |best: f32, &value: &f32| if value.abs() > best.abs() { value } else { best };
        let largest = values.iter().fold(0.0, larger);
        let inverse = if largest == 0.0 { 0.0 } else { 1.0 / largest };
        let scaled = values.map(|value| value * inverse);
        let mut codes = [0u32; BLOCK];
        for pair in LEVELS.windows(2) {
            let middle = 0.5 * (pair[0] + pair[1]);
            for (code, &value) in codes.iter_mut().zip(&scaled) {
                *code += u32::from(value > middle);
            }
        }
        let mut overlap = 0.0;
        let mut squares = 0.0;
        for (&code, value) in codes.iter().zip(values) {
            let level = LEVELS[code as usize % LEVELS.len()];
            overlap += level * value;
            squares += level * level;
        }
        let scale = if squares == 0.0 { 0.0 } else { narrowed(overlap / squares) };
        Self { codes: codes.map(|code| code as u8), scale }
    }

    /// They are bf16, so that every device can hold them exactly.
    fn values(self) -> [f32; BLOCK] {
        self.codes.map(|code| narrowed(LEVELS[usize::from(code)] * self.scale))
    }
}

/// `values` are whole blocks.
pub(crate) fn encode(values: &[f32]) -> Vec<Block> {
    let (blocks, rest) = values.as_chunks();
    assert!(rest.is_empty(), "a row of NF4 is whole blocks");
    blocks.par_iter().with_min_len(TASK_BLOCKS).map(Block::new).collect()
}

/// Turns whole blocks of weights into the numbers that a device computes with.
pub fn round(values: &mut [f32]) {
    let blocks = encode(values);
    for (values, block) in values.as_chunks_mut().0.iter_mut().zip(blocks) {
        *values = block.values();
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;

    #[test]
    fn the_error_is_smaller_than_the_published_methods() {
        let mut random = ChaCha8Rng::seed_from_u64(0);
        let bell = |_| (0..12).map(|_| random.random::<f32>() - 0.5).sum();
        let weights: Vec<f32> = (0..1 << 16).map(bell).collect();
        let mut ours = weights.clone();
        round(&mut ours);
        let our_error: f32 = ours.iter().zip(&weights).map(|(a, b)| (a - b).powi(2)).sum();

        let mut published_error = 0.0;
        for block in weights.chunks(64) {
            let scale = block.iter().fold(0f32, |most, weight| most.max(weight.abs()));
            for weight in block {
                let errors = LEVELS.map(|level| (level * scale - weight).powi(2));
                published_error += errors.into_iter().fold(f32::MAX, f32::min);
            }
        }
        assert!(our_error < 0.9 * published_error, "{our_error} against {published_error}");
    }

    #[test]
    fn zeros_stay_zeros() {
        let mut weights = [0.0; 2 * BLOCK];
        weights[0] = -3.0;
        let before = weights;
        round(&mut weights);
        assert_eq!(weights, before);
    }
}
