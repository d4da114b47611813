//! A rollout's way to the workers: one version of the weights, and seeds of its own.

mod workers;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rollcage_proto::client::Server;
use rollcage_proto::format::offered_tools;
use rollcage_proto::v1::prompt::Kind;
use rollcage_proto::v1::*;
use rollcage_proto::weights::is_digest;
use rollcage_proto::{BASE_WEIGHTS, FrozenModel, Work, derive_seed, rpc};
use rollcage_transport::client::{Backoff, is_transient, remedy};
use serde_json::{Map, Value};
use tonic::{Code, Response, Status};
use tracing::Instrument;

pub(crate) use self::workers::Workers;
use self::workers::{Client, Picked};
use crate::activity::{Running, Stopwatch, lock};
use crate::data::Conversation;
use crate::messages::finish_reason;
use crate::reply;

/// How long a call may go on finding every worker away or full.
const PATIENCE: Duration = Duration::from_secs(300);

#[derive(Clone, Default)]
pub(crate) struct Policy {
    workers: Arc<Workers>,
    /// Empty for the model that is being trained.
    pool: String,
    /// For questions to a person.
    line: Option<(Server, TicketId)>,
    weights: Option<Version>,
    template_kwargs: Map<String, Value>,
    is_in_training: bool,
    /// Whether what it samples is trained on, by a trainer that takes the same experts.
    wants_routes: bool,
    seed: u64,
    calls: u64,
    /// What to call this rollout in the log, if its requests are logged.
    logged_as: Option<String>,
    /// The worker that has this rollout's earlier turns, if it keeps to one.
    home: Option<Arc<Mutex<Option<Picked>>>>,
    stopwatch: Option<Arc<Stopwatch>>,
    pub(crate) steps: Steps,
    pub(crate) wants_conversations: bool,
}

/// How far the run has come.
#[derive(Clone, Copy, Default)]
pub(crate) struct Steps {
    /// Those before the one that this rollout is for.
    pub(crate) taken: u64,
    /// 0 if it is not known.
    pub(crate) last: u64,
}

impl Policy {
    /// Random streams are keyed by the ticket's place in the data, never by host, try or clock.
    pub(crate) fn new(
        workers: Arc<Workers>,
        server: Option<&Server>,
        plan: &Plan,
        ticket: &Ticket,
    ) -> Self {
        let id = ticket.id.clone().unwrap_or_default();
        let purpose = match &ticket.errand {
            Some(errand) => format!("{}/{}", errand.name, errand.context_json),
            None if id.work() == Work::Evaluation => "eval".into(),
            None => "train".into(),
        };
        let label = format!("{purpose}/{}", id.environment);
        let step = id.round.as_ref().map_or(0, |round| round.step);
        let taken = step.saturating_sub(u64::from(id.work() == Work::Training));
        Self {
            workers,
            steps: Steps { taken, last: ticket.last_step },
            wants_conversations: plan.wants_conversations && id.work() == Work::Training,
            wants_routes: plan.route_bytes > 0
                && !plan.evaluates_only
                && id.work() == Work::Training,
            weights: ticket.weights.clone(),
            template_kwargs: serde_json::from_str(&plan.template_kwargs_json).unwrap_or_default(),
            seed: derive_seed(&label, &[plan.seed, id.number]),
            is_in_training: !plan.evaluates_only,
            line: server.map(|server| (server.clone(), id)),
            ..Self::default()
        }
    }

    /// Whether it serves a run that trains, which can wait for hours.
    pub(crate) fn is_in_training(&self) -> bool {
        self.is_in_training
    }

    /// Whatever the worker at `url` is serving.
    pub(crate) fn of_worker(url: &str) -> Self {
        let policy = Self::default();
        policy.workers.set(&[url.to_owned()], &[]);
        policy
    }

    /// The same workers without the adapter that is being trained.
    pub(crate) fn untrained(&self) -> Self {
        let weights = Version { digest: BASE_WEIGHTS.into(), ..Default::default() };
        Self { weights: Some(weights), wants_routes: false, ..self.clone() }
    }

