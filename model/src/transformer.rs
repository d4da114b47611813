//! A model's weights on a device.

use std::convert::Infallible;
use std::sync::{Arc, Mutex, PoisonError};

use burn::tensor::{Tensor, TensorData};
use rollcage_kernels::{Freezing, Kernels, Layout, Rotation, Rows};

use crate::arrangement::Arrangement;
use crate::model_table::Product;
use crate::small::{Fixed, Small};
use crate::tokenizer_files::TokenizerFiles;
use crate::{
    Architecture, Error, Fingerprint, ModelFiles, ModelTable, TensorDigests, WeightReader,
};

/// The table of angles starts with this many positions, and doubles as sequences grow.
const FIRST_POSITIONS: usize = 2048;

/// A table of angles for each of a model's ways to rotate.
#[derive(Clone)]
pub struct Rotations<K: Kernels>(pub(crate) Vec<Rotation<K>>);

impl<K: Kernels> Rotations<K> {
    fn new(model: &Architecture, positions: usize, device: &K::Device) -> Self {
        Self(model.ropes.iter().map(|rope| rope.rotation(positions, device)).collect())
    }

    pub fn positions(&self) -> usize {
        self.0[0].positions()
    }
}

/// What all versions of a model's weights share.
struct Frame<K: Kernels> {
    table: ModelTable,
    device: K::Device,
    fingerprint: Fingerprint,
    layers: Vec<Fixed<K>>,
    rotations: Mutex<Rotations<K>>,
}

#[derive(Clone)]
enum Weight<K: Kernels> {
    Plain(K::Frozen),
    Experts(K::Experts),
}

/// One version of a model's weights on device `K`. Clones share them.
///
/// It may be *hollow*, and lack some of its matrices. A pass needs those of its current stage alone.
#[derive(Clone)]
pub struct Transformer<K: Kernels> {
    frame: Arc<Frame<K>>,
    pub(crate) small: Arc<Small<K>>,
    matrices: Vec<Option<Weight<K>>>,
}

impl<K: Kernels> Weight<K> {
    fn read<Failure>(
        next: impl FnMut(usize) -> Result<TensorData, Failure>,
        product: &Product,
        small: &[f32],
        device: &K::Device,
    ) -> Result<Self, Failure> {
        let freezing = Freezing { is_nf4: product.is_nf4(), ..product.freezing(small) };
        Ok(match product.experts() {
            Some(count) => Self::Experts(K::freeze_experts(next, count, freezing, device)?),
            None => Self::Plain(K::freeze(next, freezing, device)?),
        })
    }
}

impl<K: Kernels> Transformer<K> {
    pub fn load(files: &ModelFiles, device: &K::Device) -> Result<Self, Error> {
        Self::open(files, None, device)
    }

    /// With no matrix. It still needs the `digests` of them all.
    pub fn hollow(
        files: &ModelFiles,
        digests: TensorDigests,
        device: &K::Device,
    ) -> Result<Self, Error> {
        Self::open(files, Some(digests), device)
    }

    fn open(
        files: &ModelFiles,
        of_matrices: Option<TensorDigests>,
        device: &K::Device,
    ) -> Result<Self, Error> {
        let model = &files.architecture;
        let table = ModelTable::new(model);
        let mut reader = WeightReader::of(files.weights()?, model, &table);
        let vocabulary = TokenizerFiles::read(&files.folder)?.tokenizer.get_vocab(true);
        reader.check()?;
        let small = reader.small()?;
        let mut matrices = vec![None; table.products.len()];
        if of_matrices.is_none() {
            for (index, product) in table.products.iter().enumerate() {
                matrices[index] =
                    Some(Weight::read(reader.matrix(index), product, &small, device)?);
            }
        }
        let mut layers = Vec::new();
        for index in 0..model.layers.len() {
            let arrangement = Arrangement::new(model, index, device);
            layers.push(Fixed { scale: reader.layer_scale(index)?, arrangement });
        }
        let mut digests = reader.digests();
        digests.extend(of_matrices.unwrap_or_default());
        let small = Arc::new(Small::new(small, model, &table, device));
        let frame = Frame {
            table,
            device: device.clone(),
            fingerprint: Fingerprint::new(files, &digests, vocabulary),
            layers,
            rotations: Mutex::new(Rotations::new(model, FIRST_POSITIONS, device)),
        };
        Ok(Self { frame: Arc::new(frame), small, matrices })
    }

