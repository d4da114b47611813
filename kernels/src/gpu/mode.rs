//! How a runtime computes. It is chosen when a device opens; checks try others.

use std::any::TypeId;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::{PoisonError, RwLock};

use burn::tensor::DType;
use cubecl::features::TypeUsage;
use cubecl::prelude::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    F32,
    /// Too narrow in range for real models. It runs bf16's code on a device that has no bf16.
    F16,
    Bf16,
}

impl Precision {
    pub(super) fn dtype(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::F16 => DType::F16,
            Self::Bf16 => DType::BF16,
        }
    }

    /// The size of one number.
    pub fn bytes(self) -> usize {
        self.dtype().size()
    }

    pub(super) fn is_supported<R: Runtime>(self, client: &ComputeClient<R>) -> bool {
        let needed = TypeUsage::Buffer | TypeUsage::Conversion | TypeUsage::Arithmetic;
        client.properties().type_usage(self.dtype().into()).is_superset(needed)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mode {
    pub precision: Precision,
    /// Attention and the tuned products use `mma` and `ldmatrix`.
    pub tensor_cores: bool,
    /// The device is a CPU that poses as a GPU. It gets the products that are quickest to compile.
    pub is_software: bool,
}

static MODES: RwLock<BTreeMap<TypeId, Mode>> = RwLock::new(BTreeMap::new());

impl Mode {
    /// Vulkan and Metal offer tensor cores only through `wmma`, which attention does not use.
    #[cfg(feature = "wgpu")]
    pub(super) fn of_wgpu<R: Runtime>(client: &ComputeClient<R>, is_software: bool) -> Self {
        let bf16 = DType::BF16.into();
        let has_bf16 = client.features().matmul.cmma.iter().any(|config| config.a_type == bf16);
        let precision = if has_bf16 { Precision::Bf16 } else { Precision::F32 };
        Self { precision, tensor_cores: false, is_software }
    }

    pub(super) fn of<R: Runtime>() -> Self {
        let modes = MODES.read().unwrap_or_else(PoisonError::into_inner);
        *modes.get(&TypeId::of::<R>()).expect("a device is opened before it is used")
    }

    pub(super) fn choose<R: Runtime>(self) {
        MODES.write().unwrap_or_else(PoisonError::into_inner).insert(TypeId::of::<R>(), self);
    }

    /// Runs `work` in each mode that takes other code on this device, the chosen one first.
    pub(super) fn each<R: Runtime>(client: &ComputeClient<R>, mut work: impl FnMut(Self)) {
        let chosen = Self::of::<R>();
        let other = match chosen.precision {
            _ if chosen.tensor_cores => Some(Self { tensor_cores: false, ..chosen }),
            Precision::F32 if Precision::F16.is_supported(client) => {
                Some(Self { precision: Precision::F16, ..chosen })
            }
            _ => None,
        };
        for mode in [chosen].into_iter().chain(other) {
            mode.choose::<R>();
            work(mode);
        }
        chosen.choose::<R>();
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let attention = if self.tensor_cores { "on tensor cores" } else { "plain" };
        write!(f, "{}, attention {attention}", self.precision.dtype().name())
    }
}
