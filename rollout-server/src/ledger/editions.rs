//! What hosts are told: the plan, the registrations and the workers.
//!
//! Each change in those makes a new edition. A host that names a recent edition is told only what has
//! changed since, so a heartbeat costs the same in a cluster of any size.

use std::collections::BTreeSet;

use rollcage_proto::v1::{Changes, HeartbeatResponse, Registration};

use super::Ledger;
use super::records::{Edition, EnvironmentRecord, Subject, WorkerRecord, key};
use crate::Error;

/// A host that is further behind is told everything.
pub(super) const KEPT_EDITIONS: u64 = 1024;

fn registrations(record: &EnvironmentRecord) -> Vec<Registration> {
    let running = Registration {
        environment: Some(record.environment.clone()),
        revision: record.revision,
        is_proposed: false,
        data_digest: record.data_digest.clone(),
    };
    let proposed = record.proposal.as_ref().map(|proposal| Registration {
        environment: Some(proposal.environment.clone()),
        revision: proposal.revision,
        is_proposed: true,
        data_digest: String::new(),
    });
    [running].into_iter().chain(proposed).collect()
}

impl Ledger<'_> {
    /// Has to go with every write that changes what hosts are told.
    pub(super) fn announce(&mut self, subject: Subject) -> Result<(), Error> {
        let number = self.get_or_default::<u64>(key::LAST_EDITION)? + 1;
        let stamp = format!("{:016x}", rand::random::<u64>());
        self.put(&key::numbered(key::EDITIONS, number), &Edition { subject, stamp })?;
        if let Some(oldest) = number.checked_sub(KEPT_EDITIONS) {
            self.records.delete(&key::numbered(key::EDITIONS, oldest))?;
        }
        self.put(key::LAST_EDITION, &number)
    }

    pub(super) fn put_environment(&mut self, record: &EnvironmentRecord) -> Result<(), Error> {
        let name = &record.environment.name;
        let key = key::of(key::ENVIRONMENTS, name);
        let earlier = self.get::<EnvironmentRecord>(&key)?;
        if earlier.is_none_or(|earlier| registrations(&earlier) != registrations(record)) {
            self.announce(Subject::Environment(name.clone()))?;
        }
        self.put(&key, record)
    }

    /// Empty if there is none of that number.
    fn name_of_edition(&self, number: u64) -> Result<String, Error> {
        let edition = self.get::<Edition>(&key::numbered(key::EDITIONS, number))?;
        Ok(edition.map(|edition| format!("{number}-{}", edition.stamp)).unwrap_or_default())
    }

    /// `None` if everything has to be told.
    fn changes_since(&self, known: &str, last: u64) -> Result<Option<Changes>, Error> {
        let Some(Ok(number)) = known.split_once('-').map(|(number, _)| number.parse::<u64>())
        else {
            return Ok(None);
        };
        if self.name_of_edition(number)? != known {
            return Ok(None);
        }
        let mut environments = BTreeSet::new();
        let mut workers = BTreeSet::new();
        for later in number + 1..=last {
            match self.require::<Edition>(&key::numbered(key::EDITIONS, later))?.subject {
                Subject::Environment(name) => environments.insert(name),
                Subject::Worker(url) => workers.insert(url),
                Subject::Everything => return Ok(None),
            };
        }
        Ok(Some(Changes {
            environments: Vec::from_iter(environments),
            workers: Vec::from_iter(workers),
        }))
    }

    /// For a host that has the `known` edition.
    pub(super) fn news(&self, known: &str) -> Result<HeartbeatResponse, Error> {
        let last = self.get_or_default(key::LAST_EDITION)?;
        let news = match self.changes_since(known, last)? {
            Some(changes) => self.tell_of(changes)?,
            None => self.tell_everything()?,
        };
        Ok(HeartbeatResponse {
            revision: self.get_or_default(key::REVISION)?,
            edition: self.name_of_edition(last)?,
            ..news
        })
    }

    fn tell_everything(&self) -> Result<HeartbeatResponse, Error> {
        let workers = self.worker_lists(self.all(key::WORKERS)?)?;
        Ok(HeartbeatResponse {
            plan: Some(self.plan()?),
            offered: self.get_or_default(key::OFFERED)?,
            registrations: self.all(key::ENVIRONMENTS)?.iter().flat_map(registrations).collect(),
            workers: workers.of_policy,
            frozen: workers.frozen,
            ..Default::default()
        })
    }

    fn tell_of(&self, changes: Changes) -> Result<HeartbeatResponse, Error> {
        let mut environments = Vec::new();
        for name in &changes.environments {
            environments.extend(self.get::<EnvironmentRecord>(&key::of(key::ENVIRONMENTS, name))?);
        }
        let mut workers = Vec::new();
        for url in &changes.workers {
            workers.extend(self.get::<WorkerRecord>(&key::hashed(key::WORKERS, url))?);
        }
        let workers = self.worker_lists(workers)?;
        Ok(HeartbeatResponse {
            registrations: environments.iter().flat_map(registrations).collect(),
            workers: workers.of_policy,
            frozen: workers.frozen,
            changes: Some(changes),
            ..Default::default()
        })
    }
}
