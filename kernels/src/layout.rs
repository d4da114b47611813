//! Which keys each token of a batch attends to.
//!
//! Keys live in *slots*: the rows of a packed batch in training, or places in the KV cache in
//! sampling. Both are described the same way, so both run the same arithmetic.

use std::ops::Range;

/// Slots in one page of the KV cache.
pub const PAGE_TOKENS: usize = 32;

/// Queries are processed this many tokens at a time.
pub(crate) const TILE_TOKENS: usize = 16;

/// Consecutive slots that hold consecutive tokens. In a KV cache they are the start of a page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub slot: usize,
    pub len: usize,
}

/// Consecutive rows of a batch that continue one sequence.
#[derive(Clone, Debug)]
pub struct Run {
    pub rows: usize,
    /// The whole sequence from its first token; its last `rows` slots are this run's own.
    pub context: Vec<Extent>,
}

/// The attention pattern of a batch, cut into tiles.
#[derive(Debug, Default)]
pub struct Layout {
    positions: Vec<usize>,
    pub(crate) slots: Vec<usize>,
    /// The slot of the token before each row's.
    pub(crate) previous: Vec<Option<usize>>,
    pub(crate) tiles: Vec<Tile>,
    /// A row sees only this many of the latest keys. The tiles may still hold a few earlier ones.
    pub(crate) window: Option<usize>,
}

#[derive(Debug)]
pub(crate) struct Tile {
    pub(crate) rows: Range<usize>,
    /// For any one row, in order of position.
    pub(crate) spans: Vec<Span>,
}

/// An extent and all the rows of a tile that attend to it, so that it is read once for them.
#[derive(Debug)]
pub(crate) struct Span {
    pub(crate) rows: Range<usize>,
    pub(crate) extent: Extent,
    pub(crate) position: usize,
}

impl Layout {
    /// `runs` follow each other in the batch. Runs that share a prefix should be neighbours.
    pub fn new(runs: &[Run]) -> Self {
        let mut layout = Self::default();
        let mut previous = Vec::new();
        for run in runs {
            let slots = run.context.iter().flat_map(|e| e.slot..e.slot + e.len);
            let mut latest_first = slots.rev();
            let mut own: Vec<usize> = latest_first.by_ref().take(run.rows).collect();
            assert_eq!(own.len(), run.rows, "a run's context includes the run");
            own.reverse();
            let before = [latest_first.next()].into_iter().chain(own.iter().copied().map(Some));
            layout.previous.extend(before.take(run.rows));
            layout.slots.extend(own);

            let length: usize = run.context.iter().map(|extent| extent.len).sum();
            for start in (length - run.rows..length).step_by(TILE_TOKENS) {
                let positions = start..length.min(start + TILE_TOKENS);
                layout.add_piece(&run.context, positions, &mut previous);
            }
        }
        layout
    }

    /// Each row's position in its sequence.
    pub fn positions(&self) -> &[usize] {
        &self.positions
    }

    /// The tokens in its longest sequence.
    pub fn longest(&self) -> usize {
        self.positions.iter().max().map_or(0, |last| last + 1)
    }

    /// The same rows, where each sees only the latest `window` keys. Keys that no row of a span sees
    /// are left out a page at a time, so that long sequences take less work.
    pub(crate) fn windowed(&self, window: usize) -> Self {
        let trimmed = |span: &Span| {
            let earliest_row = self.positions[span.rows.clone()].iter().min()?;
            let unseen = (earliest_row + 1).saturating_sub(window).saturating_sub(span.position);
            if unseen >= span.extent.len {
                return None;
            }
            let cut = unseen / PAGE_TOKENS * PAGE_TOKENS;
            let extent = Extent { slot: span.extent.slot + cut, len: span.extent.len - cut };
            Some(Span { rows: span.rows.clone(), extent, position: span.position + cut })
        };
        let tiles = self.tiles.iter().map(|tile| Tile {
            rows: tile.rows.clone(),
            spans: tile.spans.iter().filter_map(trimmed).collect(),
        });
        Self {
            positions: self.positions.clone(),
            slots: self.slots.clone(),
            previous: self.previous.clone(),
            tiles: tiles.collect(),
            window: Some(window),
        }
    }

    /// Puts what is in each page into the one that `pages` names for it.
    pub(crate) fn move_to(&mut self, pages: &[usize]) {
        let spans = self.tiles.iter_mut().flat_map(|tile| &mut tile.spans);
        for slot in spans.map(|span| &mut span.extent.slot).chain(&mut self.slots) {
            *slot = pages[*slot / PAGE_TOKENS] * PAGE_TOKENS + *slot % PAGE_TOKENS;
        }
    }

    /// `previous` lists the spans of the piece before this one, by index in the last tile.
    fn add_piece(
        &mut self,
        context: &[Extent],
        positions: Range<usize>,
        previous: &mut Vec<usize>,
    ) {
        let rows = self.positions.len()..self.positions.len() + positions.len();
        let joins_last_tile = self.tiles.last().is_some_and(|tile| {
            tile.rows.len() + rows.len() <= TILE_TOKENS
                && tile.spans[previous[0]].extent == context[0]
        });
        if !joins_last_tile {
            previous.clear();
            self.tiles.push(Tile { rows: rows.clone(), spans: Vec::new() });
        }
        let tile = self.tiles.last_mut().expect("a tile was just ensured");
        tile.rows.end = rows.end;

        let mut position = 0;
        for (depth, whole) in context.iter().enumerate() {
            if position == positions.end {
                previous.truncate(depth);
                break;
            }
            let extent = Extent { slot: whole.slot, len: whole.len.min(positions.end - position) };
            match previous.get(depth).map(|&index| &mut tile.spans[index]) {
                Some(span) if span.extent == extent => span.rows.end = rows.end,
                _ => {
                    previous.truncate(depth);
                    previous.push(tile.spans.len());
                    tile.spans.push(Span { rows: rows.clone(), extent, position });
                }
            }
            position += extent.len;
        }
        previous.truncate(context.len());
        self.positions.extend(positions);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_groups_prompt_is_read_once_for_all_members() {
        let prompt = Extent { slot: 0, len: 20 };
        let member = |page: usize| Run {
            rows: 1,
            context: vec![prompt, Extent { slot: page * PAGE_TOKENS, len: 3 }],
        };
        let layout = Layout::new(&[member(1), member(2), member(3)]);
        assert_eq!(layout.positions(), [22, 22, 22]);
        assert_eq!(layout.slots, [34, 66, 98]);
        let [tile] = &layout.tiles[..] else { panic!("expected one tile") };
        let reads: Vec<_> = tile.spans.iter().filter(|span| span.extent == prompt).collect();
        assert_eq!(reads.len(), 1);
        assert_eq!(reads[0].rows, 0..3);
    }

    #[test]
    fn pages_before_a_window_are_not_read() {
        let pages = (0..10).map(|page| Extent { slot: page * PAGE_TOKENS, len: PAGE_TOKENS });
        let layout = Layout::new(&[Run { rows: 1, context: pages.collect() }]);
        let read = |window| {
            let spans = &layout.windowed(window).tiles[0].spans;
            Vec::from_iter(spans.iter().map(|span| span.extent.slot / PAGE_TOKENS))
        };
        assert_eq!(read(PAGE_TOKENS), [9]);
        assert_eq!(read(PAGE_TOKENS + 1), [8, 9]);
        assert_eq!(read(usize::MAX).len(), 10);
    }
}
