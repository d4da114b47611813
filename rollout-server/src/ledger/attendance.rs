//! Who is the run's trainer. A living one is never displaced, and a displaced one never comes back.

use rollcage_proto::v1::{AttachResponse, Plan, Vacancy};

use super::records::{Presence, RunRecord, Subject, key};
use super::{Ledger, check_name};
use crate::settings::check_source;
use crate::{Error, planner};

/// In words, the first thing in which `plan` differs from a run's `own`.
fn difference(own: &Plan, plan: &Plan) -> Option<String> {
    let what = if own.model != plan.model || own.vocab_size != plan.vocab_size {
        "another model: its weights, its vocabulary or its config.json differ".into()
    } else if own.context_length != plan.context_length {
        format!("another context length, {} and not {}", own.context_length, plan.context_length)
    } else if own.chat_template != plan.chat_template {
        "another chat template".into()
    } else if own != plan {
        "another seed, batch or environments".into()
    } else {
        return None;
    };
    Some(what)
}

impl Ledger<'_> {
    /// The run that `plan` would go on with, or `None` if it would begin one.
    fn run_for(&self, plan: &Plan) -> Result<Option<RunRecord>, Error> {
        const ELSEWHERE: &str = "start a server on an empty --data folder or another --namespace";
        let problem = match self.run()? {
            None if !self.has(key::BACKLOG)? => return Ok(None),
            Some(run) if run.puller.is_none() => {
                let model = run.model.as_ref().unwrap_or(&plan.model).clone();
                let Some(what) = difference(&Plan { model, ..self.plan()? }, plan) else {
                    return Ok(Some(run));
                };
                format!(
                    "the queue holds a run with {what}; set that back to resume it. For a new run, \
                     {ELSEWHERE} (under `rollcage run`, choose another --out)"
                )
            }
            _ => format!("this rollout server holds an Atropos trainer's run; {ELSEWHERE}"),
        };
        Err(Error::Unworkable(problem))
    }

    /// `None` if no trainer is alive.
    pub(super) fn trainer(&self) -> Result<Option<Presence<()>>, Error> {
        Ok(self.first(key::TRAINERS, 1)?.pop())
    }

    pub(crate) fn inquire(&self, plan: &Plan) -> Result<Vacancy, Error> {
        Ok(Vacancy {
            committed: self.run_for(plan)?.and_then(|run| run.committed),
            trainer_seen: self.trainer()?.map(|trainer| trainer.seen),
        })
    }

    /// `token` must be new and unguessable. The first one also names the run.
    pub(crate) fn attach(&mut self, plan: &Plan, token: &str) -> Result<AttachResponse, Error> {
        let earlier = self.run_for(plan)?;
        if self.trainer()?.is_some() {
            return Err(Error::Unworkable(
                "another trainer is running on this rollout server; stop it first".into(),
            ));
        }
        let mut run = match earlier {
            Some(run) => run,
            None => self.begin(plan, token)?,
        };
        run.take_back_whole_head();
        self.release_holds()?;
        // They are asked again, with their whole time to be answered in.
        self.delete_all(key::QUESTIONS)?;
        self.put(key::PLAN, plan)?;
        self.announce(Subject::Everything)?;
        self.save(RunRecord { token: token.to_owned(), model: Some(plan.model.clone()), ..run })?;
        self.confirm(token)
    }

    fn begin(&mut self, plan: &Plan, token: &str) -> Result<RunRecord, Error> {
        planner::check_batch(plan.batch_size, &[], self.settings)?;
        for source in &plan.outside {
            check_name(&source.name, "an environment")?;
            check_source(source).map_err(Error::Invalid)?;
            if self.has(&key::of(key::ENVIRONMENTS, &source.name))? {
                let name = &source.name;
                return Err(Error::Unworkable(format!(
                    "`{name}` is registered already; run `envctl unregister {name}`"
                )));
            }
            self.open_inbox(&source.name, 0)?;
            // The first step gives it the usual time to show up.
            self.mark_running(&source.name)?;
        }
        self.replace_plan(Some(plan))?;
        let Plan { vocab_size, context_length, batch_size, max_staleness, .. } = *plan;
        Ok(RunRecord {
            id: key::hashed("", token)[..16].to_owned(),
            vocab_size,
            context_length,
            batch_size,
            max_staleness,
            ..Default::default()
        })
    }

    pub(crate) fn confirm(&self, token: &str) -> Result<AttachResponse, Error> {
        Ok(AttachResponse { token: token.to_owned(), committed: self.run_of(token)?.committed })
    }

    pub(crate) fn attend(&mut self, token: &str) -> Result<(), Error> {
        self.run_of(token)?;
        self.mark_alive(&key::hashed(key::TRAINERS, token), ())
    }

    pub(crate) fn depart(&mut self, token: &str) -> Result<(), Error> {
        self.records.delete(&key::hashed(key::TRAINERS, token))
    }
}
