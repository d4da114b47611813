//! Evaluations that somebody asks for between the usual ones. The trainer hears of them when it next leases.

use rollcage_proto::v1::environment_status::State;
use rollcage_proto::v1::{EvaluationReport, RequestedEvaluation};

use super::Ledger;
use super::records::key;
use crate::Error;

impl Ledger<'_> {
    pub(crate) fn request_evaluation(&mut self, name: &str) -> Result<(), Error> {
        let standing = self.standings(None)?.into_iter().find(|standing| standing.name == name);
        let standing = standing
            .ok_or_else(|| Error::NotFound(format!("no environment is registered as `{name}`")))?;
        let problem = if self.trainer()?.is_none() {
            "no trainer is running; evaluate its adapter with `rollcage eval`".into()
        } else if standing.state != State::Running {
            format!("`{name}` is not running; see `envctl status`")
        } else if standing.profile.is_none_or(|profile| profile.evaluation_items == 0) {
            format!("`{name}` has no held-out items; register it with an eval_dataset")
        } else {
            self.records.delete(&key::of(key::GRANTED, name))?;
            return self.put(&key::of(key::WISHES, name), &());
        };
        Err(Error::Unworkable(problem))
    }

    pub(crate) fn report_evaluation(&mut self, report: &EvaluationReport) -> Result<(), Error> {
        self.run_of(&report.token)?;
        let mut evaluation = report.evaluation.clone().unwrap_or_default();
        evaluation.metrics.retain(|_, value| value.is_finite());
        self.records.delete(&key::of(key::WISHES, &report.name))?;
        self.put(&key::of(key::GRANTED, &report.name), &evaluation)
    }

    /// Whether an evaluation of `name` is awaited, and what came of the last request.
    pub(super) fn wish(&self, name: &str) -> Result<(bool, Option<RequestedEvaluation>), Error> {
        let is_requested = self.has(&key::of(key::WISHES, name))?;
        if is_requested && self.trainer()?.is_none() {
            let problem = "the trainer has stopped".into();
            return Ok((true, Some(RequestedEvaluation { problem, ..Default::default() })));
        }
        Ok((is_requested, self.get(&key::of(key::GRANTED, name))?))
    }
}
