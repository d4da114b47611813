//! Tables as files. A manifest has a header and lists its parts by digest, and the parts have the
//! tensors. So one digest names the whole, and no file has to hold all of it.
//!
//! All are safetensors files. In format 1 there were no parts, and the one file had the tensors too.

use std::collections::{BTreeMap, HashMap};

use bytes::Bytes;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Table;

/// Of checkpoints and of published weights.
pub const FORMAT: u32 = 2;
/// One key holds the whole header: several would be written in no fixed order, changing the digest.
pub(crate) const HEADER_KEY: &str = "rollcage";
/// Only a part with a single tensor is larger.
const PART_BYTES: usize = 64 << 20;

#[derive(Serialize, Deserialize)]
pub struct Manifest<Header> {
    pub format: u32,
    #[serde(flatten)]
    pub header: Header,
    /// The BLAKE3 digest of each part, in hex.
    #[serde(default)]
    pub parts: Vec<String>,
}

/// The bytes of a manifest and of its parts.
#[derive(Clone, Debug)]
pub struct Files {
    pub manifest: Bytes,
    /// Each with its digest.
    pub parts: Vec<(String, Bytes)>,
}

/// One flat vector of a table's values. Its tensors are stored under their names after `prefix`.
#[derive(Clone, Copy)]
pub struct Column<'a> {
    pub prefix: &'a str,
    pub values: &'a [f32],
}

type Named<'a> = (String, TensorView<'a>);

fn serialize(tensors: &[Named], header: Option<String>) -> Bytes {
    let metadata = header.map(|header| HashMap::from([(HEADER_KEY.to_owned(), header)]));
    let views = tensors.iter().map(|(name, view)| (name, view));
    safetensors::serialize(views, metadata).expect("the tensors are well formed").into()
}

impl Files {
    pub fn new(header: impl Serialize, table: &Table, columns: &[Column]) -> Self {
        Self::in_parts_of(PART_BYTES, header, table, columns)
    }

    fn in_parts_of(
        limit: usize,
        header: impl Serialize,
        table: &Table,
        columns: &[Column],
    ) -> Self {
        let mut parts = Vec::new();
        let mut tensors: Vec<Named> = Vec::new();
        let mut filled = 0;
        for Column { prefix, values } in columns {
            for entry in table.entries() {
                let bytes: &[u8] = bytemuck::cast_slice(&values[entry.range.clone()]);
                if filled > 0 && filled + bytes.len() > limit {
                    parts.push(serialize(&std::mem::take(&mut tensors), None));
                    filled = 0;
                }
                let view = TensorView::new(Dtype::F32, entry.shape.clone(), bytes);
                tensors.push((format!("{prefix}{}", entry.name), view.expect("the shape fits")));
                filled += bytes.len();
            }
        }
        parts.push(serialize(&tensors, None));

        let digests = Vec::from_iter(parts.iter().map(|part| blake3::hash(part).to_string()));
        let manifest = Manifest { format: FORMAT, header, parts: digests.clone() };
        let manifest = serde_json::to_string(&manifest).expect("a header has only named fields");
        Self {
            manifest: serialize(&[], Some(manifest)),
            parts: digests.into_iter().zip(parts).collect(),
        }
    }
}

impl<Header: DeserializeOwned> Manifest<Header> {
    pub fn read(bytes: &[u8]) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
        }
        let (_, metadata) = SafeTensors::read_metadata(bytes).map_err(|error| error.to_string())?;
        let json = metadata.metadata().as_ref().and_then(|all| all.get(HEADER_KEY));
        let json = json.ok_or("it has no header")?;
        let Versioned { format } = serde_json::from_str(json).map_err(|error| error.to_string())?;
        if format > FORMAT {
            return Err("a newer Rollcage wrote it; upgrade this one".into());
        }
        serde_json::from_str(json).map_err(|error| error.to_string())
    }
}

/// The tensors of some files, by name.
pub struct Tensors<'a>(BTreeMap<String, TensorView<'a>>);

impl<'a> Tensors<'a> {
    pub fn read(files: &'a [Bytes]) -> Result<Self, String> {
        let mut tensors = BTreeMap::new();
        for file in files {
            let file = SafeTensors::deserialize(file);
            tensors
                .extend(file.map_err(|error| format!("the file is damaged: {error}"))?.tensors());
        }
        Ok(Self(tensors))
    }

    pub fn contains(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    /// Takes out the tensors of the [`Column`] with this prefix, as a flat vector.
    pub fn take_column(&mut self, prefix: &str, table: &Table) -> Result<Vec<f32>, String> {
        let mut values = vec![0.0; table.values()];
        for entry in table.entries() {
            let name = format!("{prefix}{}", entry.name);
            let tensor = self.0.remove(&name).ok_or(format!("tensor `{name}` is missing"))?;
            if tensor.dtype() != Dtype::F32 || tensor.shape() != entry.shape {
                return Err(format!("`{name}` is not f32 of the shape {:?}", entry.shape));
            }
            let own = bytemuck::cast_slice_mut(&mut values[entry.range.clone()]);
            own.copy_from_slice(tensor.data());
        }
        Ok(values)
    }

    /// Fails if a tensor has not been taken.
    pub fn finish(self) -> Result<(), String> {
        self.0.keys().next().map_or(Ok(()), |name| Err(format!("tensor `{name}` has no place")))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn a_table_comes_back_whole_from_parts_of_any_size() {
        let mut table = Table::default();
        for (name, shape) in [("b", vec![2, 3]), ("a", vec![40]), ("c", vec![1])] {
            table.push(name.into(), shape);
        }
        let values = Vec::from_iter((0..table.values()).map(|at| at as f32));
        let doubled = Vec::from_iter(values.iter().map(|value| 2.0 * value));
        let columns = [("one/", &values), ("two/", &doubled)]
            .map(|(prefix, values)| Column { prefix, values });
        for (limit, count) in [(1, 6), (100, 5), (200, 2), (PART_BYTES, 1)] {
            let files = Files::in_parts_of(limit, json!({"step": 7}), &table, &columns);
            let manifest = Manifest::<Value>::read(&files.manifest).unwrap();
            assert_eq!(manifest.header, json!({"step": 7}));
            let (digests, parts): (Vec<_>, Vec<_>) = files.parts.into_iter().unzip();
            assert_eq!((manifest.parts, parts.len()), (digests, count), "{limit}");

            let mut tensors = Tensors::read(&parts).unwrap();
            assert_eq!(tensors.take_column("two/", &table).unwrap(), doubled);
            assert_eq!(tensors.take_column("one/", &table).unwrap(), values);
            assert_eq!(tensors.finish(), Ok(()));

            let mut without_first = Tensors::read(&parts[1..]).unwrap();
            assert_eq!(
                without_first.take_column("one/", &table).unwrap_err(),
                "tensor `one/b` is missing"
            );
        }
    }

    #[test]
    fn a_later_format_is_refused() {
        let later = serialize(&[], Some(json!({"format": FORMAT + 1, "parts": 3}).to_string()));
        assert!(Manifest::<Value>::read(&later).is_err_and(|why| why.contains("upgrade")));
    }
}
