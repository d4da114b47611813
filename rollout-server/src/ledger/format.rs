//! The store's format, and the way up to it from earlier ones.

use rollcage_proto::v1::Plan;

use super::Ledger;
use super::records::{RoundRecord, Subject, key};
use crate::Error;

pub(super) const FORMAT: u32 = 2;

impl Ledger<'_> {
    /// Brings the store to this release's format, and refuses one from a later release.
    pub(crate) fn migrate(&mut self) -> Result<(), Error> {
        let format = self.get(key::FORMAT)?.unwrap_or(FORMAT);
        if format > FORMAT {
            return Err(Error::Unworkable(format!(
                "the queue has format {format}, but this Rollcage reads up to {FORMAT}; upgrade it"
            )));
        }
        if format == 1 {
            self.leave_format_1()?;
        }
        self.put(key::FORMAT, &FORMAT)
    }

    fn leave_format_1(&mut self) -> Result<(), Error> {
        let Some(mut run) = self.run()?.filter(|run| run.puller.is_none()) else { return Ok(()) };
        // Its fingerprints were of another kind. The next trainer gives the new one, after it has
        // checked its model against the committed checkpoint. Workers check the published weights.
        run.model = None;
        self.put(key::PLAN, &Plan { model: String::new(), ..self.plan()? })?;
        self.announce(Subject::Everything)?;
        // Its errands passed for evaluations. A trainer that resumes sends for them again.
        for record in self.all::<RoundRecord>(key::ROUNDS)? {
            if self.has(&key::errand(&record.round))? {
                self.free(&mut run, &record)?;
            }
        }
        self.put(key::RUN, &run)
    }
}
