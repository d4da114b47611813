//! The experts that each cached token went to, for the trainer to take the same.

use rollcage_kernels::{Extent, PAGE_TOKENS, Routing, Run};

pub(crate) struct Routes {
    routing: Routing,
    /// One encoded route for each slot of the cache.
    of_slots: Vec<u8>,
}

fn slots(extents: impl IntoIterator<Item = Extent>) -> Vec<usize> {
    extents.into_iter().flat_map(|extent| extent.slot..extent.slot + extent.len).collect()
}

impl Routes {
    pub(crate) fn new(routing: Routing, pages: usize) -> Self {
        Self { routing, of_slots: vec![0; pages * PAGE_TOKENS * routing.encoded_len()] }
    }

    /// Keeps the `routes` that a step's rows took, and returns them encoded.
    pub(crate) fn keep(&mut self, runs: &[Run], routes: &[u16]) -> Vec<Vec<u8>> {
        let of_rows = routes.chunks(self.routing.per_row()).map(|row| self.routing.encode(row));
        let of_rows = Vec::from_iter(of_rows);
        let written = runs.iter().flat_map(|run| {
            let latest = run.context.iter().rev().flat_map(|it| (it.slot..it.slot + it.len).rev());
            Vec::from_iter(latest.take(run.rows)).into_iter().rev()
        });
        for (slot, route) in written.zip(&of_rows) {
            self.of_slots[slot * route.len()..][..route.len()].copy_from_slice(route);
        }
        of_rows
    }

    /// Those of a cached prompt, but for its last token, and at most the last `most`.
    pub(crate) fn of_prompt(
        &self,
        prompt: impl Iterator<Item = Extent>,
        most: usize,
    ) -> Vec<Vec<u8>> {
        let len = self.routing.encoded_len();
        let mut slots = slots(prompt);
        slots.pop();
        let latest = &slots[slots.len().saturating_sub(most)..];
        latest.iter().map(|slot| self.of_slots[slot * len..][..len].to_vec()).collect()
    }
}
