//! The environments and outside sources of a run, and how each of them stands.

use rollcage_proto::OUTSIDE_KIND;
use rollcage_proto::v1::environment_status::State;
use rollcage_proto::v1::{
    Environment, EnvironmentStatus, OutsideSource, Plan, Profile, Stage, TakeRequest,
};

use super::records::{EnvironmentRecord, Proposal, RunRecord, SourceRecord, Subject, key};
use super::{Ledger, check_name};
use crate::{Error, planner};

const MAX_ENVIRONMENTS: usize = 4096;
const MAX_OPTIONS_BYTES: usize = 1 << 20;
/// For a plan whose trainer has not said.
pub(super) const UNKNOWN_CONTEXT_LENGTH: u32 = 1 << 17;

/// An environment or an outside source, as the planner sees it.
pub(super) struct Standing {
    pub(super) name: String,
    pub(super) state: State,
    pub(super) profile: Option<Profile>,
    /// Why it cannot give groups to this run.
    pub(super) problem: Option<String>,
    pub(super) outside: bool,
    /// It has no part in the current phase.
    pub(super) resting: bool,
    /// The hosts that have other data for it.
    pub(super) odd_hosts: Vec<String>,
}

impl Standing {
    pub(super) fn gives_groups(&self) -> bool {
        self.state == State::Running && self.problem.is_none() && !self.resting
    }
}

