//! A sequence's recurrent state: where it comes from, and where copies are left for other prompts.

use std::ops::Range;

use rollcage_kernels::{Carry, PAGE_TOKENS, Save};

use super::Cached;
use crate::pages::{Pages, Piece, Prefix};

impl Cached {
    pub(crate) fn state(&self) -> Option<usize> {
        self.state
    }

    pub(super) fn lacks_private_state(&self, pages: &Pages) -> bool {
        let Some(states) = &pages.states else { return false };
        !self.state.is_some_and(|slot| states.is_private(slot))
    }

    /// Cuts the pieces that were `found` after `prefix` back to the last saved state, and takes that.
    pub(super) fn back_to_a_state(
        &mut self,
        pages: &mut Pages,
        prefix: &Prefix,
        prompt: &[u32],
        found: &mut Vec<Piece>,
        most_pages: usize,
    ) {
        let Some(states) = &mut pages.states else { return };
        let matched: usize = found.iter().map(|piece| piece.len).sum();
        let state = states.find(prefix, &prompt[self.len..self.len + matched]);
        let mut taken = state.map_or(0, |(taken, _)| taken);
        let mut left = taken;
        found.retain_mut(|piece| {
            piece.len = piece.len.min(left);
            left -= piece.len;
            piece.len > 0
        });
        let rest = (prompt.len() - self.len - taken).div_ceil(PAGE_TOKENS);
        if self.shared.len() + found.len() + rest > most_pages {
            found.clear();
            taken = 0;
        } else if let Some((_, slot)) = state {
            states.share(slot);
            if let Some(earlier) = self.state.replace(slot) {
                states.release(earlier);
            }
        }
        self.parting = (matched >= taken + PAGE_TOKENS).then_some(self.len + matched);
    }

    /// What the run of a reply's `rows` does with the states, if the model has any. Its
    /// [need](Self::need) must be met.
    pub(crate) fn carry(
        &mut self,
        pages: &mut Pages,
        of_prompt: Option<usize>,
        rows: usize,
    ) -> Option<Carry> {
        let lacks_slot = self.lacks_private_state(pages);
        let states = pages.states.as_mut()?;
        let from = self.state.or(of_prompt);
        from.inspect(|&slot| states.note_read(slot));
        if lacks_slot {
            let own = states.take().expect("a state can be taken");
            if let Some(shared) = self.state.replace(own) {
                states.release(shared);
            }
        }
        let slot = self.state.expect("it has one now");
        states.note_write(slot);
        Some(Carry { rows, from, saves: vec![Save { after: rows, slot }] })
    }

    /// The same for the `fed` tokens of a prompt, before they are published. As far as there is
    /// room, it leaves states where other prompts are likely to part from this one.
    pub(crate) fn carry_prompt(
        &mut self,
        pages: &mut Pages,
        prompt: &[u32],
        fed: Range<usize>,
    ) -> Option<Carry> {
        let mut carry = self.carry(pages, None, fed.len())?;
        let states = pages.states.as_mut()?;
        let own = carry.saves.pop()?;
        let mut prefix = self.prefix.clone()?;
        // The same prompt again has to compute its last token, since that one's output is wanted.
        let mut places = Vec::from_iter(self.parting.into_iter().chain([prompt.len() - 1]));
        places.dedup();
        places.push(prompt.len());
        for place in places.into_iter().filter(|&place| fed.start < place && place <= fed.end) {
            prefix.extend(&prompt[prefix.len()..place]);
            if place == fed.end {
                states.name(own.slot, &prefix);
            } else if let Some(slot) = states.take() {
                carry.saves.push(Save { after: place - fed.start, slot });
                states.name(slot, &prefix);
                states.release(slot);
            }
        }
        carry.saves.push(own);
        Some(carry)
    }
}
