//! The `[grpo]` section of a recipe.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::rules::{first_broken, is_non_negative};

/// Settings that are absent take the default of the chosen `loss`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct GrpoSettings {
    /// `clip`: PPO's clipped loss on each token's ratio. `gspo`: the same on one ratio a reply.
    /// `cispo`: `-min(ratio, cap) * A * logprob`, with no gradient through the ratio.
    /// `importance_sampling`: `-ratio * A`, unclipped.
    pub(super) loss: Loss,
    /// `group_std`: `(r - mean) / (sd + 1e-4)`. `batch_std`: the same with the whole batch's `sd`.
    /// `mean`: `r - mean`. `rloo`: `r` minus the mean of the others.
    pub(super) advantage: Advantage,
    /// The divisor of a token's loss. `token`: all trained tokens of the step. `sequence`: replies
    /// × its reply's length. `constant`: replies × the reply limit. Unless set, `token`, or
    /// `sequence` for GSPO.
    aggregation: Option<Aggregation>,
    /// The ratio is clipped below at `1 - eps_low`. Unless set, 0.2, or 3e-4 for GSPO.
    eps_low: Option<f64>,
    /// The ratio is clipped above at `1 + eps_high`. Unless set, 0.28, or 4e-4 for GSPO.
    eps_high: Option<f64>,
    /// An upper bound on the ratio, which limits a stale token's pull. Unless set, 3 for `clip`, 5
    /// for CISPO and else `inf`.
    cap: Option<f64>,
    /// `sampler`: the ratio is against the sampler's probability. `trainer`: it is against the
    /// trainer's own, and `correction` weights the loss instead. Unless set, `sampler`, or
    /// `trainer` for GSPO.
    anchor: Option<Anchor>,
    /// A constant weight, the trainer's probability over the sampler's, of a token or a whole
    /// reply, clamped to its range or zero outside it: `token_truncate`, `token_mask`,
    /// `sequence_truncate`, `sequence_mask` or `none`. Unless set, `token_truncate` under the
    /// trainer anchor.
    correction: Option<Correction>,
    /// That range. Unless set, `[0, 2]`.
    correction_range: Option<[f64; 2]>,
    /// The weight of the penalty `exp(d) - d - 1`, where `d` is the log-probability under the
    /// policy that the phase began with, minus the present one. Costs one more forward pass.
    pub(super) beta: f64,
    /// Multiply the penalty by the ratio, which makes its gradient that of KL(policy‖reference).
    /// True unless set.
    kl_times_ratio: Option<bool>,
    /// A bonus on the mean entropy of the trained tokens.
    pub(super) entropy_coef: f64,
    /// Replies that the limit cut off carry no loss, but stay in their group's baseline.
    pub(super) mask_truncated: bool,
    /// Within the last this many tokens of a reply's limit, its reward falls linearly.
    pub(super) overlong_buffer: u32,
    /// How far it falls, at the limit. Unless set, 1.
    overlong_factor: Option<f64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(super) enum Loss {
    #[default]
    Clip,
    Gspo,
    Cispo,
    ImportanceSampling,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(super) enum Advantage {
    #[default]
    GroupStd,
    BatchStd,
    Mean,
    Rloo,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(super) enum Aggregation {
    Token,
    Sequence,
    Constant,
}

/// Whose log-probabilities the ratio is taken against.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(super) enum Anchor {
    Sampler,
    Trainer,
}

/// A constant weight for the gap between trainer and sampler, under the trainer anchor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(super) enum Correction {
    None,
    TokenTruncate,
    TokenMask,
    SequenceTruncate,
    SequenceMask,
}

impl GrpoSettings {
    pub fn validate(&self) -> Result<(), String> {
        let ([eps_low, eps_high], [low, high]) = (self.epsilons(), self.correction_range());
        let corrects = self.correction() != Correction::None;
        first_broken(
            "grpo",
            &[
                ("eps_low", (0.0..=1.0).contains(&eps_low), "be from 0 to 1"),
                ("eps_high", is_non_negative(eps_high), "be 0 or more"),
                ("cap", self.cap() > 1.0 + eps_high, "be above 1 + grpo.eps_high"),
                (
                    "correction",
                    !corrects || self.anchor() == Anchor::Trainer,
                    "be \"none\" unless grpo.anchor is \"trainer\"",
                ),
                (
                    "correction_range",
                    0.0 <= low && low < high,
                    "be [low, high], with 0 <= low < high",
                ),
                ("beta", is_non_negative(self.beta), "be 0 or more"),
                ("entropy_coef", self.entropy_coef.is_finite(), "be a finite number"),
                ("overlong_factor", is_non_negative(self.overlong_factor()), "be 0 or more"),
            ],
        )
    }

    /// With every default written out.
    pub fn resolved(&self) -> Self {
        let [eps_low, eps_high] = self.epsilons().map(Some);
        Self {
            aggregation: Some(self.aggregation()),
            eps_low,
            eps_high,
            cap: Some(self.cap()),
            anchor: Some(self.anchor()),
            correction: Some(self.correction()),
            correction_range: Some(self.correction_range()),
            kl_times_ratio: Some(self.kl_times_ratio()),
            overlong_factor: Some(self.overlong_factor()),
            ..self.clone()
        }
    }

    fn is_gspo(&self) -> bool {
        self.loss == Loss::Gspo
    }

    pub(super) fn aggregation(&self) -> Aggregation {
        self.aggregation.unwrap_or(if self.is_gspo() {
            Aggregation::Sequence
        } else {
            Aggregation::Token
        })
    }

    /// A whole sequence's ratio stays near 1, so GSPO's bounds are tiny.
    pub(super) fn epsilons(&self) -> [f64; 2] {
        let [low, high] = if self.is_gspo() { [3e-4, 4e-4] } else { [0.2, 0.28] };
        [self.eps_low.unwrap_or(low), self.eps_high.unwrap_or(high)]
    }

    pub(super) fn cap(&self) -> f64 {
        self.cap.unwrap_or(match self.loss {
            Loss::Clip => 3.0,
            Loss::Gspo | Loss::ImportanceSampling => f64::INFINITY,
            Loss::Cispo => 5.0,
        })
    }

    /// A sampler's rounding alone can exceed GSPO's bounds.
    pub(super) fn anchor(&self) -> Anchor {
        self.anchor.unwrap_or(if self.is_gspo() { Anchor::Trainer } else { Anchor::Sampler })
    }

    pub(super) fn correction(&self) -> Correction {
        self.correction.unwrap_or(match self.anchor() {
            Anchor::Sampler => Correction::None,
            Anchor::Trainer => Correction::TokenTruncate,
        })
    }

    pub(super) fn correction_range(&self) -> [f64; 2] {
        self.correction_range.unwrap_or([0.0, 2.0])
    }

    pub(super) fn kl_times_ratio(&self) -> bool {
        self.kl_times_ratio.unwrap_or(true)
    }

    pub(super) fn overlong_factor(&self) -> f64 {
        self.overlong_factor.unwrap_or(1.0)
    }
}