impl Ledger<'_> {
    pub(super) fn plan(&self) -> Result<Plan, Error> {
        let stand_in = || Plan { context_length: UNKNOWN_CONTEXT_LENGTH, ..Default::default() };
        Ok(self.get(key::PLAN)?.unwrap_or_else(stand_in))
    }

    /// Profiles depend on the plan, so every environment is loaded again.
    pub(super) fn replace_plan(&mut self, plan: Option<&Plan>) -> Result<(), Error> {
        match plan {
            Some(plan) => self.put(key::PLAN, plan)?,
            None => self.records.delete(key::PLAN)?,
        }
        self.announce(Subject::Everything)?;
        self.load_all_again()
    }

    pub(super) fn load_all_again(&mut self) -> Result<(), Error> {
        let records = self.all::<EnvironmentRecord>(key::ENVIRONMENTS)?;
        records.iter().try_for_each(|record| self.ask_to_load(&record.environment))
    }

    pub(super) fn check_registration(&self, environment: &Environment) -> Result<(), Error> {
        let name = &environment.name;
        check_name(name, "an environment")?;
        if environment.options_json.len() + environment.kind.len() > MAX_OPTIONS_BYTES {
            return Err(Error::Invalid("`options_json` is over 1 MiB; name a file instead".into()));
        }
        if self.plan()?.outside.iter().any(|source| source.name == *name) {
            let problem = format!("the run takes `{name}` from outside; choose another name");
            return Err(Error::Unworkable(problem));
        }
        let is_new = !self.has(&key::of(key::ENVIRONMENTS, name))?;
        if is_new
            && self.records.keys(key::ENVIRONMENTS, MAX_ENVIRONMENTS)?.len() == MAX_ENVIRONMENTS
        {
            let problem = format!("{MAX_ENVIRONMENTS} environments are registered; unregister one");
            return Err(Error::Unworkable(problem));
        }
        Ok(())
    }

    pub(crate) fn registered(&self, name: &str) -> Result<Option<Environment>, Error> {
        Ok(self
            .get::<EnvironmentRecord>(&key::of(key::ENVIRONMENTS, name))?
            .map(|record| record.environment))
    }

    /// One that works goes on as it is until a host has loaded the new options.
    pub(crate) fn register(&mut self, environment: &Environment) -> Result<(), Error> {
        self.check_registration(environment)?;
        let key = key::of(key::ENVIRONMENTS, &environment.name);
        match self.get::<EnvironmentRecord>(&key)? {
            Some(record) if record.environment == *environment => {
                if record.proposal.is_some() {
                    self.next_revision()?;
                }
                self.register_again(EnvironmentRecord { proposal: None, ..record })
            }
            Some(record @ EnvironmentRecord { loaded: Some(Ok(_)), .. }) => {
                let revision = self.next_revision()?;
                let proposal =
                    Proposal { environment: environment.clone(), revision, problem: None };
                self.put_environment(&EnvironmentRecord { proposal: Some(proposal), ..record })
            }
            _ => self.ask_to_load(environment),
        }
    }

    /// Hosts try again if it failed to load. If none has its data any more, other data will do.
    pub(super) fn register_again(&mut self, record: EnvironmentRecord) -> Result<(), Error> {
        if matches!(record.loaded, Some(Err(_))) {
            return self.ask_to_load(&record.environment);
        }
        self.put_environment(&EnvironmentRecord { may_change_data: true, ..record })
    }

    /// Tells hosts that they have something to learn.
    pub(super) fn next_revision(&mut self) -> Result<u64, Error> {
        self.update(key::REVISION, |revision: &mut u64| {
            *revision += 1;
            *revision
        })
    }

    pub(super) fn ask_to_load(&mut self, environment: &Environment) -> Result<(), Error> {
        let record = EnvironmentRecord::new(environment.clone(), self.next_revision()?);
        self.put_environment(&record)
    }

    /// Its position in its data is kept, in case it comes back.
    pub(crate) fn unregister(&mut self, name: &str) -> Result<(), Error> {
        if self.plan()?.outside.iter().any(|source| source.name == name) {
            let problem = format!("`{name}` is part of the trainer's recipe; pause it instead");
            return Err(Error::Unworkable(problem));
        }
        if self.has(&key::of(key::ENVIRONMENTS, name))? {
            self.announce(Subject::Environment(name.into()))?;
        }
        for prefix in [key::ENVIRONMENTS, key::PAUSED, key::SEEN, key::WISHES, key::GRANTED] {
            self.records.delete(&key::of(prefix, name))?;
        }
        self.replan()
    }

    pub(crate) fn pause(&mut self, name: &str, paused: bool) -> Result<(), Error> {
        if !self.standings(None)?.iter().any(|standing| standing.name == name) {
            return Err(Error::NotFound(format!("no environment is registered as `{name}`")));
        }
        match paused {
            true => self.put(&key::of(key::PAUSED, name), &())?,
            false => self.records.delete(&key::of(key::PAUSED, name))?,
        }
        self.replan()
    }

    /// Whether a host that asks this has yet to hear of a change.
    pub(crate) fn is_outdated(&self, request: &TakeRequest) -> Result<bool, Error> {
        let current: u64 = self.get_or_default(key::REVISION)?;
        Ok(request.revision.is_some_and(|revision| revision != current))
    }

    pub(super) fn is_paused(&self, name: &str) -> Result<bool, Error> {
        self.has(&key::of(key::PAUSED, name))
    }

    fn standing(
        &self,
        record: &EnvironmentRecord,
        run: Option<&RunRecord>,
        stage: &Stage,
    ) -> Result<Standing, Error> {
        let name = record.environment.name.clone();
        let resting = stage.resting.contains(&name);
        let run = run.filter(|_| !resting);
        let (state, profile, problem) = match &record.loaded {
            None if self.is_heard(&name)? => (State::Loading, None, None),
            None => (State::Silent, None, None),
            Some(Err(error)) => (
                State::Failed,
                None,
                Some(format!("the environment `{name}` cannot start: {error}")),
            ),
            Some(Ok(profile)) => {
                let check = |run: &RunRecord| {
                    planner::check_batch(run.batch_size, &[(&name, *profile)], self.settings).err()
                };
                let state = if self.is_heard(&name)? { State::Running } else { State::Silent };
                (state, Some(*profile), run.and_then(check).map(|error| error.to_string()))
            }
        };
        let state = if self.is_paused(&name)? { State::Paused } else { state };
        let odd_hosts = self.odd_hosts(&name)?;
        Ok(Standing { name, state, profile, problem, outside: false, resting, odd_hosts })
    }

    /// A source that has gone still counts while it has groups waiting.
    fn outside_standing(&self, source: &OutsideSource, stage: &Stage) -> Result<Standing, Error> {
        let OutsideSource { ref name, weight, min_batch_allocation, .. } = *source;
        let inbox: SourceRecord = self.get_or_default(&key::of(key::SOURCES, name))?;
        let group_size = inbox.group_size;
        let profile = Profile { group_size, weight, min_batch_allocation, ..Default::default() };
        let state = match (group_size > 0, self.is_heard(name)? || inbox.sequences > 0) {
            _ if self.is_paused(name)? => State::Paused,
            (false, _) => State::Loading,
            (true, true) => State::Running,
            (true, false) => State::Silent,
        };
        let profile = (group_size > 0).then_some(profile);
        let resting = stage.resting.contains(name);
        Ok(Standing {
            name: name.clone(),
            state,
            profile,
            problem: None,
            outside: true,
            resting,
            odd_hosts: Vec::new(),
        })
    }

    /// Environments by name, and then outside sources.
    pub(super) fn standings(&self, run: Option<&RunRecord>) -> Result<Vec<Standing>, Error> {
        let (records, plan) = (self.all::<EnvironmentRecord>(key::ENVIRONMENTS)?, self.plan()?);
        let stage: Stage = self.get_or_default(key::STAGE)?;
        let own = records.iter().map(|record| self.standing(record, run, &stage));
        own.chain(plan.outside.iter().map(|source| self.outside_standing(source, &stage))).collect()
    }

    pub(crate) fn environments(&self) -> Result<Vec<EnvironmentStatus>, Error> {
        let status = |Standing { name, state, profile, problem, odd_hosts, .. }| {
            let record = self.get::<EnvironmentRecord>(&key::of(key::ENVIRONMENTS, &name))?;
            let failing_hosts = self.failing_hosts(&name)?;
            let (is_evaluation_requested, evaluation) = self.wish(&name)?;
            let outside =
                Environment { name, kind: OUTSIDE_KIND.into(), options_json: "{}".into() };
            let data_digest = record.as_ref().map(|it| it.data_digest.clone()).unwrap_or_default();
            let (environment, proposal) =
                record.map_or((outside, None), |record| (record.environment, record.proposal));
            let (proposed, proposed_problem) =
                proposal.map(|it| (it.environment, it.problem)).unzip();
            Ok(EnvironmentStatus {
                environment: Some(environment),
                state: state.into(),
                problem: problem.unwrap_or_default(),
                profile,
                proposed,
                proposed_problem: proposed_problem.flatten().unwrap_or_default(),
                hosts_with_other_data: odd_hosts,
                failing_hosts,
                is_evaluation_requested,
                evaluation,
                data_digest,
            })
        };
        self.standings(self.run()?.as_ref())?.into_iter().map(status).collect()
    }
}
