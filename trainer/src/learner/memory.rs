//! What a backward pass holds, worked out before there is a model.

use rollcage_kernels::HEAD_CHUNK_BYTES;
use rollcage_model::Architecture;

use crate::TrainSettings;
use crate::settings::Recompute;

impl TrainSettings {
    /// The most bytes that a pass of `micro_batch_tokens` holds, if all of them are scored.
    pub fn pass_bytes(&self, model: &Architecture, rank: usize, element_bytes: usize) -> u64 {
        let (tokens, hidden) = (self.micro_batch_tokens.get() as usize, model.hidden_size);
        let [queries, keys] =
            [model.heads.query, model.heads.key_value].map(|n| n * model.heads.dim);
        // Two norms' inputs; queries and keys before and after their norms; values; attention's
        // output; the gate's two inputs; and seven low-rank products.
        let layer = 2 * hidden + 3 * (queries + keys) + 2 * model.intermediate_size + 7 * rank;
        let kept = match self.recompute {
            Recompute::Always => model.layers * hidden + layer,
            Recompute::Auto | Recompute::Never => model.layers * layer,
        };
        // A layer's gradients, and the products that make them.
        let passing = 2 * layer;
        let derivatives = 4 * hidden * size_of::<f32>();
        let logits = HEAD_CHUNK_BYTES.min(tokens * model.vocab_size * size_of::<f32>());
        (tokens * ((kept + passing) * element_bytes + derivatives) + 2 * logits) as u64
    }
}
