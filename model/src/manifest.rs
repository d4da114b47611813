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

use crate::{Entry, Table};

/// Of checkpoints and of published weights.
pub const FORMAT: u32 = 2;
/// One key holds the whole header: several would be written in no fixed order, changing the digest.
pub(crate) const HEADER_KEY: &str = "rollcage";
/// The usual limit on a part.
pub const PART_BYTES: usize = 64 << 20;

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

pub(crate) type Named<'a> = (String, TensorView<'a>);

pub(crate) fn serialize(tensors: &[Named], header: Option<String>) -> Bytes {
    let metadata = header.map(|header| HashMap::from([(HEADER_KEY.to_owned(), header)]));
    let views = tensors.iter().map(|(name, view)| (name, view));
    safetensors::serialize(views, metadata).expect("the tensors are well formed").into()
}

/// Deals items to parts in order. Only a part with a single item is larger than `limit`.
pub fn in_parts<T>(
    items: impl IntoIterator<Item = T>,
    limit: usize,
    size: impl Fn(&T) -> usize,
) -> Vec<Vec<T>> {
    let mut parts: Vec<Vec<T>> = Vec::new();
    let mut filled = 0;
    for item in items {
        filled += size(&item);
        match parts.last_mut() {
            Some(part) if filled <= limit => part.push(item),
            _ => {
                filled = size(&item);
                parts.push(vec![item]);
            }
        }
    }
    parts
}

impl Files {
    /// `values` are the table's flat vector.
    pub fn new(header: impl Serialize, table: &Table, values: &[f32]) -> Self {
        Self::in_parts_of(PART_BYTES, header, table, values)
    }

    fn in_parts_of(limit: usize, header: impl Serialize, table: &Table, values: &[f32]) -> Self {
        let named = |entry: &Entry| {
            let bytes = bytemuck::cast_slice(&values[entry.range.clone()]);
            let view = TensorView::new(Dtype::F32, entry.shape.clone(), bytes);
            (entry.name.clone(), view.expect("the shape fits"))
        };
        let parts =
            in_parts(table.entries().iter().map(named), limit, |(_, view)| view.data().len());
        let parts = Vec::from_iter(parts.iter().map(|tensors| serialize(tensors, None)));
        let digests = Vec::from_iter(parts.iter().map(|part| blake3::hash(part).to_string()));
        Self {
            manifest: Manifest::write(header, digests.clone()),
            parts: digests.into_iter().zip(parts).collect(),
        }
    }
}

impl<Header: Serialize> Manifest<Header> {
    pub fn write(header: Header, parts: Vec<String>) -> Bytes {
        let manifest = serde_json::to_string(&Self { format: FORMAT, header, parts });
        serialize(&[], Some(manifest.expect("a header has only named fields")))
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

    /// Takes out the table's tensors, as its flat vector.
    pub fn take(&mut self, table: &Table) -> Result<Vec<f32>, String> {
        let mut values = vec![0.0; table.values()];
        for entry in table.entries() {
            let name = &entry.name;
            let tensor = self.0.remove(name).ok_or(format!("tensor `{name}` is missing"))?;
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
        for (limit, count) in [(1, 3), (170, 2), (PART_BYTES, 1)] {
            let files = Files::in_parts_of(limit, json!({"step": 7}), &table, &values);
            let manifest = Manifest::<Value>::read(&files.manifest).unwrap();
            assert_eq!(manifest.header, json!({"step": 7}));
            let (digests, parts): (Vec<_>, Vec<_>) = files.parts.into_iter().unzip();
            assert_eq!((manifest.parts, parts.len()), (digests, count), "{limit}");

            let mut tensors = Tensors::read(&parts).unwrap();
            assert_eq!(tensors.take(&table).unwrap(), values);
            assert_eq!(tensors.finish(), Ok(()));

            let mut without_first = Tensors::read(&parts[1..]).unwrap();
            assert_eq!(without_first.take(&table).unwrap_err(), "tensor `b` is missing");
        }
    }

    #[test]
    fn a_later_format_is_refused() {
        let later = serialize(&[], Some(json!({"format": FORMAT + 1, "parts": 3}).to_string()));
        assert!(Manifest::<Value>::read(&later).is_err_and(|why| why.contains("upgrade")));
    }
}
