//! All that a pass needs to know of its rows, in one buffer of words and so in one upload.

use burn::tensor::DType;
use burn_cubecl::CubeRuntime;

use super::attention::packed::write_reach;
use super::attention::pages::{Deal, Pages};
use super::buffer::Dense;
use super::recurrent::{Carries, Chunks};
use crate::{Routing, Rows, UNROUTED};

/// A buffer of whole numbers, as the host writes it.
#[derive(Default)]
pub(super) struct Words(pub(super) Vec<u32>);

impl Words {
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    /// Returns where they start, as the next two do.
    pub(super) fn append(&mut self, values: impl IntoIterator<Item = usize>) -> usize {
        let start = self.len();
        self.0.extend(values.into_iter().map(|value| value as u32));
        start
    }

    pub(super) fn append_padded(
        &mut self,
        values: impl IntoIterator<Item = usize>,
        len: usize,
        padding: u32,
    ) -> usize {
        let start = self.append(values);
        self.0.resize(start + len, padding);
        start
    }

    /// Appends where each list starts, then where the last ends, and then the lists.
    pub(super) fn append_lists(&mut self, lists: &[Vec<usize>]) -> usize {
        let bounds = self.reserve(lists.len() + 1);
        for (index, list) in lists.iter().enumerate() {
            let start = self.append(list.iter().copied());
            self.set(bounds + index, [start, self.len()]);
        }
        bounds
    }

    /// Appends zeros.
    pub(super) fn reserve(&mut self, len: usize) -> usize {
        self.append_padded([], len, 0)
    }

    pub(super) fn set(&mut self, start: usize, values: impl IntoIterator<Item = usize>) {
        for (word, value) in self.0[start..].iter_mut().zip(values) {
            *word = value as u32;
        }
    }
}

/// Where the words are that say which keys each row sees: in full layers, and in windowed ones.
#[derive(Clone, Copy, Debug)]
enum Attention {
    Packed { reach: [usize; 2] },
    Paged([Pages; 2]),
}

/// The rows that go on to the head.
#[derive(Clone, Copy, Debug)]
pub(super) struct Outputs {
    pub(super) count: usize,
    pub(super) rows: usize,
    /// For each row of the batch, where the list of its outputs starts, and then where the last ends.
    pub(super) bounds: usize,
}

/// Where each part of a batch is among its words.
#[derive(Clone, Copy, Debug)]
pub struct Sections {
    pub(super) rows: usize,
    pub(super) window: Option<usize>,
    pub(super) tokens: usize,
    pub(super) positions: usize,
    /// `None` if they are just the rows.
    pub(super) outputs: Option<Outputs>,
    attention: Attention,
    pub(super) routing: Option<Routing>,
    /// The routes that the rows have to take, if any are given.
    pub(super) routes: Option<usize>,
    /// If the model has recurrent layers, a packed batch has the first and a paged one the second.
    pub(super) chunks: Option<Chunks>,
    pub(super) carries: Option<Carries>,
}

fn write_outputs(words: &mut Words, rows: Rows) -> Outputs {
    let mut by_row = Vec::from_iter(0..rows.outputs.len());
    by_row.sort_by_key(|&output| rows.outputs[output]);
    let lists = words.append(by_row.iter().copied());
    let first_of = |row| lists + by_row.partition_point(|&output| rows.outputs[output] < row);
    Outputs {
        count: rows.outputs.len(),
        bounds: words.append((0..=rows.tokens.len()).map(first_of)),
        rows: words.append(rows.outputs.iter().copied()),
    }
}

impl Sections {
    fn write(
        words: &mut Words,
        rows: Rows,
        len: usize,
        attention: impl FnOnce(&mut Words) -> Attention,
    ) -> Self {
        Self {
            rows: len,
            window: rows.window,
            tokens: words.append_padded(rows.tokens.iter().map(|&token| token as usize), len, 0),
            positions: words.append_padded(rows.layout.positions().iter().copied(), len, 0),
            outputs: (!rows.are_all_outputs()).then(|| write_outputs(words, rows)),
            attention: attention(words),
            routing: rows.routing,
            routes: None,
            chunks: None,
            carries: None,
        }
    }

