//! Direct preference optimisation: a logistic loss on how much more the policy has come to like a
//! pair's chosen reply than its rejected one.

use rollcage_kernels::Derivatives;
use rollcage_proto::ValidGroup;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Example, Objective, Term, Token, Totals, all_examples, total};
use crate::Error;
use crate::rules::first_broken;

/// The `[dpo]` section of a recipe.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct DpoSettings {
    /// Scales the margin in `-log sigmoid(margin)`. More keeps the policy nearer to the one that the
    /// phase began with.
    beta: f64,
}

impl Default for DpoSettings {
    fn default() -> Self {
        Self { beta: 0.1 }
    }
}

impl DpoSettings {
    pub fn validate(&self) -> Result<(), String> {
        first_broken("dpo", &[("beta", self.beta.is_finite() && self.beta > 0.0, "be above 0")])
    }

    /// An example's advantage is 1 if it is chosen, and else -1.
    fn margin(&self, pair: &[(&Example, &[Token])]) -> f64 {
        let gain = |(example, tokens): &(&Example, &[Token])| {
            example.advantage * tokens.iter().map(|it| it.logprob - it.reference).sum::<f64>()
        };
        self.beta * pair.iter().map(gain).sum::<f64>()
    }
}

/// `-log sigmoid(margin)`, with no overflow.
fn logistic_loss(margin: f64) -> f64 {
    (-margin).max(0.0) + (-margin.abs()).exp().ln_1p()
}

impl Objective for DpoSettings {
    /// A group's pair is its best reply and its worst.
    fn examples<'a>(
        &self,
        groups: &'a [ValidGroup],
        totals: &mut dyn Totals,
    ) -> Result<Vec<Example<'a>>, Error> {
        let mut examples = Vec::new();
        for (pair, group) in groups.chunks(1).enumerate() {
            let scored = all_examples(group).filter_map(|it| Some((it.trajectory.reward()?, it)));
            let mut scored = Vec::from_iter(scored);
            scored.sort_by(|a, b| a.0.total_cmp(&b.0));
            let (Some((best, chosen)), Some((worst, rejected))) =
                (scored.pop(), scored.into_iter().next())
            else {
                continue;
            };
            if best > worst {
                examples.push(Example { advantage: 1.0, pair: Some(pair), ..chosen });
                examples.push(Example { advantage: -1.0, pair: Some(pair), ..rejected });
            }
        }
        let [pairs] = total(totals, [examples.len() as f64 / 2.0])?;
        examples.iter_mut().for_each(|example| example.weight = 1.0 / pairs);
        Ok(examples)
    }

    fn derivatives(&self) -> Derivatives {
        Derivatives::Logprob
    }

    fn needs_reference(&self) -> bool {
        true
    }

    /// Each token's part in the margin.
    fn terms(&self, example: &Example, tokens: &[Token]) -> Vec<Term> {
        let by_logprob = example.weight * self.beta * example.advantage;
        vec![Term { by_logprob, ..Default::default() }; tokens.len()]
    }

    fn joint_terms(&self, seen: &[(&Example, &[Token])]) -> Vec<Vec<Term>> {
        let mut all = Vec::new();
        for pair in seen.chunk_by(|a, b| a.0.pair == b.0.pair) {
            let margin = self.margin(pair);
            let by_margin = -1.0 / (1.0 + margin.exp());
            let first = all.len();
            for (example, tokens) in pair {
                let mut terms = self.terms(example, tokens);
                terms.iter_mut().for_each(|term| term.by_logprob *= by_margin);
                all.push(terms);
            }
            all[first][0].loss = pair[0].0.weight * logistic_loss(margin);
            all[first][0].margin = Some(margin);
        }
        all
    }
}
