//! The branch that lets tokens see each other, up to its last product.

use rollcage_kernels::ops::{self, Activation};
use rollcage_kernels::{Attention, Fused, Kernels, Matrix, Nonlinearity, Projection, Rotary};

use super::context::Context;
use super::{Pass, arranged};
use crate::architecture::Linear;
use crate::small::MixerWeights;

/// `nonlinearity(gate) * x`
pub(super) fn gate<B: Fused>(
    gate: Projection<B>,
    x: Projection<B>,
    nonlinearity: Nonlinearity,
) -> Activation<B> {
    ops::gated(ops::side_by_side(gate, x).into(), nonlinearity)
}

impl<K: Kernels> Pass<'_, K> {
    /// See [`super::Carried::lent`].
    pub(super) fn mix<B: Fused<Base = K>>(
        &self,
        index: usize,
        x: &Activation<B>,
        lent: &mut Vec<(usize, Matrix<B>)>,
        context: &mut impl Context<B>,
    ) -> Activation<B> {
        let arrangement = &self.model.fixed(index).arrangement;
        let product = self.linear(index, Linear::Qkv, x);
        let own_gate = arrangement.output_gate.as_ref().map(|it| ops::pick(product.clone(), it));
        match &self.model.small.layers[index].mixer {
            MixerWeights::Attention { norms, sinks } => {
                let model = self.model.architecture();
                let layer = model.attention(index).expect("the weights follow the description");
                let heads = model.heads_of(layer);
                let rotary = Rotary {
                    heads,
                    norms: norms.as_ref().map(|norms| norms.each_ref().map(|it| it.norm.clone())),
                    normalizes_values: layer.normalizes_values,
                    rotation: self.rotations.0[layer.rope].clone(),
                };
                let attention = Attention {
                    heads,
                    scale: layer.scale,
                    is_windowed: layer.is_windowed,
                    sinks: sinks.as_ref().map(|(sinks, _)| sinks.clone()),
                };
                let qkv = self.queries_keys_values(index, product, lent);
                let attended = context.attend(index, qkv, rotary, &attention);
                match own_gate {
                    Some(own) => gate(own.into(), attended.into(), Nonlinearity::Sigmoid),
                    None => Activation::kept(attended),
                }
            }
            MixerWeights::Recurrent { recurrence, norm, .. } => {
                let own_gate =
                    own_gate.map_or_else(|| self.linear(index, Linear::OutputGate, x), Into::into);
                let gates = self.linear(index, Linear::RecurrenceGates, x);
                let gates = arranged(gates, &arrangement.recurrence_gates);
                let qkv = arranged(product, &arrangement.qkv);
                let recalled = context.recur(index, qkv, gates, recurrence);
                gate(own_gate, self.norm(recalled.into(), norm).value.into(), Nonlinearity::Silu)
            }
        }
    }

    /// Of an attention, from its first product and what earlier layers have `lent`.
    fn queries_keys_values<B: Fused<Base = K>>(
        &self,
        index: usize,
        product: Projection<B>,
        lent: &mut Vec<(usize, Matrix<B>)>,
    ) -> Projection<B> {
        let model = self.model.architecture();
        let arrangement = &self.model.fixed(index).arrangement;
        let source = model.key_source(index);
        if let Some((_, borrowed)) = lent.iter().find(|(lender, _)| *lender == source) {
            return ops::side_by_side(product, borrowed.clone().into()).into();
        }
        let qkv = arranged(product, &arrangement.qkv);
        if let Some(columns) = &arrangement.lent {
            lent.push((index, ops::pick(qkv.clone(), columns)));
        }
        qkv
    }
}
