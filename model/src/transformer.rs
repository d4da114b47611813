//! A model's weights on a device.

use std::sync::{Arc, Mutex, PoisonError};

use rollcage_kernels::{Kernels, Layout, Rotation, Rows};

use crate::loader::{LayerInputs, LayerWeights, Loader, NamedNorm};
use crate::tokenizer_files::TokenizerFiles;
use crate::{Architecture, Error, Fingerprint, ModelFiles};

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

/// The frozen base model on device `K`.
pub struct Transformer<K: Kernels> {
    architecture: Architecture,
    device: K::Device,
    fingerprint: Fingerprint,
    pub(crate) embedding: K::Frozen,
    pub(crate) layer_inputs: Option<LayerInputs<K>>,
    pub(crate) layers: Vec<LayerWeights<K>>,
    pub(crate) norm: NamedNorm<K>,
    head: K::Frozen,
    rotations: Mutex<Rotations<K>>,
}

impl<K: Kernels> Transformer<K> {
    pub fn load(files: &ModelFiles, device: &K::Device) -> Result<Self, Error> {
        let architecture = &files.architecture;
        let mut loader = Loader::<K> { checkpoint: files.weights()?, architecture, device };
        let vocabulary = TokenizerFiles::read(&files.folder)?.tokenizer.get_vocab(true);
        let embedding = loader.table("model.embed_tokens")?;
        let head = match architecture.tied_head {
            true => embedding.clone(),
            false => loader.table("lm_head")?,
        };
        Ok(Self {
            head,
            embedding,
            layer_inputs: loader.layer_inputs()?,
            layers: (0..architecture.layers.len())
                .map(|index| loader.layer(index))
                .collect::<Result<_, _>>()?,
            norm: loader.norm("model.norm", architecture.hidden_size)?,
            fingerprint: Fingerprint::new(files, &loader.checkpoint.digests(), vocabulary),
            rotations: Mutex::new(Rotations::new(architecture, FIRST_POSITIONS, device)),
            architecture: architecture.clone(),
            device: device.clone(),
        })
    }

    pub fn architecture(&self) -> &Architecture {
        &self.architecture
    }

    pub fn device(&self) -> &K::Device {
        &self.device
    }

    pub fn fingerprint(&self) -> &Fingerprint {
        &self.fingerprint
    }

    pub fn head(&self) -> &K::Frozen {
        &self.head
    }

    /// The rows of a pass through this model.
    pub fn rows<'a>(
        &self,
        tokens: &'a [u32],
        layout: &'a Arc<Layout>,
        outputs: &'a [usize],
    ) -> Rows<'a> {
        let model = &self.architecture;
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
        let known = || self.rotations.lock().unwrap_or_else(PoisonError::into_inner);
        let rotations = known().clone();
        if rotations.positions() >= positions {
            return rotations;
        }
        // The upload may wait for the device's thread, and another role's pass there for the lock.
        let longer =
            Rotations::new(&self.architecture, positions.next_power_of_two(), &self.device);
        *known() = longer.clone();
        longer
    }
}
