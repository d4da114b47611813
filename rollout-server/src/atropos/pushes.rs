//! `/scored_data` and `/scored_data_list`: the door for groups.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::response::Response;
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::sync::Semaphore;
use tokio::task::block_in_place;

use super::wire::{Received, Refusal, reply};
use super::{Atropos, lock, tokenizer_check};
use crate::Error;
use crate::atropos_format::{Group, Temperature};
use crate::ledger::{Arrival, Client, Outlook, Payload};

/// The inbox of groups that name no registered environment.
const ANONYMOUS: &str = "#anonymous";
/// Bounds the memory that decompressed bodies take.
static PARSING: Semaphore = Semaphore::const_new(4);

pub(super) async fn scored_data(
    State(api): State<Arc<Atropos>>,
    request: Request,
) -> Result<Response, Refusal> {
    api.push(request, |group| vec![group]).await?;
    Ok(reply(json!({"status": "received"})))
}

pub(super) async fn scored_data_list(
    State(api): State<Arc<Atropos>>,
    request: Request,
) -> Result<Response, Refusal> {
    let groups = api.push(request, |groups| groups).await?;
    Ok(reply(json!({"status": "received", "groups_processed": groups})))
}

fn client<'a>(outlook: &'a Outlook, group: &Group) -> Option<&'a Client> {
    outlook.clients.get(&group.env_id?.0.try_into().ok()?).map(|(client, _)| client)
}

/// For a group that has passed its check.
fn arrival(outlook: &Outlook, group: &Group, temperature: Temperature) -> Result<Arrival, String> {
    let source = client(outlook, group).map_or(ANONYMOUS, |client| &client.source);
    let (source, payload) = match &outlook.own {
        None => (source, Payload::Atropos(group.to_json())),
        Some(run) => {
            let source = run
                .source_for(source)
                .map_err(|problem| format!("`env_id` is not registered, and {problem}"))?;
            (
                &*source.name,
                Payload::own(
                    group.to_own(temperature, source.temperature, run.limits)?,
                    group.samples(),
                ),
            )
        }
    };
    Ok(Arrival { source: source.into(), sequences: group.sequences(), payload, weights_step: None })
}

/// Hands the thread over to other tasks first, unless the work is over at once.
fn compute<T>(is_small: bool, work: impl FnOnce() -> T) -> T {
    if is_small { work() } else { block_in_place(work) }
}

impl Atropos {
    async fn push<T: DeserializeOwned>(
        &self,
        request: Request,
        listed: fn(T) -> Vec<Group>,
    ) -> Result<usize, Refusal> {
        let (request, body) = request.into_parts();
        let key = request.headers.get("idempotency-key").filter(|key| !key.is_empty());
        let key = key.map(|key| String::from_utf8_lossy(key.as_bytes()).into_owned());
        let stored = async {
            let (arrivals, digest) =
                self.arrivals(Received::read(&request.headers, body).await?, listed).await?;
            let count = arrivals.len();
            match key {
                Some(key) => {
                    self.patiently(move |ledger| ledger.accept_once(&arrivals, &key)).await?;
                }
                None => self.store_unless_repeated(&digest, arrivals).await?,
            }
            Ok(count)
        };
        stored.await.inspect_err(|refusal: &Refusal| {
            self.warn("a group was refused".into(), &refusal.message)
        })
    }

    async fn arrivals<T: DeserializeOwned>(
        &self,
        body: Received,
        listed: fn(T) -> Vec<Group>,
    ) -> Result<(Vec<Arrival>, String), Refusal> {
        let _room = PARSING.acquire().await;
        let (parsed, digest) = compute(body.is_small(), || body.parse_with_digest())?;
        let groups = listed(parsed);
        let is_unknown = |outlook: &Outlook, group: &Group| {
            group.env_id.is_some() && client(outlook, group).is_none()
        };
        // The door needs only what never changes during a run, so any outlook that has it will do.
        let known = self.recent_outlook(|_| Default::default()).unwrap_or_else(|stale| stale);
        let outlook = match known.own.is_some()
            && !groups.iter().any(|group| is_unknown(&known, group))
        {
            true => known,
            false => {
                self.outlook(|outlook| groups.iter().any(|group| is_unknown(outlook, group))).await
            }
        };
        let mut arrivals = Vec::new();
        for (index, group) in groups.iter().enumerate() {
            let place = if groups.len() > 1 { format!("group {index}: ") } else { String::new() };
            let invalid = |problem| Error::Invalid(format!("{place}{problem}"));
            group.check().map_err(invalid)?;
            let temperature = self.temperature(&outlook, group).await;
            arrivals.push(
                compute(body.is_small(), || arrival(&outlook, group, temperature))
                    .map_err(invalid)?,
            );
            if outlook.own.is_some() {
                self.check_tokenizer(group, client(&outlook, group)).await?;
            }
        }
        Ok((arrivals, digest))
    }

    async fn temperature(&self, outlook: &Outlook, group: &Group) -> Temperature {
        let source = client(outlook, group).map_or(ANONYMOUS, |client| &client.name);
        let marks = if outlook.own.is_some() { group.marks() } else { Vec::new() };
        let mut recalled = None;
        if !marks.is_empty() {
            let workers = self.queue.apply(|ledger| ledger.workers()).await.unwrap_or_default();
            recalled = self.temperatures.recall(&workers, source, marks).await;
        }
        Temperature { recalled, of_earlier_groups: self.temperatures.latest(source) }
    }

    async fn check_tokenizer(&self, group: &Group, client: Option<&Client>) -> Result<(), Error> {
        if client.is_some_and(|client| lock(&self.verified).contains(&client.id)) {
            return Ok(());
        }
        let Some((ids, texts)) = group.spelling() else { return Ok(()) };
        let workers = self.queue.apply(|ledger| ledger.workers()).await.unwrap_or_default();
        match tokenizer_check::agrees(&workers, ids, &texts).await {
            Some(true) => lock(&self.verified).extend(client.map(|client| client.id)),
            Some(false) => {
                return Err(Error::Invalid(
                    "`tokens` do not spell `messages` in this model's vocabulary; set \
                     --env.tokenizer_name to the model being trained"
                        .into(),
                ));
            }
            None => {}
        }
        Ok(())
    }
}
