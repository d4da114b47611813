//! The log of who changed which environment.

use std::collections::BTreeSet;

use rollcage_proto::v1::Environment;
use rollcage_transport::caller::Caller;
use serde_json::{Map, Value};
use tonic::Request;

pub(crate) fn caller<T>(request: &Request<T>) -> String {
    request.extensions().get::<Caller>().cloned().unwrap_or_default().to_string()
}

pub(crate) fn describe<T>(request: &Request<T>, deed: &str, name: &str) -> String {
    format!("{} {deed} `{:.64}`", caller(request), name.escape_debug().to_string())
}

fn options(environment: &Environment) -> Map<String, Value> {
    let mut options: Map<_, _> =
        serde_json::from_str(&environment.options_json).unwrap_or_default();
    options.insert("type".into(), environment.kind.as_str().into());
    options
}

pub(crate) fn log_registration(caller: &str, before: Option<&Environment>, now: &Environment) {
    let name = &now.name;
    let Some(before) = before else {
        return tracing::info!(
            "{caller} registered `{name}`, of type {:.64}",
            now.kind.escape_debug().to_string()
        );
    };
    let [before, now] = [before, now].map(options);
    let keys = BTreeSet::from_iter(before.keys().chain(now.keys()));
    let changes = keys.into_iter().filter(|key| before.get(*key) != now.get(*key)).map(|key| {
        let [old, new] =
            [&before, &now].map(|all| all.get(key).map_or("unset".into(), Value::to_string));
        format!("{} from {old:.100} to {new:.100}", key.escape_debug())
    });
    match Vec::from_iter(changes).join(", ") {
        changes if changes.is_empty() => tracing::info!("{caller} registered `{name}` again"),
        changes => tracing::info!("{caller} registered `{name}`, changing {changes:.2000}"),
    }
}
