//! What a rank's forward passes saw in a step, and the metrics of all the ranks together.

use rollcage_telemetry::Metrics;

use crate::Error;
use crate::objective::{Example, Objective, Term, Token, k3, total};
use crate::packing::MicroBatch;
use crate::ranks::Peers;

#[derive(Default)]
pub(crate) struct Measured {
    /// For each of the rank's examples, in the objective's order.
    pub(super) examples: Vec<Vec<(Token, Term)>>,
    /// For each of them, whether it has the sampler's log-probabilities and met no update before.
    is_comparable: Vec<bool>,
    pub(super) packed_tokens: usize,
    pub(super) micro_batches: usize,
    /// Over all ranks, for each update that had an example.
    pub(super) losses: Vec<f64>,
}

/// Two estimates of a divergence from log-ratios: their mean, and half their mean square.
pub(super) fn divergence(
    name: &str,
    log_ratios: impl Iterator<Item = f64> + Clone,
    peers: &mut Peers,
) -> Result<Metrics, Error> {
    let sum = |value: fn(f64) -> f64| log_ratios.clone().map(value).sum::<f64>();
    let [count, first, second] = total(peers, [sum(|_| 1.0), sum(|d| d), sum(|d| d * d / 2.0)])?;
    Ok([(format!("train/{name}_v1"), first / count), (format!("train/{name}_v2"), second / count)]
        .into())
}

impl Measured {
    /// Before any pass.
    pub(super) fn new(examples: &[Example], batches: &[MicroBatch]) -> Self {
        let real = || batches.iter().filter(|batch| !batch.examples.is_empty());
        let was_sampled = |example: &Example| !example.trajectory.logprobs.is_empty();
        Self {
            examples: vec![Vec::new(); examples.len()],
            is_comparable: examples.iter().map(was_sampled).collect(),
            packed_tokens: real().map(|batch| batch.tokens.len()).sum(),
            micro_batches: real().count(),
            losses: Vec::new(),
        }
    }

    pub(super) fn tokens(&self) -> impl Iterator<Item = &(Token, Term)> {
        self.examples.iter().flatten()
    }

    /// Whether no rank had an example.
    pub(super) fn is_empty(&self) -> bool {
        self.losses.is_empty()
    }

    /// The mean over its updates.
    pub(super) fn loss(&self) -> f64 {
        self.losses.iter().sum::<f64>() / self.losses.len().max(1) as f64
    }

    /// Adds what the next update of the same batch saw.
    pub(super) fn absorb(&mut self, next: Self) {
        if self.is_empty() {
            *self = next;
            return;
        }
        self.examples.extend(next.examples);
        self.is_comparable.resize(self.examples.len(), false);
        self.packed_tokens += next.packed_tokens;
        self.micro_batches += next.micro_batches;
        self.losses.extend(next.losses);
    }

    /// A collective.
    pub(super) fn metrics(
        &self,
        objective: &dyn Objective,
        peers: &mut Peers,
    ) -> Result<Metrics, Error> {
        let compared = self.examples.iter().zip(&self.is_comparable).filter(|(_, is)| **is);
        let gaps =
            compared.flat_map(|(tokens, _)| tokens).map(|(token, _)| token.logprob - token.sampler);
        let sum = |value: fn(&Token, &Term) -> f64| {
            self.tokens().fold(0.0, |sum, (token, term)| sum + value(token, term))
        };
        let packed = self.packed_tokens as f64;
        let counts = [1.0, packed, self.micro_batches as f64, gaps.clone().count() as f64];
        let [ranks, all_packed, micro_batches, compared] = total(peers, counts)?;
        let sums = [
            sum(|_, _| 1.0),
            sum(|token, _| token.entropy),
            sum(|_, term| u8::from(term.clipped).into()),
            sum(|token, _| k3(token.reference - token.logprob)),
            sum(|_, term| term.value_loss),
            gaps.clone().map(k3).sum(),
        ];
        let [tokens, entropy, clipped, kl, value_loss, gap] = total(peers, sums)?;
        let mut largest = [gaps.clone().map(f64::abs).fold(f64::NAN, f64::max), packed, -packed];
        peers.combine(&mut largest, f64::max)?;
        let [largest_gap, most_tokens, minus_least_tokens] = largest;

        let mut metrics = vec![
            ("tokens/trained", tokens),
            ("tokens/packed", all_packed),
            ("train/micro_batches", micro_batches),
        ];
        if ranks > 1.0 {
            metrics.extend([
                ("ranks/count", ranks),
                ("ranks/least_tokens", -minus_least_tokens),
                ("ranks/most_tokens", most_tokens),
            ]);
        }
        if !self.is_empty() {
            metrics.extend([
                ("train/loss", self.loss()),
                ("train/entropy", entropy / tokens),
                ("train/clipped_share", clipped / tokens),
                ("train/sampler_gap", gap / compared),
                ("train/sampler_gap_max", largest_gap),
            ]);
        }
        if objective.needs_reference() {
            metrics.push(("train/kl", kl / tokens));
        }
        let margins = || self.tokens().filter_map(|(_, term)| term.margin);
        let right = margins().filter(|&margin| margin > 0.0).count();
        let [pairs, margin, right] =
            total(peers, [margins().count() as f64, margins().sum(), right as f64])?;
        if pairs > 0.0 {
            metrics.extend([
                ("train/dpo_margin", margin / pairs),
                ("train/dpo_accuracy", right / pairs),
            ]);
        }
        if objective.needs_value_head() {
            metrics.push(("train/value_loss", value_loss / tokens));
        }
        let named = metrics.into_iter().map(|(name, value)| (name.to_owned(), value));
        Ok(named.chain(divergence("kl_sample_train", gaps.map(|gap| -gap), peers)?).collect())
    }
}
