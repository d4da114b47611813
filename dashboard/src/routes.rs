//! The page's files, and the JSON that it asks for. That JSON is no promise to other programs.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Query, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::get;
use axum::{Json, Router, middleware};
use rollcage_proto::client::Server;
use rollcage_proto::rpc;
use rollcage_proto::v1::{EnvironmentStatus, ListEnvironmentsRequest, StatusRequest};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::groups::Search;
use crate::plot::Layout;
use crate::runs::{Run, Runs};
use crate::{Error, audience};

const MAX_LINES: usize = 32;
const SERVER_DEADLINE: Duration = Duration::from_secs(3);
/// Samples are shown as text. Were one ever taken for markup, it could still run and fetch nothing.
const POLICY: &str =
    "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

macro_rules! files {
    ($($kind:literal: [$($name:literal),*]),*) => {
        [$($(($name, $kind, include_str!(concat!("../web/", $name)))),*),*]
    };
}

const FILES: &[(&str, &str, &str)] = &files! {
    "text/html": ["index.html"],
    "text/css": ["page.css", "overview.css", "groups.css"],
    "image/svg+xml": ["icon.svg"],
    "text/javascript": [
        "address.js", "api.js", "app.js", "chart.js", "colors.js", "curves.js", "dom.js", "format.js",
        "group.js", "groups.js", "item.js", "overview.js", "panels.js", "queue.js", "recipe.js"
    ]
};

/// The pages under `/dashboard/`. Each of `runs` is a run folder or a folder of them, and may appear
/// later. With `server`, they also show its roles and its queue.
pub fn pages(runs: Vec<PathBuf>, server: Option<Server>) -> Router {
    let server = server.map(|server| server.with_patience(Duration::ZERO));
    let mut router = Router::new()
        .route("/dashboard", get(async || Redirect::temporary("dashboard/")))
        .route("/dashboard/api/runs", get(list))
        .route("/dashboard/api/run", get(summary))
        .route("/dashboard/api/chart", get(chart))
        .route("/dashboard/api/groups", get(groups))
        .route("/dashboard/api/queue", get(move || queue(server.clone())));
    for &(name, kind, text) in FILES {
        let file = ([(header::CONTENT_TYPE, format!("{kind}; charset=utf-8"))], text);
        let path = format!("/dashboard/{}", name.trim_end_matches("index.html"));
        router = router.route(&path, get(move || std::future::ready(file.clone())));
    }
    router.route_layer(middleware::map_response(guard)).with_state(Arc::new(Runs::new(runs)))
}

async fn guard(mut response: Response) -> Response {
    audience::note_request();
    let headers = [
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    response
        .headers_mut()
        .extend(headers.map(|(name, text)| (name, HeaderValue::from_static(text))));
    response
}

/// Files are read off the threads that serve the queue.
async fn answer<T: Serialize + Send + 'static>(
    read: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Response {
    match tokio::task::spawn_blocking(read).await {
        Ok(Ok(found)) => Json(found).into_response(),
        Ok(Err(error)) => {
            let status = match error {
                Error::NoRun(_) => StatusCode::NOT_FOUND,
                Error::Chart(_) => StatusCode::BAD_REQUEST,
                _ => StatusCode::INTERNAL_SERVER_ERROR,
            };
            (status, error.to_string()).into_response()
        }
        Err(_) => StatusCode::SERVICE_UNAVAILABLE.into_response(),
    }
}

#[derive(Deserialize)]
struct Named {
    run: String,
}

async fn list(State(runs): State<Arc<Runs>>) -> Response {
    answer(move || Ok(runs.list())).await
}

async fn summary(State(runs): State<Arc<Runs>>, Query(named): Query<Named>) -> Response {
    answer(move || runs.look(&named.run, Run::summary)).await
}

async fn groups(
    State(runs): State<Arc<Runs>>,
    Query(named): Query<Named>,
    Query(search): Query<Search>,
) -> Response {
    answer(move || search.page(&runs.folder(&named.run)?)).await
}

#[derive(Deserialize)]
struct Lines {
    /// JSON: a run, a metric and a colour for each.
    lines: String,
}

async fn chart(
    State(runs): State<Arc<Runs>>,
    Query(Lines { lines }): Query<Lines>,
    Query(layout): Query<Layout>,
) -> Response {
    answer(move || {
        let wanted: Vec<(String, String, [u8; 3])> =
            serde_json::from_str(&lines).map_err(|error| Error::Chart(error.to_string()))?;
        let lines = wanted.iter().take(MAX_LINES).map(|(run, metric, color)| {
            runs.look(run, |run| {
                layout.line(run.history.series(metric), run.history.errors(metric), *color)
            })
        });
        layout.draw(lines.collect::<Result<_, _>>()?)
    })
    .await
}

async fn queue(server: Option<Server>) -> Json<Value> {
    let Some(server) = server else { return Json(Value::Null) };
    let asking = async {
        tokio::try_join!(
            rpc!(server, status, StatusRequest {}),
            rpc!(server, list_environments, ListEnvironmentsRequest {})
        )
    };
    let environment = |status: &EnvironmentStatus| {
        let state = status.state().as_str_name().trim_start_matches("STATE_").to_lowercase();
        json!({"name": status.name(), "state": state, "problem": status.problem})
    };
    Json(match tokio::time::timeout(SERVER_DEADLINE, asking).await {
        Ok(Ok((status, listed))) => {
            let environments = Value::from_iter(listed.environments.iter().map(environment));
            json!({"status": status, "environments": environments})
        }
        Ok(Err(status)) => json!({"problem": status.message()}),
        Err(_) => json!({"problem": "the rollout server is slow to answer"}),
    })
}
