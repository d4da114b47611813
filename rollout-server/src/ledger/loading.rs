//! What hosts have made of the registrations.

use rollcage_proto::v1::loaded::Outcome;
use rollcage_proto::v1::{HeartbeatRequest, HeartbeatResponse, Loaded, Profile};

use super::Ledger;
use super::records::{EnvironmentRecord, HostRecord, LoadFailure, key};
use crate::settings::check_share;
use crate::{Error, planner};

fn odd_hosts_of(name: &str) -> String {
    format!("{}{name}/", key::ODD_HOSTS)
}

impl Ledger<'_> {
    pub(crate) fn heartbeat(
        &mut self,
        request: &HeartbeatRequest,
    ) -> Result<HeartbeatResponse, Error> {
        self.mark_alive(&key::hashed(key::HOSTS, &request.host), request.host.clone())?;
        self.record_report(request)?;
        let mut news = false;
        for loaded in &request.loaded {
            news |= self.record_load(&request.host, loaded)?;
        }
        if news {
            self.replan()?;
        }
        let mut lost = Vec::new();
        for (index, ticket) in (0..).zip(&request.held) {
            if !self.renew(ticket)? {
                lost.push(index);
            }
        }
        Ok(HeartbeatResponse { lost, ..self.news(&request.edition)? })
    }

    pub(super) fn odd_hosts(&self, name: &str) -> Result<Vec<String>, Error> {
        Ok(self.all::<HostRecord>(&odd_hosts_of(name))?.into_iter().map(|host| host.who).collect())
    }

    /// The first host to succeed sets the profile and the data; a failure stands only until one does,
    /// and only once no other host is trying.
    /// Says whether the environment's standing may have changed.
    fn record_load(&mut self, host: &str, loaded: &Loaded) -> Result<bool, Error> {
        let (name, key) = (&loaded.name, key::of(key::ENVIRONMENTS, &loaded.name));
        let Some(mut record) = self.get::<EnvironmentRecord>(&key)? else { return Ok(false) };
        let outcome = loaded.outcome.as_ref().map(|outcome| match outcome {
            Outcome::Profile(profile) => {
                check_share(profile.weight, profile.min_batch_allocation).map(|()| *profile)
            }
            Outcome::Error(error) => Err(error.clone()),
        });
        let outcome = match outcome {
            Some(Err(error)) => {
                let failure = LoadFailure {
                    host: host.into(),
                    revision: loaded.revision,
                    error: error.clone(),
                };
                self.record_failure(name, failure)?;
                let is_undecided = record.loaded.is_none() || record.revision != loaded.revision;
                if is_undecided && self.may_still_load(loaded.revision)? {
                    return Ok(false);
                }
                let has_company = self.records.keys(key::HOSTS, 2)?.len() > 1;
                Some(Err(if has_company { format!("on {host}, {error}") } else { error }))
            }
            outcome => outcome,
        };
        if record.revision != loaded.revision {
            return self.record_trial(record, loaded, outcome);
        }
        let was_heard = self.is_heard(name)?;
        match (&record.loaded, outcome) {
            (None, Some(Err(error))) => {
                self.put_environment(&EnvironmentRecord { loaded: Some(Err(error)), ..record })?;
                return Ok(true);
            }
            (_, Some(Err(_))) => return Ok(false),
            (_, None) => self.mark_running(name)?,
            (Some(Ok(_)), Some(Ok(_))) if record.data_digest == loaded.data_digest => {
                if std::mem::take(&mut record.may_change_data) {
                    self.put_environment(&record)?;
                }
                self.mark_running(name)?;
            }
            (Some(Ok(_)), Some(Ok(_))) if !self.takes_other_data(&record)? => {
                self.mark_alive(&key::hashed(&odd_hosts_of(name), host), host.to_owned())?;
            }
            (_, Some(Ok(profile))) => return self.adopt(record, profile, loaded).map(|()| true),
        }
        Ok(was_heard != self.is_heard(name)?)
    }

    /// Only when a person has asked again, and no host with the earlier data can be left.
    fn takes_other_data(&self, record: &EnvironmentRecord) -> Result<bool, Error> {
        let is_only_host = self.records.keys(key::HOSTS, 2)?.len() == 1;
        let is_abandoned = is_only_host || !self.is_heard(&record.environment.name)?;
        Ok(record.data_digest.is_empty() || (record.may_change_data && is_abandoned))
    }

    /// Makes one host's profile and data the environment's.
    fn adopt(
        &mut self,
        record: EnvironmentRecord,
        profile: Profile,
        loaded: &Loaded,
    ) -> Result<(), Error> {
        let (name, data_digest) = (&loaded.name, loaded.data_digest.clone());
        if !record.data_digest.is_empty() && record.data_digest != data_digest {
            self.cancel_evaluations(name, "was given other data")?;
        }
        self.delete_all(&odd_hosts_of(name))?;
        self.mark_running(name)?;
        let loaded = Some(Ok(profile));
        let record = EnvironmentRecord { loaded, data_digest, may_change_data: false, ..record };
        self.put_environment(&record)
    }

    /// Proposed options replace the running ones as soon as they are known to work.
    fn record_trial(
        &mut self,
        mut record: EnvironmentRecord,
        loaded: &Loaded,
        outcome: Option<Result<Profile, String>>,
    ) -> Result<bool, Error> {
        let proposal =
            record.proposal.take().filter(|proposal| proposal.revision == loaded.revision);
        let (Some(mut proposal), Some(outcome)) = (proposal, outcome) else { return Ok(false) };
        let (name, batch_size) = (&loaded.name, self.run()?.map(|run| run.batch_size));
        let fits = |profile| match batch_size {
            Some(size) => {
                planner::check_batch(size, &[(name, profile)], self.settings).map(|()| profile)
            }
            None => Ok(profile),
        };
        let outcome =
            outcome.map_err(|error| format!("the environment `{name}` cannot start: {error}"));
        match outcome.and_then(|profile| fits(profile).map_err(|error| error.to_string())) {
            Ok(profile) => {
                self.next_revision()?;
                (record.environment, record.revision) = (proposal.environment, proposal.revision);
                self.adopt(record, profile, loaded).map(|()| true)
            }
            Err(problem) => {
                proposal.problem.get_or_insert(problem);
                record.proposal = Some(proposal);
                self.put_environment(&record).map(|()| false)
            }
        }
    }
}
