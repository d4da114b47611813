//! Supervised fine-tuning: the mean negative log-likelihood of the trained tokens.

use rollcage_kernels::Derivatives;
use rollcage_proto::ValidGroup;

use super::{Example, Objective, Term, Token, Totals, all_examples, weigh_tokens};
use crate::Error;

pub(crate) struct Sft;

impl Objective for Sft {
    fn examples<'a>(
        &self,
        groups: &'a [ValidGroup],
        totals: &mut dyn Totals,
    ) -> Result<Vec<Example<'a>>, Error> {
        let mut examples = Vec::from_iter(all_examples(groups));
        weigh_tokens(&mut examples, 0.0, totals)?;
        Ok(examples)
    }

    fn derivatives(&self) -> Derivatives {
        Derivatives::Logprob
    }

    fn needs_reference(&self) -> bool {
        false
    }

    fn terms(&self, example: &Example, tokens: &[Token]) -> Vec<Term> {
        let term = |token: &Token| Term {
            loss: -example.weight * token.logprob,
            by_logprob: -example.weight,
            ..Default::default()
        };
        tokens.iter().map(term).collect()
    }
}
