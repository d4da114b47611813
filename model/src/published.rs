//! The form in which an adapter travels from the trainer to the workers.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::adapter::factor_names;
use crate::manifest::{Files, HEADER_KEY, Manifest, Tensors};
use crate::{Adapter, AdapterShape, Architecture, Error, Fingerprint, LoraSettings};

#[derive(Serialize, Deserialize)]
struct Header {
    /// The fingerprint of the base model.
    base: String,
    lora: LoraSettings,
}

impl Adapter {
    pub fn publish(&self, base: &Fingerprint) -> Files {
        let header = Header { base: base.to_string(), lora: self.shape.settings.clone() };
        Files::new(header, &self.shape.table(), &self.values)
    }

    /// The one file that it was published as in format 1, whose digest a stored run knows it by.
    pub fn publish_in_format_1(&self, base: &Fingerprint) -> Result<Vec<u8>, Error> {
        let LoraSettings { rank, alpha, use_rslora, target_modules, .. } = &self.shape.settings;
        let lora = json!({"rank": rank, "alpha": alpha, "use_rslora": use_rslora, "target_modules": target_modules});
        let header = json!({"format": 1, "base": base.in_format(1)?, "lora": lora});
        Ok(self.serialize(HEADER_KEY, &header.to_string()))
    }

    /// The digests of the parts that go with a published manifest.
    pub fn published_parts(manifest: &[u8]) -> Result<Vec<String>, Error> {
        Ok(Manifest::<Header>::read(manifest).map_err(Error::Adapter)?.parts)
    }

    pub fn from_published(
        manifest: &[u8],
        parts: &[Bytes],
        model: &Architecture,
        base: &Fingerprint,
    ) -> Result<Self, Error> {
        let Manifest { format, header, .. } =
            Manifest::<Header>::read(manifest).map_err(Error::Adapter)?;
        if header.base != base.in_format(format)? {
            let problem = "it was trained on other base weights, or with another config, \
                           vocabulary or model.quantize; give every role the same model";
            return Err(Error::Adapter(problem.into()));
        }
        let adapter = match format {
            1 => Self::deserialize(manifest, model, &header.lora),
            _ => Self::from_parts(parts, model, &header.lora),
        };
        adapter.map_err(Error::Adapter)
    }

    fn from_parts(
        parts: &[Bytes],
        model: &Architecture,
        settings: &LoraSettings,
    ) -> Result<Self, String> {
        settings.validate()?;
        let mut tensors = Tensors::read(parts)?;
        let shape = AdapterShape::with_sites(model, settings, |stored| {
            factor_names(stored).iter().any(|name| tensors.contains(name))
        });
        let values = tensors.take(&shape.table())?;
        tensors.finish()?;
        // A fold has no early exit, so it is vectorised.
        if !values.iter().fold(true, |finite, value| finite & value.is_finite()) {
            return Err("it holds values that are not finite".into());
        }
        Ok(Self { shape, values })
    }
}
