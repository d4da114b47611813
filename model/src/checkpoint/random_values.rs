//! The weights of a model that has no weight files.

use std::hash::{DefaultHasher, Hash, Hasher};

use half::bf16;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

/// A tensor's values, without end. They keep the variance of a layer's input, and are bf16, as
/// most checkpoints' are.
pub(super) struct RandomValues {
    random: SmallRng,
    /// Of their range. `None` for a norm's weights, which are all 1.
    width: Option<f32>,
}

impl RandomValues {
    pub(super) fn new(name: &str, shape: &[usize]) -> Self {
        let mut seed = DefaultHasher::new();
        name.hash(&mut seed);
        Self {
            random: SmallRng::seed_from_u64(seed.finish()),
            width: shape[1..].last().map(|&inputs| (12.0 / inputs as f32).sqrt()),
        }
    }

    pub(super) fn take(&mut self, count: usize) -> Vec<bf16> {
        let Some(width) = self.width else { return vec![bf16::ONE; count] };
        let mut draws = vec![0i16; count];
        self.random.fill(&mut draws[..]);
        let step = width / 65_536.0;
        let value = |draw| bf16::from_bits(((f32::from(draw) * step).to_bits() >> 16) as u16);
        draws.into_iter().map(value).collect()
    }
}
