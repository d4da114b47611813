//! Telling a repeated push from an equal one, for senders that give no key.
//!
//! A push is stored with a note that it is unanswered, which goes once the answer is out. An equal
//! push that finds such a note, with no server still at work on it, is that push again.

use std::time::{Duration, Instant};

use super::records::key;
use super::{Arrival, Ledger};
use crate::Error;
use crate::store::Millis;

/// Senders give up long before this.
const NOTE_LIFETIME: Millis = 900_000;

pub(crate) struct Push {
    /// The start of the keys of all equal pushes' notes.
    equals: String,
    /// The key of its own.
    pub(crate) note: String,
    arrived: Instant,
    /// How long another server may need to clear a note.
    grace: Duration,
}

impl Push {
    pub(crate) fn new(digest: &str, grace: Duration) -> Self {
        let equals = format!("{}{digest}/", key::UNANSWERED);
        let note = format!("{equals}{:x}", rand::random::<u64>());
        Self { equals, note, arrived: Instant::now(), grace }
    }
}

impl Ledger<'_> {
    /// Queues `arrivals` unless they are a repeat. False, with nothing done, if that cannot be told yet.
    /// `is_in_hand` knows the notes that this server is still at work on.
    pub(crate) fn accept_push(
        &mut self,
        push: &Push,
        arrivals: &[Arrival],
        is_in_hand: impl Fn(&str) -> bool,
    ) -> Result<bool, Error> {
        if self.has(&push.note)? {
            return Ok(true);
        }
        let (now, waited) = (self.records.now(), push.arrived.elapsed());
        let mut earlier = Vec::new();
        for note in self.records.keys(&push.equals, usize::MAX)? {
            let age = Duration::from_millis(now.saturating_sub(self.require(&note)?));
            // One that came after this push cannot be what it repeats.
            if !is_in_hand(&note) && age + Duration::from_millis(1) >= waited {
                earlier.push((age, note));
            }
        }
        match earlier.into_iter().max() {
            Some((age, _)) if age < push.grace => return Ok(false),
            Some((_, note)) => self.records.delete(&note)?,
            None => self.accept(arrivals)?,
        }
        self.put(&push.note, &now).map(|()| true)
    }

    pub(crate) fn clear_notes(&mut self, notes: &[String]) -> Result<(), Error> {
        notes.iter().try_for_each(|note| self.records.delete(note))
    }

    pub(super) fn expire_unanswered(&mut self) -> Result<(), Error> {
        for note in self.records.keys(key::UNANSWERED, usize::MAX)? {
            if self.require::<Millis>(&note)? + NOTE_LIFETIME < self.records.now() {
                self.records.delete(&note)?;
            }
        }
        Ok(())
    }
}
