//! The trainer's side of the protocol.

use std::path::Path;
use std::time::{Duration, Instant};

use rollcage_proto::client::Server;
use rollcage_proto::rpc;
use rollcage_proto::v1::progress::State;
use rollcage_proto::v1::*;
use rollcage_transport::client::Backoff;
use tokio::task::JoinSet;
use tonic::Status;

use crate::attachment::attend;
use crate::headline::Headline;
use crate::logs::Logs;
use crate::{EnvironmentEntry, Error, Evaluation, Split};

/// A wait shorter than this is not worth a line in the log.
const NOTABLE_WAIT: Duration = Duration::from_secs(15);

pub(crate) enum Leased {
    /// With its digest.
    Batch(String),
    CheckpointFirst,
    /// Somebody has asked for an evaluation.
    EvaluateFirst,
    /// The phase's items have run out.
    Exhausted,
}

pub(crate) struct Queue {
    server: Server,
    pub(crate) token: String,
    _attending: JoinSet<()>,
}

/// Evaluates whatever weights the workers serve by default, on a server that has no other run.
/// The samples go to `folder`, if there is one.
pub async fn evaluate(
    server: &Server,
    plan: &Plan,
    environments: &[EnvironmentEntry],
    folder: Option<&Path>,
) -> Result<Evaluation, Error> {
    let registrations = Vec::from_iter(environments.iter().map(|entry| entry.environment.clone()));
    let queue = Queue::attach(server, plan, &registrations).await?;
    let results = queue.evaluate(&Version::default(), plan.environments.clone(), &|_| ()).await?;
    let mut headline = Headline::default();
    headline.settle(plan, environments);
    let (evaluation, items) = Evaluation::new(0, environments, &mut headline, &results);
    if let Some(folder) = folder {
        let mut logs = Logs::open(folder, 0, &Default::default(), false)?;
        logs.append_items(0, &items)?;
        logs.append(0, Split::Eval, &evaluation.metrics, &results)?;
    }
    Ok(evaluation)
}

impl Queue {
    /// Becomes the trainer, and registers the environments.
    pub(crate) async fn attach(
        server: &Server,
        plan: &Plan,
        environments: &[Environment],
    ) -> Result<Self, Status> {
        let AttachResponse { token, .. } = rpc!(server, attach, plan.clone()).await?;
        let mut attending = JoinSet::new();
        attending.spawn(attend(server.clone(), TrainerToken { token: token.clone() }));
        let offer = OfferRequest { token: token.clone(), environments: environments.into() };
        rpc!(server, offer, offer).await?;
        Ok(Self { server: server.clone(), token, _attending: attending })
    }

    /// Fails if this is no longer the trainer. Returns the committed checkpoint.
    pub(crate) async fn confirm(&self) -> Result<Option<Checkpoint>, Status> {
        let token = TrainerToken { token: self.token.clone() };
        Ok(rpc!(self.server, confirm, token).await?.committed)
    }

    /// All that are registered, once any takes part: is in `plan`, or has been loaded.
    pub(crate) async fn environments(
        &self,
        plan: &Plan,
        waiting: &(dyn Fn(&str) + Sync),
    ) -> Result<Vec<EnvironmentStatus>, Status> {
        const AWAITED: &str = "an environment; add one with `envctl register`";
        let (mut backoff, mut has_waited) = (Backoff::default(), false);
        loop {
            let all = rpc!(self.server, list_environments, ListEnvironmentsRequest {})
                .await?
                .environments;
            if !plan.environments.is_empty()
                || !plan.outside.is_empty()
                || all.iter().any(|e| e.profile.is_some())
            {
                return Ok(all);
            }
            if !std::mem::replace(&mut has_waited, true) {
                tracing::info!("waiting for {AWAITED}");
            }
            waiting(AWAITED);
            backoff.pause().await;
        }
    }

    /// `waiting` is told what is awaited, every few seconds.
    pub(crate) async fn lease(
        &self,
        step: u64,
        history: &str,
        waiting: &(dyn Fn(&str) + Sync),
    ) -> Result<Leased, Status> {
        let request = LeaseRequest { token: self.token.clone(), step, history: history.into() };
        match wait(|| rpc!(self.server, lease, request.clone()), waiting).await? {
            State::Ready(digest) => Ok(Leased::Batch(digest)),
            State::Exhausted(_) => Ok(Leased::Exhausted),
            State::EvaluateFirst(_) => Ok(Leased::EvaluateFirst),
            _ => Ok(Leased::CheckpointFirst),
        }
    }

