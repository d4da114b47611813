//! Items that the policy always or never solves sit out some passes over the data.
//!
//! Rests begin when a batch is cut, and not as its groups arrive, so their order changes nothing.

use rollcage_proto::v1::{Profile, Round};

use super::Ledger;
use super::records::{Cursor, Lane, Rest, TicketRecord, key};
use crate::Error;

/// A rest doubles with each flat group in a row.
const FIRST_REST_EPOCHS: u32 = 2;
/// Bounds the work for one ticket where nearly all items rest.
const MOST_PASSED_OVER: u32 = 1000;

/// `None` if the environment's items never rest.
pub(super) fn place_of(number: u64, profile: Profile) -> Option<u64> {
    number.checked_rem(profile.training_items).filter(|_| profile.max_rest_epochs > 0)
}

impl Ledger<'_> {
    fn is_resting(&self, name: &str, profile: Profile, number: u64) -> Result<bool, Error> {
        let Some(place) = place_of(number, profile) else { return Ok(false) };
        Ok(self.get::<Rest>(&key::rest(name, place))?.is_some_and(|rest| number < rest.until))
    }

    /// Moves on to the environment's next item. Gives its number, and how many were passed over.
    pub(super) fn next_item(&mut self, name: &str, profile: Profile) -> Result<(u64, u32), Error> {
        let key = key::of(key::CURSORS, name);
        let cursor: Cursor = self.get_or_default(&key)?;
        let mut number = cursor.next_number;
        let mut passed_over = 0;
        while passed_over < MOST_PASSED_OVER && self.is_resting(name, profile, number)? {
            number += 1;
            passed_over += 1;
        }
        self.put(&key, &Cursor { next_number: number + 1, ..cursor })?;
        Ok((number, passed_over))
    }

    pub(super) fn begin_rests(&mut self, round: &Round) -> Result<(), Error> {
        let lanes = self.all::<Lane>(&key::lanes(round))?.into_iter();
        for Lane { name, profile, .. } in lanes.filter(|lane| lane.profile.max_rest_epochs > 0) {
            for ticket in self.all::<TicketRecord>(&key::lane_tickets(round, &name))? {
                let number = ticket.id.number;
                let Some((place, is_flat)) = place_of(number, profile).zip(ticket.is_flat) else {
                    continue;
                };
                let key = key::rest(&name, place);
                if !is_flat {
                    self.records.delete(&key)?;
                    continue;
                }
                let doubled = self.get::<Rest>(&key)?.map(|last| last.epochs.saturating_mul(2));
                let epochs = doubled.unwrap_or(FIRST_REST_EPOCHS).min(profile.max_rest_epochs);
                let later = profile.training_items.saturating_mul(u64::from(epochs) + 1);
                self.put(&key, &Rest { epochs, until: number.saturating_add(later) })?;
            }
        }
        Ok(())
    }
}
