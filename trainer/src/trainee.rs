//! What a run trains, and on which model.

use std::ops::Range;

use rollcage_kernels::Kernels;
use rollcage_model::{
    Adapter, AdapterShape, Fingerprint, ModelFiles, ModelTable, Table, Transformer,
};

const VALUE_HEAD: [&str; 2] = ["value_head.weight", "value_head.bias"];

pub(crate) struct Trainee {
    pub(crate) base: Fingerprint,
    pub(crate) files: ModelFiles,
    /// `None` if every weight is trained.
    pub(crate) shape: Option<AdapterShape>,
    /// The policy's tensors, and after them any value head's.
    pub(crate) table: Table,
    /// The policy's part of the table: an adapter, or the blocks of a [`ModelTable`].
    pub(crate) blocks: Vec<Range<usize>>,
    pub(crate) value_head: Option<Range<usize>>,
}

impl Trainee {
    pub(crate) fn new<K: Kernels>(
        model: &Transformer<K>,
        shape: Option<AdapterShape>,
        has_value_head: bool,
    ) -> Self {
        let whole: &ModelTable = model.table();
        let mut table = shape.as_ref().map_or_else(|| whole.table().clone(), AdapterShape::table);
        let policy = 0..table.values();
        let blocks = match shape {
            Some(_) => vec![policy.clone()],
            None => [whole.small()].into_iter().chain(whole.matrices()).collect(),
        };
        if has_value_head {
            let [weight, bias] = VALUE_HEAD;
            table.push(weight.into(), vec![1, model.architecture().hidden_size]);
            table.push(bias.into(), vec![1]);
        }
        Self {
            base: model.fingerprint().clone(),
            files: model.files().clone(),
            value_head: has_value_head.then(|| policy.end..table.values()),
            shape,
            table,
            blocks,
        }
    }

    /// `parameters` start with the adapter's. `None` if every weight is trained.
    pub(crate) fn adapter(&self, mut parameters: Vec<f32>) -> Option<Adapter> {
        let shape = self.shape.clone()?;
        parameters.truncate(shape.parameters());
        Some(Adapter { shape, values: parameters })
    }
}
