//! The slots in which recurrent layers keep what they have made of a sequence.
//!
//! A state stands for all the tokens before it, and cannot be wound back. So a later prompt can go
//! on only from where one was saved. A saved state has a *name*, which is its [`Prefix`], and is
//! never written again: each sequence that goes on from it writes to a slot of its own.

use std::collections::{BTreeMap, HashMap};

use crate::pages::{Key, Prefix};

/// With these any job can finish alone: one for its prompt, and one for a reply.
pub(crate) const LEAST_STATES: usize = 2;
/// At most this part of the slots is kept for prompts that may come.
const IDLE_SHARE: usize = 2;

#[derive(Clone, Default)]
struct Slot {
    holders: usize,
    /// With the number of its tokens.
    name: Option<(usize, Key)>,
    idle_since: u64,
    /// The last steps that read or wrote it, and that wrote it.
    used_in: u64,
    written_in: u64,
}

pub(crate) struct States {
    all: Vec<Slot>,
    /// The most recently used come last.
    free: Vec<usize>,
    /// Slots with a name and no holder, by when they lost their last.
    idle: BTreeMap<u64, usize>,
    by_length: BTreeMap<usize, HashMap<Key, usize>>,
    clock: u64,
    /// The one that is being planned.
    step: u64,
}

impl States {
    pub(crate) fn new(count: usize) -> Self {
        Self {
            all: vec![Slot::default(); count],
            free: (0..count).rev().collect(),
            idle: BTreeMap::new(),
            by_length: BTreeMap::new(),
            clock: 0,
            step: 1,
        }
    }

    pub(crate) fn end_step(&mut self) {
        self.step += 1;
    }

    /// Those that the planned step uses count, though they cannot be taken before the next.
    pub(crate) fn available(&self) -> usize {
        self.free.len() + self.idle.len()
    }

    /// Whether the planned step writes it. Runs go side by side, so none of them may read it.
    pub(crate) fn is_pending(&self, slot: usize) -> bool {
        self.all[slot].written_in == self.step
    }

    /// Whether its holder may write over it.
    pub(crate) fn is_private(&self, slot: usize) -> bool {
        self.all[slot].name.is_none()
    }

    fn next_to_take(&self) -> Option<usize> {
        let slots = self.free.iter().rev().chain(self.idle.values());
        slots.copied().find(|&slot| self.all[slot].used_in != self.step)
    }

    pub(crate) fn can_take(&self) -> bool {
        self.next_to_take().is_some()
    }

    /// A slot for the planned step to write.
    pub(crate) fn take(&mut self) -> Option<usize> {
        let slot = self.next_to_take()?;
        self.forget(slot);
        self.free.retain(|&other| other != slot);
        self.all[slot].holders = 1;
        self.note_write(slot);
        Some(slot)
    }

    pub(crate) fn note_read(&mut self, slot: usize) {
        self.all[slot].used_in = self.step;
    }

    pub(crate) fn note_write(&mut self, slot: usize) {
        self.note_read(slot);
        self.all[slot].written_in = self.step;
    }

    /// Lets others go on from a held slot, unless another has that name.
    pub(crate) fn name(&mut self, slot: usize, prefix: &Prefix) {
        let (len, key) = (prefix.len(), prefix.key());
        if *self.by_length.entry(len).or_default().entry(key).or_insert(slot) == slot {
            self.all[slot].name = Some((len, key));
        }
    }

    /// The last named state on the way from `start` through `tokens`: how many of them it has
    /// taken in, and its slot.
    pub(crate) fn find(&self, start: &Prefix, tokens: &[u32]) -> Option<(usize, usize)> {
        let mut prefix = start.clone();
        let lengths = self.by_length.range(start.len() + 1..start.len() + tokens.len() + 1);
        let found = lengths.filter_map(|(&len, slots)| {
            let taken = len - start.len();
            prefix.extend(&tokens[prefix.len() - start.len()..taken]);
            Some((taken, *slots.get(&prefix.key())?))
        });
        found.fold(None, |_, later| Some(later))
    }

    /// Adds a holder to a named slot.
    pub(crate) fn share(&mut self, slot: usize) {
        if self.all[slot].holders == 0 {
            self.idle.remove(&self.all[slot].idle_since);
        }
        self.all[slot].holders += 1;
    }

    pub(crate) fn release(&mut self, slot: usize) {
        let Slot { holders, name, idle_since, .. } = &mut self.all[slot];
        *holders -= 1;
        match (holders, name) {
            (0, None) => self.free.push(slot),
            (0, Some(_)) => {
                self.clock += 1;
                *idle_since = self.clock;
                self.idle.insert(self.clock, slot);
            }
            _ => {}
        }
        if self.idle.len() > self.all.len() / IDLE_SHARE
            && let Some(&oldest) = self.idle.values().next()
        {
            self.forget(oldest);
        }
    }

    pub(crate) fn forget_idle(&mut self, is_unwanted: impl Fn(Key) -> bool) {
        for slot in Vec::from_iter(self.idle.values().copied()) {
            if self.all[slot].name.is_some_and(|(_, key)| is_unwanted(key)) {
                self.forget(slot);
            }
        }
    }

    /// Frees a slot that nobody holds, if it is not free yet.
    fn forget(&mut self, slot: usize) {
        let Some((len, key)) = self.all[slot].name.take() else { return };
        self.idle.remove(&self.all[slot].idle_since);
        let alike = self.by_length.entry(len).or_default();
        alike.remove(&key);
        if alike.is_empty() {
            self.by_length.remove(&len);
        }
        self.free.push(slot);
    }
}