    /// The workers of another model, with whatever adapter they were given.
    pub(crate) fn frozen(&self, model: &FrozenModel) -> Self {
        Self { pool: model.pool(), weights: None, home: None, wants_routes: false, ..self.clone() }
    }

    #[cfg(test)]
    pub(crate) fn with_pools(self, url: &str, pools: &[(&str, &str)]) -> Self {
        let worker = |&(pool, url): &(&str, &str)| Worker {
            pool: pool.into(),
            url: url.into(),
            ..Default::default()
        };
        self.workers.set(&[url.into()], &Vec::from_iter(pools.iter().map(worker)));
        self
    }

    /// For work that runs side by side. Its random streams are those of no other `branch`.
    pub(crate) fn fork(&self, branch: usize) -> Self {
        let seed = derive_seed("fork", &[self.seed, self.calls, branch as u64]);
        Self { seed, calls: 0, ..self.clone() }
    }

    /// For other luck than the policy's. It is below 2^31, which every generator takes.
    pub(crate) fn seed_for_others(&self) -> u64 {
        derive_seed("others", &[self.seed]) >> 33
    }

    pub(crate) fn template_variables(&self) -> Map<String, Value> {
        self.template_kwargs.clone()
    }

    pub(crate) fn logged_as(self, name: Option<String>) -> Self {
        Self { logged_as: name, ..self }
    }

    /// For turns that go on from each other. It and its forks keep to the worker that has their prefix.
    pub(crate) fn at_one_worker(self) -> Self {
        Self { home: Some(Arc::default()), ..self }
    }

    pub(crate) fn timed_by(self, stopwatch: Arc<Stopwatch>) -> Self {
        Self { stopwatch: Some(stopwatch), ..self }
    }

    /// The time until it is dropped counts as spent waiting for a judge.
    pub(crate) fn waiting_for_judge(&self) -> Option<Running> {
        self.stopwatch.as_ref().map(|stopwatch| stopwatch.judging.run())
    }

    /// As [`Stopwatch::complain`].
    pub(crate) fn complain(&self, why: &str) {
        self.stopwatch.iter().for_each(|stopwatch| stopwatch.complain(why));
    }

    pub(crate) fn worker_count(&self) -> usize {
        self.workers.count(&self.pool)
    }

    fn absence(&self) -> String {
        match &self.pool[..] {
            "" => "there is no inference worker".into(),
            pool => format!(
                "there is no worker of `{pool}`; start one with `rollcage inference-worker --frozen`"
            ),
        }
    }

    /// Waits, for as long as a model may take to download, until there is a worker.
    pub(crate) async fn arrival(&self) {
        let (mut backoff, start, mut notable) =
            (Backoff::default(), Instant::now(), Duration::from_secs(15));
        while self.worker_count() == 0 {
            if start.elapsed() > notable {
                tracing::warn!("{}", self.absence());
                notable *= 2;
            }
            backoff.pause().await;
        }
    }

