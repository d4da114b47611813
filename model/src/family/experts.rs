//! What the families with experts share.

use rollcage_kernels::Routing;

use super::config::Config;
use crate::Architecture;
use crate::architecture::Experts;

const MOST_EXPERTS: usize = 2048;
const MOST_CHOSEN: usize = 32;
/// A GPU reads an expert's rows in vectors of this many weights.
const GRAIN: usize = 8;

impl Experts {
    /// As most families have them.
    pub(super) fn of_size(size: usize) -> Self {
        Self {
            size,
            renormalizes: true,
            name: "mlp.experts",
            router: "mlp.gate",
            has_biases: false,
            is_interleaved: false,
        }
    }
}

impl Config<'_> {
    /// Puts `experts` in place of the dense part of the layers whose index `is_sparse`.
    pub(super) fn mix(
        self,
        model: &mut Architecture,
        experts: Experts,
        is_sparse: impl Fn(usize) -> bool,
    ) -> Result<(), String> {
        let count = match self.count("num_local_experts")? {
            Some(count) => count,
            None => self.required("num_experts")?,
        };
        let chosen = self.required("num_experts_per_tok")?;
        if !(2..=MOST_EXPERTS).contains(&count) || chosen > count.min(MOST_CHOSEN) {
            return Err(format!(
                "{chosen} of {count} experts is not supported; a layer can have 2 to {MOST_EXPERTS}, of which a token takes up to {MOST_CHOSEN}"
            ));
        }
        if !experts.size.is_multiple_of(GRAIN) || !model.hidden_size.is_multiple_of(GRAIN) {
            return Err(format!(
                "its hidden size and that of its experts must be multiples of {GRAIN}"
            ));
        }
        let mut layers = 0;
        for (_, layer) in model.layers.iter_mut().enumerate().filter(|(index, _)| is_sparse(*index))
        {
            layer.feed.dense = None;
            layer.feed.experts = Some(experts);
            layers += 1;
        }
        model.routing = (layers > 0).then_some(Routing { layers, experts: count, chosen });
        Ok(())
    }
}
