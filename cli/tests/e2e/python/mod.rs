//! Users' Python: reward functions, agents and whole libraries.

mod agents;
mod libraries;
mod rewards;

use crate::harness::*;

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/agents");

/// Replaces `tiny.toml`. Each environment is a name and its own lines, after those that are `shared`.
fn write_recipe(workspace: &Workspace, model: &str, shared: &str, environments: &[(&str, &str)]) {
    let mut recipe = format!(
        "model.name = {model:?}
        train = {{ steps = 2, batch_size = {}, max_staleness = 0 }}
        optimizer.learning_rate = 1e-3\n",
        8 * environments.len()
    );
    for (name, own) in environments {
        recipe += &format!(
            "[envs.{name}]
            group_size = 4
            train_max_tokens = 8
            eval_max_tokens = 8
            num_rollouts_per_group_for_logging = -1
            {shared}
            {own}\n"
        );
    }
    workspace.write("tiny.toml", &recipe);
}
