//! Reads a model's weights by their places in its table.

use std::ops::Range;

use burn::tensor::TensorData;
use rollcage_kernels::nf4;

use crate::architecture::names;
use crate::checkpoint::{Checkpoint, OpenTensor, TensorDigests, floats};
use crate::inventory::Piece;
use crate::{Architecture, Error, ModelFiles, ModelTable};

/// The values that are read at once.
const BLOCK_VALUES: usize = 1 << 20;

pub struct WeightReader<'a> {
    model: &'a Architecture,
    table: &'a ModelTable,
    checkpoint: Checkpoint,
    /// In the order of the table. A bias that the files lack is left out, and counts as zero.
    pieces: Vec<(Piece, Range<usize>)>,
}

impl<'a> WeightReader<'a> {
    pub fn new(files: &'a ModelFiles, table: &'a ModelTable) -> Result<Self, Error> {
        Ok(Self::of(files.checkpoint()?, &files.architecture, table))
    }

    pub(crate) fn of(
        checkpoint: Checkpoint,
        model: &'a Architecture,
        table: &'a ModelTable,
    ) -> Self {
        let mut pieces = table.pieces(&checkpoint);
        pieces.retain(|(piece, place)| checkpoint.contains(&piece.name) || !table.is_bias(place));
        Self { model, table, checkpoint, pieces }
    }

    fn pieces_in(&self, range: &Range<usize>) -> Range<usize> {
        let first = self.pieces.partition_point(|(_, place)| place.end <= range.start);
        first..self.pieces.partition_point(|(_, place)| place.start < range.end).max(first)
    }

    /// Fails unless every tensor is there, in its shape. The matrices say most about a misfit.
    pub(crate) fn check(&self) -> Result<(), Error> {
        let (small, large) = self.pieces.split_at(self.pieces_in(&self.table.small()).end);
        let open =
            |(piece, _): &(Piece, _)| self.checkpoint.tensor(&piece.name, &piece.shape).map(drop);
        large.iter().chain(small).try_for_each(open)
    }

    /// Some of one block, as a device computes with it. Nothing else is read.
    pub fn read(&self, range: Range<usize>) -> Result<Vec<f32>, Error> {
        let mut values = vec![0.0; range.len()];
        for (piece, place) in &self.pieces[self.pieces_in(&range)] {
            let start = place.start.max(range.start);
            let own = &mut values[start - range.start..place.end.min(range.end) - range.start];
            let mut tensor = self.checkpoint.tensor(&piece.name, &piece.shape)?;
            tensor.skip(start - place.start)?;
            for block in own.chunks_mut(BLOCK_VALUES) {
                block.copy_from_slice(&floats(tensor.next(block.len())?));
            }
        }
        let mut products = self.table.products.iter();
        if products.any(|product| product.range.contains(&range.start) && product.is_nf4()) {
            nf4::round(&mut values);
        }
        Ok(values)
    }

    /// The first block. Like what the next three read, it counts towards [`Self::digests`].
    pub(crate) fn small(&mut self) -> Result<Vec<f32>, Error> {
        let mut values = vec![0.0; self.table.small().len()];
        for (piece, place) in &self.pieces[self.pieces_in(&self.table.small())] {
            values[place.clone()]
                .copy_from_slice(&self.checkpoint.read(&piece.name, &piece.shape)?);
        }
        Ok(values)
    }

    /// What multiplies the stream as it leaves a layer.
    pub(crate) fn layer_scale(&mut self, layer: usize) -> Result<f32, Error> {
        if !self.model.has_layer_scales {
            return Ok(1.0);
        }
        Ok(self.checkpoint.read(&names::in_layer(layer, names::LAYER_SCALE), &[1])?[0])
    }

    /// A reader for `Kernels::freeze`. It has one file open at a time, however many experts there are.
    pub(crate) fn matrix(
        &mut self,
        matrix: usize,
    ) -> impl FnMut(usize) -> Result<TensorData, Error> {
        let own = self.pieces_in(&self.table.products[matrix].range);
        let mut pieces = self.pieces[own].iter();
        let checkpoint = &mut self.checkpoint;
        let mut open: Option<OpenTensor> = None;
        move |most| {
            let mut tensor = match open.take().filter(|tensor| tensor.left > 0) {
                Some(unfinished) => unfinished,
                None => {
                    let (piece, _) =
                        pieces.next().expect("a device asks for no more than there is");
                    checkpoint.tensor(&piece.name, &piece.shape)?
                }
            };
            let values = checkpoint.read_next(&mut tensor, most);
            open = Some(tensor);
            values
        }
    }

    /// Reads and forgets the matrices' tensors that fall to one of `count` ranks.
    pub(crate) fn digest_share(&mut self, rank: usize, count: usize) -> Result<(), Error> {
        let large = &self.pieces[self.pieces_in(&self.table.small()).end..];
        let share = self.table.table().values().div_ceil(count);
        for (piece, _) in large.iter().filter(|(_, place)| place.start / share == rank) {
            let mut tensor = self.checkpoint.tensor(&piece.name, &piece.shape)?;
            while tensor.left > 0 {
                self.checkpoint.read_next(&mut tensor, BLOCK_VALUES)?;
            }
        }
        Ok(())
    }

    pub(crate) fn digests(self) -> TensorDigests {
        self.checkpoint.digests()
    }
}

impl ModelFiles {
    /// Those of one of `count` ranks' share of the matrices, for [`crate::Transformer::hollow`].
    pub fn digests(&self, rank: usize, count: usize) -> Result<TensorDigests, Error> {
        let table = ModelTable::new(&self.architecture);
        let mut reader = WeightReader::new(self, &table)?;
        reader.check()?;
        reader.digest_share(rank, count)?;
        Ok(reader.digests())
    }
}
