//! The routes for registering, polling and pulling.

use std::sync::Arc;

use axum::Router;
use axum::extract::{FromRequest, Request, State};
use axum::response::Response;
use axum::routing::{get, post};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::wire::{Received, Refusal, reply, reply_bytes};
use super::{Atropos, lock, pushes};
use crate::Error;
use crate::atropos_format::{Float, Int};
use crate::ledger::{Admission, Client, Pulled, Puller};
use crate::planner::MAX_BATCH_SIZE;

type Api = State<Arc<Atropos>>;
type Reply = Result<Response, Refusal>;

pub(crate) fn router(api: Arc<Atropos>) -> Router {
    Router::new()
        .route("/", get(async || reply(json!({"message": "AtroposLib API"}))))
        .route("/register", post(register))
        .route("/info", get(info))
        .route("/wandb_info", get(wandb_info))
        .route("/register-env", post(register_env))
        .route("/disconnect-env", post(disconnect_env))
        .route("/scored_data", post(pushes::scored_data))
        .route("/scored_data_list", post(pushes::scored_data_list))
        .route("/batch", get(batch))
        .route("/status", get(status))
        .route("/status-env", get(status_env))
        .route("/latest_example", get(latest_example))
        .route("/reset_data", get(reset_data))
        .with_state(api)
}

struct Json<T>(T);

impl<S: Sync, T: DeserializeOwned> FromRequest<S> for Json<T> {
    type Rejection = Refusal;

    async fn from_request(request: Request, _: &S) -> Result<Self, Refusal> {
        let (request, body) = request.into_parts();
        Received::read(&request.headers, body).await?.parse().map(Self)
    }
}

fn size(field: &str, Int(value): Int) -> Result<u32, Error> {
    let size = u32::try_from(value).ok().filter(|size| (1..=MAX_BATCH_SIZE).contains(size));
    size.ok_or_else(|| Error::Invalid(format!("`{field}` must be from 1 to {MAX_BATCH_SIZE}")))
}

fn short(field: &str, text: String) -> Result<String, Error> {
    match text.len() {
        ..=4096 => Ok(text),
        _ => Err(Error::Invalid(format!("`{field}` is over 4,096 bytes"))),
    }
}

#[derive(Deserialize)]
struct TrainerRegistration {
    wandb_group: String,
    wandb_project: String,
    checkpoint_dir: String,
    batch_size: Int,
    max_token_len: Int,
    save_checkpoint_interval: Int,
    starting_step: Int,
    num_steps: Int,
}

async fn register(State(api): Api, Json(trainer): Json<TrainerRegistration>) -> Reply {
    let batch_size = size("batch_size", trainer.batch_size)?;
    let step = trainer.starting_step.0.try_into();
    let puller = Puller {
        wandb_group: short("wandb_group", trainer.wandb_group)?,
        wandb_project: short("wandb_project", trainer.wandb_project)?,
        checkpoint_dir: short("checkpoint_dir", trainer.checkpoint_dir)?,
        checkpoint_interval: trainer.save_checkpoint_interval.0,
        max_token_len: trainer.max_token_len.0,
        num_steps: trainer.num_steps.0,
        step: step.map_err(|_| Error::Invalid("`starting_step` must be 0 or more".into()))?,
        started: false,
    };
    let uuid: u64 = rand::random();
    api.patiently(move |ledger| {
        ledger.register_puller(batch_size, &puller, &format!("{uuid:016x}"))
    })
    .await?;
    Ok(reply(json!({"uuid": uuid})))
}

async fn info(State(api): Api) -> Response {
    let outlook = api.outlook(|_| true).await;
    let sizes =
        outlook.run.as_ref().map(|(batch_size, run)| (i64::from(*batch_size), run.max_token_len));
    let (batch_size, max_token_len) = sizes.unwrap_or((-1, -1));
    reply(json!({"batch_size": batch_size, "max_token_len": max_token_len}))
}

async fn wandb_info(State(api): Api) -> Response {
    let outlook = api.outlook(|_| true).await;
    let (group, project) =
        outlook.run.as_ref().map(|(_, run)| (&run.wandb_group, &run.wandb_project)).unzip();
    reply(json!({"group": group, "project": project}))
}

