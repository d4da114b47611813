//! What the forward passes of a step saw, and its metrics.

use rollcage_telemetry::Metrics;

use crate::objective::{Term, Token, k3};

#[derive(Default)]
pub(crate) struct Measured {
    /// For each example, in the objective's order.
    pub(super) examples: Vec<Vec<(Token, Term)>>,
    /// For each rank.
    pub(super) packed_tokens: Vec<usize>,
    pub(super) micro_batches: usize,
    pub(super) has_reference: bool,
    /// For each example, whether it has the sampler's log-probabilities and met no update before.
    pub(super) is_comparable: Vec<bool>,
    /// The updates that it covers, besides the first.
    pub(super) later_updates: usize,
}

/// Two estimates of a divergence from log-ratios: their mean, and half their mean square.
pub(super) fn divergence(name: &str, log_ratios: impl Iterator<Item = f64> + Clone) -> Metrics {
    let count = log_ratios.clone().count() as f64;
    let sums =
        [("v1", log_ratios.clone().sum::<f64>()), ("v2", log_ratios.map(|d| d * d / 2.0).sum())];
    sums.map(|(version, sum)| (format!("train/{name}_{version}"), sum / count)).into()
}

impl Measured {
    pub(super) fn tokens(&self) -> impl Iterator<Item = &(Token, Term)> {
        self.examples.iter().flatten()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.examples.is_empty()
    }

    /// The mean over its updates.
    pub(crate) fn loss(&self) -> f64 {
        self.tokens().map(|(_, term)| term.loss).sum::<f64>() / (1 + self.later_updates) as f64
    }

    /// Adds what the next update of the same batch saw.
    pub(super) fn absorb(&mut self, next: Self) {
        if self.is_empty() {
            *self = next;
        } else if !next.is_empty() {
            self.examples.extend(next.examples);
            self.is_comparable.resize(self.examples.len(), false);
            self.packed_tokens
                .iter_mut()
                .zip(next.packed_tokens)
                .for_each(|(sum, more)| *sum += more);
            self.micro_batches += next.micro_batches;
            self.later_updates += 1;
        }
    }

    pub(super) fn mean(&self, value: fn(&Token, &Term) -> f64) -> f64 {
        self.tokens().map(|(token, term)| value(token, term)).sum::<f64>()
            / self.tokens().count() as f64
    }

    pub(super) fn metrics(&self) -> Metrics {
        let compared = self.examples.iter().zip(&self.is_comparable).filter(|(_, is)| **is);
        let gaps =
            compared.flat_map(|(tokens, _)| tokens).map(|(token, _)| token.logprob - token.sampler);
        let packed = self.packed_tokens.iter().map(|&tokens| tokens as f64);
        let mut metrics = vec![
            ("tokens/trained", self.tokens().count() as f64),
            ("tokens/packed", packed.clone().fold(0.0, |sum, tokens| sum + tokens)),
            ("train/micro_batches", self.micro_batches as f64),
        ];
        if packed.len() > 1 {
            metrics.extend([
                ("ranks/count", packed.len() as f64),
                ("ranks/least_tokens", packed.clone().fold(f64::INFINITY, f64::min)),
                ("ranks/most_tokens", packed.fold(0.0, f64::max)),
            ]);
        }
        if !self.is_empty() {
            metrics.extend([
                ("train/loss", self.loss()),
                ("train/entropy", self.mean(|token, _| token.entropy)),
                ("train/clipped_share", self.mean(|_, term| f64::from(u8::from(term.clipped)))),
                (
                    "train/sampler_gap",
                    gaps.clone().map(k3).sum::<f64>() / gaps.clone().count() as f64,
                ),
                ("train/sampler_gap_max", gaps.clone().map(f64::abs).fold(f64::NAN, f64::max)),
            ]);
            metrics.extend(
                self.has_reference.then(|| {
                    ("train/kl", self.mean(|token, _| k3(token.reference - token.logprob)))
                }),
            );
        }
        let named = metrics.into_iter().map(|(name, value)| (name.to_owned(), value));
        named.chain(divergence("kl_sample_train", gaps.map(|gap| -gap))).collect()
    }
}