    pub(super) fn packed(words: &mut Words, rows: Rows) -> Self {
        let sections = Self::write(words, rows, rows.tokens.len(), |words| {
            let full = write_reach(words, rows.layout);
            let windowed = rows.windowed();
            let windowed = windowed.map_or(full, |layout| write_reach(words, &layout));
            Attention::Packed { reach: [full, windowed] }
        });
        let routes = rows.routes.iter().map(|&expert| expert.into());
        Self {
            routes: (!rows.routes.is_empty()).then(|| words.append(routes)),
            chunks: rows.convolution.map(|taps| Chunks::write(words, rows.layout, taps)),
            ..sections
        }
    }

    /// A batch whose outputs are just its rows can be `padded` with rows that see and keep nothing.
    /// Its sections are then the same as those of any other with that many.
    pub(super) fn paged<R: CubeRuntime>(
        words: &mut Words,
        rows: Rows,
        padded: Option<usize>,
        device: &R::Device,
    ) -> Self {
        let client = R::client(device);
        let len = padded.unwrap_or(rows.tokens.len());
        // All that has a fixed length comes before the pieces, whose number varies.
        let carries = rows.convolution.map(|_| Carries::write(words, rows.carries, padded));
        let sections = Self::write(words, rows, len, |words| {
            let windowed = rows.windowed();
            let mut reserve = |layout, heads| Deal::reserve(words, layout, padded, heads, &client);
            let full = reserve(&**rows.layout, rows.heads);
            let windowed = windowed.as_ref().map(|layout| reserve(layout, rows.window_heads));
            let full = full.write(words);
            Attention::Paged([full, windowed.map_or(full, |deal| deal.write(words))])
        });
        Self { carries, ..sections }
    }

    /// The length of the routes that its rows record. Only those of a paged batch do.
    pub(super) fn recorded_routes(&self) -> usize {
        match (self.attention, self.routing) {
            (Attention::Paged(_), Some(routing)) => self.rows * routing.per_row(),
            _ => 0,
        }
    }

    pub(super) fn reach(&self, is_windowed: bool) -> usize {
        let Attention::Packed { reach } = self.attention else { panic!("the batch is paged") };
        reach[usize::from(is_windowed)]
    }

    pub(super) fn pages(&self, is_windowed: bool) -> Pages {
        let Attention::Paged(pages) = self.attention else { panic!("the batch is packed") };
        pages[usize::from(is_windowed)]
    }
}

#[derive(Clone)]
pub struct Batch<R: CubeRuntime> {
    pub(super) words: Dense<R>,
    pub(super) sections: Sections,
    /// Where its routers write their choices.
    pub(super) routes_taken: Option<Dense<R>>,
}

impl<R: CubeRuntime> Batch<R> {
    /// It uploads nothing, so every row has to pass every router.
    pub(super) fn of_words(words: Dense<R>, sections: Sections) -> Self {
        let len = sections.recorded_routes();
        let routes_taken = (len > 0).then(|| words.beside([1, len], DType::U32));
        Self { words, sections, routes_taken }
    }

    pub(super) fn upload(device: &R::Device, write: impl FnOnce(&mut Words) -> Sections) -> Self {
        let mut words = Words::default();
        let sections = write(&mut words);
        let unrouted = vec![UNROUTED.into(); sections.recorded_routes()];
        let routes_taken = (!unrouted.is_empty()).then(|| Dense::words(device, &unrouted));
        Self { words: Dense::words(device, &words.0), sections, routes_taken }
    }
}

impl<R: CubeRuntime> std::ops::Deref for Batch<R> {
    type Target = Sections;

    fn deref(&self) -> &Sections {
        &self.sections
    }
}