    /// The same version with no matrix.
    pub fn hollowed(&self) -> Self {
        let matrices = vec![None; self.matrices.len()];
        Self { frame: self.frame.clone(), small: self.small.clone(), matrices }
    }

    /// A hollow version that has these values in the table's first block.
    pub fn with_small(&self, values: Vec<f32>) -> Self {
        let small = Small::new(values, self.architecture(), self.table(), self.device());
        Self { small: Arc::new(small), ..self.hollowed() }
    }

    /// Gives it a matrix, which starts `values` that are [stored](Kernels::stored).
    pub fn fill(&mut self, matrix: usize, values: Tensor<K, 1>) {
        let product = &self.frame.table.products[matrix];
        let freezing = product.freezing(&self.small.values);
        self.matrices[matrix] = Some(match product.experts() {
            Some(count) => Weight::Experts(K::frozen_experts(values, count, freezing)),
            None => Weight::Plain(K::frozen(values, freezing)),
        });
    }

    /// The same from the host, where `next` is as for [`Kernels::freeze`].
    pub(crate) fn fill_from(&mut self, matrix: usize, mut next: impl FnMut(usize) -> TensorData) {
        let Frame { table, device, .. } = &*self.frame;
        let next = |most| Ok::<_, Infallible>(next(most));
        let Ok(weight) = Weight::read(next, &table.products[matrix], &self.small.values, device);
        self.matrices[matrix] = Some(weight);
    }

    /// Those of the untrained weights.
    pub fn files(&self) -> &ModelFiles {
        &self.frame.fingerprint.files
    }

    pub fn architecture(&self) -> &Architecture {
        &self.files().architecture
    }

    pub fn table(&self) -> &ModelTable {
        &self.frame.table
    }

    pub fn device(&self) -> &K::Device {
        &self.frame.device
    }

    /// Of the untrained weights.
    pub fn fingerprint(&self) -> &Fingerprint {
        &self.frame.fingerprint
    }

    pub fn head(&self) -> &K::Frozen {
        self.matrix(self.table().head)
    }

    pub(crate) fn fixed(&self, layer: usize) -> &Fixed<K> {
        &self.frame.layers[layer]
    }

    pub(crate) fn matrix(&self, matrix: usize) -> &K::Frozen {
        let Some(Weight::Plain(frozen)) = &self.matrices[matrix] else {
            panic!("matrix {matrix} is absent")
        };
        frozen
    }

    pub(crate) fn experts(&self, matrix: usize) -> &K::Experts {
        let Some(Weight::Experts(experts)) = &self.matrices[matrix] else {
            panic!("matrix {matrix} is absent")
        };
        experts
    }

    /// The rows of a pass through this model.
    pub fn rows<'a>(
        &self,
        tokens: &'a [u32],
        layout: &'a Arc<Layout>,
        outputs: &'a [usize],
    ) -> Rows<'a> {
        let model = self.architecture();
        Rows {
            window: model.window,
            window_heads: model.window_heads,
            routing: model.routing,
            convolution: model.recurrent_heads.map(|heads| heads.convolution),
            ..Rows::new(tokens, layout, outputs, model.heads)
        }
    }

    /// Tables of angles for at least this many positions.
    pub fn rotations(&self, positions: usize) -> Rotations<K> {
        let known = || self.frame.rotations.lock().unwrap_or_else(PoisonError::into_inner);
        let rotations = known().clone();
        if rotations.positions() >= positions {
            return rotations;
        }
        // The upload may wait for the device's thread, and another role's pass there for the lock.
        let longer =
            Rotations::new(self.architecture(), positions.next_power_of_two(), self.device());
        *known() = longer.clone();
        longer
    }
}
