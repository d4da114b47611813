//! `/scored_data` and `/scored_data_list`: the door for groups.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::response::Response;
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::sync::Semaphore;
use tokio::task::block_in_place;

use super::wire::{Received, Refusal, reply};
use super::{Atropos, Group, PATIENCE, lock, tokenizer_check};
use crate::Error;
use crate::ledger::{Arrival, Client, Key, Outlook, Payload};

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

fn arrival(outlook: &Outlook, group: &Group) -> Result<Arrival, String> {
    group.check()?;
    let source = client(outlook, group).map_or(ANONYMOUS, |client| &client.source);
    let (source, payload) = match &outlook.own {
        None => (source, Payload::Atropos(group.to_json())),
        Some(run) => {
            let source = run
                .source_for(source)
                .map_err(|problem| format!("`env_id` is not registered, and {problem}"))?;
            (
                &*source.name,
                Payload::own(group.to_own(source.temperature, run.limits)?, group.samples()),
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
        let key = match request.headers.get("idempotency-key") {
            Some(key) => Some(Key::from_sender(&String::from_utf8_lossy(key.as_bytes()))),
            // A write whose answer Redis never gave is tried again below.
            None if self.queue.is_shared() => Some(Key::for_retries(PATIENCE)),
            None => None,
        };
        let stored = async {
            let arrivals =
                self.arrivals(Received::read(&request.headers, body).await?, listed).await?;
            let count = arrivals.len();
            self.patiently(move |ledger| ledger.accept(&arrivals, key.as_ref())).await?;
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
    ) -> Result<Vec<Arrival>, Refusal> {
        let _room = PARSING.acquire().await;
        let groups = listed(compute(body.is_small(), || body.parse())?);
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
        let convert = |(index, group): (usize, &Group)| {
            let place = if groups.len() > 1 { format!("group {index}: ") } else { String::new() };
            arrival(&outlook, group).map_err(|problem| Error::Invalid(format!("{place}{problem}")))
        };
        let arrivals = compute(body.is_small(), || {
            groups.iter().enumerate().map(convert).collect::<Result<_, _>>()
        })?;
        for group in groups.iter().filter(|_| outlook.own.is_some()) {
            self.check_tokenizer(group, client(&outlook, group)).await?;
        }
        Ok(arrivals)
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
