//! A model's weights on a device.

use std::sync::{Arc, Mutex, PoisonError};

use rollcage_kernels::{Kernels, Layout, Norm, Rotation, Rows};

use crate::checkpoint::Checkpoint;
use crate::loader::{LayerWeights, Loader, table};
use crate::{Architecture, Error, ModelFiles};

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
    fingerprint: String,
    pub(crate) embedding: K::Frozen,
    pub(crate) layers: Vec<LayerWeights<K>>,
    pub(crate) norm: Norm<K>,
    head: K::Frozen,
    rotations: Mutex<Rotations<K>>,
}

impl<K: Kernels> Transformer<K> {
    pub fn load(files: &ModelFiles, device: &K::Device) -> Result<Self, Error> {
        let architecture = &files.architecture;
        let mut checkpoint = files.weights()?;
        let embedding = table::<K>(&mut checkpoint, "model.embed_tokens", architecture, device)?;
        let read_head = |from: &mut Checkpoint| table::<K>(from, "lm_head", architecture, device);
        let head = if architecture.tied_head {
            embedding.clone()
        } else if files.claims_tied_head {
            // Stored runs know such a model by a fingerprint that leaves out its head.
            checkpoint.unhashed(read_head)?
        } else {
            read_head(&mut checkpoint)?
        };
        let mut loader = Loader::<K> { checkpoint, architecture, device };
        Ok(Self {
            head,
            embedding,
            layers: (0..architecture.layers.len())
                .map(|index| loader.layer(index))
                .collect::<Result<_, _>>()?,
            norm: loader.norm("model.norm", architecture.hidden_size)?,
            fingerprint: loader.checkpoint.fingerprint(),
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

    /// A digest of the weights, by which roles tell that they hold the same model.
    pub fn fingerprint(&self) -> &str {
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
        let Architecture { heads, window, .. } = self.architecture;
        Rows { tokens, layout, outputs, heads, window }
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