    pub(crate) async fn evaluate(
        &self,
        weights: &Version,
        environments: Vec<String>,
        waiting: &(dyn Fn(&str) + Sync),
    ) -> Result<Vec<TicketResult>, Status> {
        let request = EvaluateRequest {
            token: self.token.clone(),
            weights: Some(weights.clone()),
            environments,
        };
        let digest = ready(|| rpc!(self.server, evaluate, request.clone()), waiting).await?;
        let round = Round { step: weights.step, evaluated_digest: Some(digest), is_errand: false };
        let mut results = self.read_as_trainer(round).await?;
        // Other environments may have been evaluated with the same weights.
        results.retain(|result| request.environments.contains(&result.environment));
        Ok(results)
    }

    pub(crate) async fn report_evaluation(
        &self,
        name: String,
        evaluation: RequestedEvaluation,
    ) -> Result<(), Status> {
        let report =
            EvaluationReport { token: self.token.clone(), name, evaluation: Some(evaluation) };
        rpc!(self.server, report_evaluation, report).await.map(drop)
    }

    pub(crate) async fn send_on_errand(
        &self,
        weights: &Version,
        environments: Vec<String>,
        errand: Errand,
        waiting: &(dyn Fn(&str) + Sync),
    ) -> Result<Vec<TicketResult>, Status> {
        let request = ErrandRequest {
            token: self.token.clone(),
            weights: Some(weights.clone()),
            environments,
            errand: Some(errand),
        };
        let digest = ready(|| rpc!(self.server, send_on_errand, request.clone()), waiting).await?;
        let round = Round { step: weights.step, evaluated_digest: Some(digest), is_errand: true };
        self.read_as_trainer(round).await
    }

    /// For results that are about to be written down, which a trainer that was replaced must not do.
    async fn read_as_trainer(&self, round: Round) -> Result<Vec<TicketResult>, Status> {
        let results = self.server.read_round(round).await?;
        self.confirm().await.map(|_| results)
    }

    pub(crate) async fn publish(&self, weights: &Version) -> Result<(), Status> {
        let request = PublishRequest { token: self.token.clone(), weights: Some(weights.clone()) };
        rpc!(self.server, publish, request).await.map(drop)
    }

    pub(crate) async fn commit(
        &self,
        previous: Option<&Checkpoint>,
        checkpoint: &Checkpoint,
        (stage_end, stage): (u64, Stage),
    ) -> Result<(), Status> {
        let previous = previous.map(|previous| previous.name.clone()).unwrap_or_default();
        let request = CommitRequest {
            token: self.token.clone(),
            previous,
            checkpoint: Some(checkpoint.clone()),
            stage_end,
            stage: Some(stage),
        };
        rpc!(self.server, commit, request).await.map(drop)
    }
}

fn too_new() -> Status {
    Status::unimplemented("the rollout server is newer than this trainer; upgrade it")
}

/// Asks until a round can be read, and returns the digest that names it.
async fn ready<F>(ask: impl Fn() -> F, waiting: &(dyn Fn(&str) + Sync)) -> Result<String, Status>
where
    F: Future<Output = Result<Progress, Status>>,
{
    match wait(ask, waiting).await? {
        State::Ready(digest) => Ok(digest),
        _ => Err(too_new()),
    }
}

/// Asks until the answer is something other than to wait.
async fn wait<F>(ask: impl Fn() -> F, waiting: &(dyn Fn(&str) + Sync)) -> Result<State, Status>
where
    F: Future<Output = Result<Progress, Status>>,
{
    let (start, mut notable) = (Instant::now(), NOTABLE_WAIT);
    loop {
        match ask().await?.state {
            Some(State::Waiting(what)) => {
                waiting(&what);
                if start.elapsed() > notable {
                    tracing::info!("waiting for {what}");
                    notable *= 2;
                }
            }
            state => return state.ok_or_else(too_new),
        }
    }
}
