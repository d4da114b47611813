//! Where the matrices of a LoRA adapter lie in its flat vector.

use std::ops::Range;

/// The low-rank updates of a whole model.
#[derive(Clone, Debug, PartialEq)]
pub struct AdapterLayout {
    pub rank: usize,
    pub scale: f32,
    /// One for each linear layer, adapted or not.
    pub sites: Vec<Site>,
}

/// A linear layer. It may join several of a model's modules, such as queries, keys and values.
#[derive(Clone, Debug, PartialEq)]
pub struct Site {
    pub inputs: usize,
    pub outputs: usize,
    /// The modules that are adapted, in the order of their outputs. A layer of experts has a part
    /// for each expert instead, which spans all the outputs.
    pub parts: Vec<Part>,
}

/// Adds `scale * x · a · b` to some of a linear layer's outputs.
#[derive(Clone, Debug, PartialEq)]
pub struct Part {
    pub outputs: Range<usize>,
    /// `[inputs, rank]`, as a range of the flat vector.
    pub a: Range<usize>,
    /// `[rank, outputs.len()]`, likewise.
    pub b: Range<usize>,
}

impl AdapterLayout {
    /// The length of the flat vector.
    pub fn parameters(&self) -> usize {
        let parts = self.sites.iter().flat_map(|site| &site.parts);
        parts.map(|part| part.a.len() + part.b.len()).sum()
    }

    /// A GPU pads the rank with zeros, to what its tensor cores take at once.
    pub fn padded_rank(&self) -> usize {
        self.rank.next_multiple_of(16)
    }

    /// How many numbers a GPU keeps for the adapter, where each part's `b` spans all of its site's
    /// outputs.
    pub fn padded_parameters(&self) -> usize {
        let of_site = |site: &Site| site.parts.len() * (site.inputs + site.outputs);
        self.padded_rank() * self.sites.iter().map(of_site).sum::<usize>()
    }
}
