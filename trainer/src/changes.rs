//! What has changed in a run's settings and data, by its recipe or by `envctl`.

use std::collections::BTreeSet;

use rollcage_proto::OUTSIDE_KIND;
use rollcage_proto::v1::EnvironmentStatus;
use rollcage_proto::v1::environment_status::State;
use serde::Serialize;
use serde_json::{Map, Value};

/// Null is a key that is not set.
#[derive(Debug, PartialEq, Serialize)]
pub(crate) struct Change {
    key: String,
    from: Value,
    to: Value,
}

/// The `recipe` with the environments that are `listed` as its `envs`, and their digests as `data`.
/// One that is still loading has the digest that it had `before`.
pub(crate) fn settings(recipe: &Value, listed: &[EnvironmentStatus], before: &Value) -> Value {
    let (mut envs, mut data) = (Map::new(), Map::new());
    for status in listed {
        let Some(environment) = &status.environment else { continue };
        let name = &environment.name;
        if environment.kind == OUTSIDE_KIND {
            envs.insert(name.clone(), recipe["envs"][name].clone());
            continue;
        }
        let mut options: Map<_, _> =
            serde_json::from_str(&environment.options_json).unwrap_or_default();
        options.insert("type".into(), environment.kind.as_str().into());
        if status.state() == State::Paused {
            options.insert("paused".into(), true.into());
        }
        envs.insert(name.clone(), options.into());
        let digest = Some(&status.data_digest[..]).filter(|digest| !digest.is_empty());
        data.insert(name.clone(), digest.map_or_else(|| before["data"][name].clone(), Value::from));
    }
    let mut settings = recipe.clone();
    settings["envs"] = envs.into();
    settings["data"] = data.into();
    settings
}

pub(crate) fn between(before: &Value, after: &Value) -> Vec<Change> {
    let mut changes = Vec::new();
    compare("", before, after, &mut changes);
    changes
}

fn compare(key: &str, from: &Value, to: &Value, changes: &mut Vec<Change>) {
    if from == to {
        return;
    }
    // An environment that comes or goes is one change, and each one's data is another.
    let is_opened = key == "data" || (from.is_object() && to.is_object());
    if !is_opened {
        return changes.push(Change { key: key.into(), from: from.clone(), to: to.clone() });
    }
    let names = [from, to].into_iter().filter_map(Value::as_object).flat_map(Map::keys);
    for name in BTreeSet::from_iter(names) {
        let inner = if key.is_empty() { name.clone() } else { format!("{key}.{name}") };
        compare(&inner, &from[name], &to[name], changes);
    }
}