#[derive(Deserialize)]
struct EnvironmentRegistration {
    max_token_length: Int,
    group_size: Int,
    /// Null from an environment that was given no `wandb_name`.
    desired_name: Option<String>,
    weight: Float,
    min_batch_allocation: Option<Float>,
}

async fn register_env(State(api): Api, Json(environment): Json<EnvironmentRegistration>) -> Reply {
    let name =
        short("desired_name", environment.desired_name.unwrap_or_else(|| "environment".into()))?;
    let client = Client {
        name: name.clone(),
        group_size: size("group_size", environment.group_size)?,
        weight: environment.weight.0.clamp(-1e12, 1e12),
        min_batch_allocation: environment.min_batch_allocation.map_or(0.0, |share| share.0),
        max_token_length: environment.max_token_length.0,
        ..Default::default()
    };
    if !(0.0..=1.0).contains(&client.min_batch_allocation) {
        return Err(Error::Invalid("`min_batch_allocation` must be from 0 to 1".into()).into());
    }
    Ok(reply(match api.patiently(move |ledger| ledger.connect(&client)).await? {
        Admission::Early => json!({"status": "wait for trainer to start"}),
        Admission::Unwanted(why) => {
            api.warn(format!("the Atropos environment {name:?} is kept waiting"), &why);
            json!({"status": why})
        }
        Admission::Admitted { id, namesakes, run } => {
            tracing::info!("the Atropos environment {name:?} has connected, with env_id {id}");
            json!({
                "status": "success",
                "env_id": id,
                "wandb_name": format!("{name}_{namesakes}"),
                "checkpoint_dir": run.checkpoint_dir,
                "starting_step": run.step,
                "checkpoint_interval": run.checkpoint_interval,
                "num_steps": run.num_steps,
            })
        }
    }))
}

#[derive(Deserialize)]
struct Named {
    env_id: Int,
}

async fn disconnect_env(State(api): Api, Json(Named { env_id: Int(id) }): Json<Named>) -> Reply {
    Ok(reply(match api.patiently(move |ledger| ledger.disconnect(id as u64)).await? {
        true => json!({"status": "success"}),
        false => json!({"status": "failure", "error": format!("no environment has env_id {id}")}),
    }))
}

async fn status_env(State(api): Api, Json(Named { env_id: Int(id) }): Json<Named>) -> Response {
    let id = id as u64;
    let outlook = api.outlook(|outlook| !outlook.clients.contains_key(&id)).await;
    let known = outlook.clients.get(&id).map(|(_, throttle)| throttle);
    lock(&api.polled).extend(known.map(|_| id));
    reply(json!(known.unwrap_or(&outlook.stranger)))
}

async fn status(State(api): Api) -> Response {
    let outlook = api.outlook(|_| true).await;
    reply(
        json!({"current_step": outlook.stranger.current_step, "queue_size": outlook.queued_groups}),
    )
}

async fn batch(State(api): Api) -> Response {
    let awaited = match api.queue.apply(|ledger| ledger.pull()).await {
        Ok(Pulled::Batch(groups)) => {
            return reply_bytes([br#"{"batch":["#, &groups.join(&b',')[..], b"]}"].concat());
        }
        Ok(Pulled::Refused(why)) => {
            return reply(json!({"status": "error", "message": why, "batch": []}));
        }
        Ok(Pulled::Nothing(awaited, is_stall)) => is_stall.then_some(awaited),
        // The trainer gives up after a few errors, and waits out any number of nulls.
        Err(error) => Some(format!("the store ({error})")),
    };
    if let Some(awaited) = awaited {
        api.warn("no batch can be made".into(), &format!("waiting for {awaited}"));
    }
    reply(json!({"batch": null}))
}

async fn latest_example(State(api): Api) -> Reply {
    const FIELDS: [&str; 9] = [
        "tokens",
        "masks",
        "scores",
        "advantages",
        "ref_logprobs",
        "generation_params",
        "inference_logprobs",
        "messages",
        "images",
    ];
    let nothing = || reply(Value::from_iter(FIELDS.map(|field| (field, json!([])))));
    Ok(api.queue.apply(|ledger| ledger.latest_example()).await?.map_or_else(nothing, reply_bytes))
}

async fn reset_data(State(api): Api) -> Result<&'static str, Refusal> {
    api.queue.apply(|ledger| ledger.reset()).await?;
    Ok("Reset successful")
}
