//! What a pass holds, worked out before there is a model, and the limits that a plan draws from that.

use rollcage_model::{Architecture, Widths};

use crate::settings::Recompute;
use crate::{Sharding, TrainSettings};

/// What a memory plan allows the trainer's passes, in tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PassLimits {
    /// For the phases that do not set `train.micro_batch_tokens`.
    pub micro_batch: usize,
    /// The longest pass that may go over a phase's budget.
    pub longest: usize,
}

impl PassLimits {
    /// For a device whose memory is ample, or not known.
    pub const USUAL: Self = Self { micro_batch: 1280, longest: usize::MAX };

    /// What both allow.
    pub(crate) fn least(self, other: Self) -> Self {
        Self {
            micro_batch: self.micro_batch.min(other.micro_batch),
            longest: self.longest.min(other.longest),
        }
    }
}

/// What a pass holds for each token, in bytes, if all of them are scored. Idle buffers count.
pub struct PassCost {
    layers: usize,
    /// What the layers keep for the backward pass: all of them, and one of each kind.
    all_layers: usize,
    each_kind: usize,
    /// A layer's input, which is all that it keeps if it is to be computed again.
    input: usize,
    /// What lives only while a layer is at work.
    passing: usize,
    /// The last layer goes on with only the scored rows, in passing buffers of their own.
    last_layer: usize,
    /// The scores' derivatives in f32, the table of angles, which grows by doubling, and what all
    /// layers read.
    wide: usize,
    /// A row of logits, and their derivatives.
    logits: usize,
    logit_rows: usize,
}

impl PassCost {
    /// The device holds the logits of `logit_rows` rows at once.
    pub fn new(model: &Architecture, rank: usize, element_bytes: usize, logit_rows: usize) -> Self {
        let hidden = model.hidden_size;
        let kinds = model.distinct_widths();
        // Two norms' inputs; the mixer's input and output; the gate's two inputs; and the low-rank
        // products.
        let kept = |it: &Widths| {
            let usual = 2 * hidden + it.qkv + it.mixed + 2 * it.inner + it.low_rank_products * rank;
            (usual + it.more_kept) * element_bytes + model.heads.query * size_of::<f32>()
        };
        let after_mixer =
            |it: &Widths| (5 * hidden + 4 * it.inner + it.mixed + it.more_passing) * element_bytes;
        let passing = |it: &Widths| {
            let of_mixer = (2 * it.qkv + it.more_kept) * element_bytes;
            after_mixer(it) + of_mixer + it.training_floats * size_of::<f32>()
        };
        let wide = (6 * hidden + 2 * model.angles_per_token()) * size_of::<f32>();
        Self {
            layers: model.layers.len(),
            all_layers: model.widths().iter().map(kept).sum(),
            each_kind: kinds.iter().map(kept).sum(),
            input: hidden * element_bytes,
            passing: kinds.iter().map(passing).sum(),
            last_layer: kinds.iter().map(after_mixer).max().unwrap_or(0),
            wide: wide + model.carried_width() * element_bytes,
            logits: model.vocab_size * (size_of::<f32>() + element_bytes),
            logit_rows,
        }
    }

    fn bytes(&self, tokens: usize, recomputes: bool) -> u64 {
        let (kept, passing) = match recomputes {
            true => (self.layers * self.input + self.each_kind, self.passing + self.input * 2),
            false => (self.all_layers, self.passing + self.last_layer),
        };
        let logits = tokens.min(self.logit_rows) * self.logits;
        (tokens * (kept + self.wide) + logits.max(tokens * passing)) as u64
    }

    /// The most that any pass holds under these settings and limits.
    pub fn most_bytes(&self, settings: &TrainSettings, limits: PassLimits) -> u64 {
        let settings = TrainSettings { limits, ..settings.clone() };
        let bytes = |tokens| self.bytes(tokens, settings.recomputes(tokens));
        bytes(settings.budget()).max(bytes(settings.longest_pass()))
    }
}

impl TrainSettings {
    /// The tokens of an ordinary micro-batch.
    pub(crate) fn budget(&self) -> usize {
        self.micro_batch_tokens.map_or(self.limits.micro_batch, |tokens| tokens.get() as usize)
    }

    pub(crate) fn longest_pass(&self) -> usize {
        self.limits.longest.max(self.budget())
    }

    /// Whether a pass of this many tokens computes its layers twice.
    pub(crate) fn recomputes(&self, tokens: usize) -> bool {
        match self.recompute {
            Recompute::Auto => tokens > self.budget() || self.sharding == Sharding::Full,
            Recompute::Always => true,
            Recompute::Never => false,
        }
    }
}