    /// The run's template variables as JSON, with `own` on top.
    pub(crate) fn template_kwargs(
        &self,
        own: impl IntoIterator<Item = (&'static str, Value)>,
    ) -> String {
        let mut all = self.template_kwargs.clone();
        all.extend(own.into_iter().map(|(name, value)| (name.to_owned(), value)));
        Value::Object(all).to_string()
    }

    /// The conversation's own template variables are laid over the run's.
    pub(crate) fn chat(&self, conversation: &Conversation, reply_prefix: Option<&str>) -> Chat {
        let mut variables = self.template_kwargs.clone();
        variables.extend(conversation.variables.clone());
        Chat {
            messages: conversation.messages.clone(),
            template_kwargs_json: Value::Object(variables).to_string(),
            reply_prefix: reply_prefix.unwrap_or_default().into(),
        }
    }

    /// In a chat, each completion's text is [the whole reply](reply::make_whole).
    pub(crate) async fn generate(
        &mut self,
        prompt: Kind,
        sampling: &Sampling,
        completions: u32,
    ) -> Result<GenerateResponse, Status> {
        let opening = match &prompt {
            Kind::Chat(chat) | Kind::NextTurn(NextTurn { chat: Some(chat), .. }) => {
                Some((chat.reply_prefix.clone(), offered_tools(chat)))
            }
            _ => None,
        };
        let mut response = self.generate_bare(prompt, sampling, completions).await?;
        if let Some((prefix, tools)) = opening {
            reply::make_whole(&mut response, &prefix, &tools, sampling);
        }
        Ok(response)
    }

    /// Each completion's text is just what was sampled.
    pub(crate) async fn generate_bare(
        &mut self,
        prompt: Kind,
        sampling: &Sampling,
        completions: u32,
    ) -> Result<GenerateResponse, Status> {
        self.calls += 1;
        let request = GenerateRequest {
            prompt: Some(Prompt { kind: Some(prompt) }),
            sampling: Some(sampling.clone()),
            completions,
            seed: derive_seed("call", &[self.seed, self.calls]),
            first_member: 0,
            wants_routes: self.wants_routes,
            weights: self.weights.clone(),
        };
        let answer = self
            .call(request, |mut client, request| async move { client.generate(request).await })
            .instrument(tracing::info_span!("sample", completions = i64::from(completions)))
            .await;
        self.logged_as.iter().for_each(|name| log(name, sampling, &answer));
        let mut response = answer?;
        // A worker uses just the weights that are named, unless it says otherwise.
        if let Some(weights) = self.weights.as_ref().filter(|named| is_digest(&named.digest)) {
            let weights_step = response.weights_step.or(Some(weights.step));
            let turn = Turn { weights_step, ..Default::default() };
            for reply in response.completions.iter_mut().flat_map(|it| &mut it.trajectory) {
                reply.turns = vec![turn];
            }
        }
        Ok(response)
    }

    /// Each continuation's log-probabilities at temperature 1.
    pub(crate) async fn score(&self, group: &ScoredDataGroup) -> Result<Vec<Vec<f32>>, Status> {
        let request = ScoreRequest {
            prompt: Some(Prompt { kind: Some(Kind::Tokens(Tokens { ids: group.prompt.clone() })) }),
            continuations: group
                .trajectories
                .iter()
                .map(|t| Tokens { ids: t.tokens.clone() })
                .collect(),
            temperature: None,
            allowed_ids: group.allowed.clone(),
            weights: self.weights.clone(),
        };
        let response = self
            .call(request, |mut client, request| async move { client.score(request).await })
            .await?;
        let all =
            Vec::from_iter(response.continuations.into_iter().map(|logprobs| logprobs.values));
        match all.iter().map(Vec::len).eq(group.trajectories.iter().map(|t| t.tokens.len())) {
            true => Ok(all),
            false => Err(Status::data_loss("the worker did not score every token")),
        }
    }

    pub(crate) async fn compare(&self, request: CompareRequest) -> Result<Comparison, Status> {
        let request = CompareRequest { seed: self.seed, weights: self.weights.clone(), ..request };
        self.call(request, |mut client, request| async move { client.compare(request).await }).await
    }

    pub(crate) async fn render(&self, prompt: Kind) -> Result<Rendered, Status> {
        let prompt = Prompt { kind: Some(prompt) };
        self.call(prompt, |mut client, prompt| async move { client.render(prompt).await }).await
    }

    pub(crate) async fn encode(&self, text: &str) -> Result<Vec<u32>, Status> {
        let text = Text { text: text.into() };
        Ok(self.call(text, |mut client, text| async move { client.encode(text).await }).await?.ids)
    }

    pub(crate) async fn decode(&self, ids: &[u32]) -> Result<String, Status> {
        let tokens = Tokens { ids: ids.into() };
        Ok(self
            .call(tokens, |mut client, tokens| async move { client.decode(tokens).await })
            .await?
            .text)
    }

    /// The first `limit` tokens of `text`, and how many there are. Text that fits is untouched.
    pub(crate) async fn head(&self, text: &str, limit: usize) -> Result<(String, usize), Status> {
        // No more than this can fit, and a worker refuses text far past its context.
        let start = &text[..text.floor_char_boundary(limit.saturating_mul(32).max(4096))];
        let ids = self.encode(start).await?;
        if ids.len() <= limit {
            return Ok((start.into(), ids.len()));
        }
        // The cut may fall inside a character.
        Ok((self.decode(&ids[..limit]).await?.trim_end_matches('\u{fffd}').into(), limit))
    }

    /// A finished conversation as a group of one.
    pub(crate) async fn transcribe(
        &self,
        chat: Chat,
        allowed_texts: Vec<String>,
    ) -> Result<ScoredDataGroup, Status> {
        let request = TranscribeRequest { chat: Some(chat), allowed_texts };
        let Transcript { prompt, trajectory, allowed } = self
            .call(request, |mut client, request| async move { client.transcribe(request).await })
            .await?;
        Ok(ScoredDataGroup {
            prompt,
            trajectories: Vec::from_iter(trajectory),
            temperature: 1.0,
            allowed,
            max_new_tokens: 0,
        })
    }

    pub(crate) async fn describe(&self, with_vocabulary: bool) -> Result<Description, Status> {
        let request = DescribeRequest { with_vocabulary };
        self.call(request, |mut client, request| async move { client.describe(request).await })
            .await
    }

    /// A person's reply, which is empty if nobody gives one.
    pub(crate) async fn ask(&self, question: Question) -> Result<String, Status> {
        let Some((server, ticket)) = &self.line else { return Ok(String::new()) };
        let question = Question { ticket: Some(ticket.clone()), ..question };
        loop {
            if let Some(reply) = rpc!(server, ask, question.clone()).await?.reply {
                return Ok(reply);
            }
        }
    }

    fn pick(&self, failures: &BTreeMap<String, u32>) -> Option<Picked> {
        let Some(home) = &self.home else { return self.workers.pick(&self.pool, failures, None) };
        let mut home = lock(home);
        *home = self.workers.pick(&self.pool, failures, home.as_ref().map(|home| &home.url[..]));
        home.clone()
    }

    /// Tries other workers while one is away or full. Any of them gives the same answer.
    async fn call<R: Clone, T, F>(
        &self,
        request: R,
        call: impl Fn(Client, R) -> F,
    ) -> Result<T, Status>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let (mut failures, mut backoff, mut first_failure) =
            (BTreeMap::new(), Backoff::default(), None);
        let _waiting = self.stopwatch.as_ref().map(|stopwatch| match &self.pool[..] {
            "" => stopwatch.sampling.run(),
            _ => stopwatch.judging.run(),
        });
        loop {
            let mut problem = self.absence();
            if let Some(Picked { url, client }) = self.pick(&failures) {
                match call((*client).clone(), request.clone()).await {
                    Err(status)
                        if is_transient(&status) || status.code() == Code::ResourceExhausted =>
                    {
                        problem =
                            format!("the worker at {url} did not answer ({})", status.message());
                        if status.message().contains("certificate") {
                            return Err(Status::unavailable(format!(
                                "{problem}; {}",
                                remedy(&status)
                            )));
                        }
                        *failures.entry(url).or_default() += 1;
                    }
                    answer => return answer.map(Response::into_inner),
                }
            }
            if first_failure.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
                return Err(Status::unavailable(problem));
            }
            backoff.pause().await;
        }
    }
}

fn log(name: &str, sampling: &Sampling, answer: &Result<GenerateResponse, Status>) {
    const SHOWN: usize = 100;
    let ends = |text: &str| match &Vec::from_iter(text.chars())[..] {
        all if all.len() <= 2 * SHOWN => text.to_owned(),
        all => {
            String::from_iter(all[..SHOWN].iter().chain(&['…']).chain(&all[all.len() - SHOWN..]))
        }
    };
    let Sampling { temperature, max_new_tokens, .. } = sampling;
    let request = format!("{name}, temperature {temperature}, up to {max_new_tokens} tokens");
    match answer {
        Err(status) => tracing::info!("{request}: failed: {}", status.message()),
        Ok(response) => {
            tracing::info!("{request}: {:?}", ends(&response.prompt_text));
            for completion in &response.completions {
                let reason = completion.trajectory.as_ref().map_or("", finish_reason);
                tracing::info!("{name}, reply ({reason}): {:?}", ends(&completion.text));
            }
        }
    }
}
