//! Which of an environment's options bear on a held-out item's score.

use serde_json::{Map, Value};

use super::EnvironmentOptions;

/// These are about training, logs or load, or choose the items, which have a digest of their own.
const BESIDE_THE_SCORE: [&str; 36] = [
    "train_dataset",
    "eval_dataset",
    "eval_split",
    "max_eval_items",
    "columns",
    "decimal_comma",
    "shuffle",
    "epochs",
    "steps_per_eval",
    "group_size",
    "train_max_tokens",
    "max_prompt_tokens",
    "ensure_scores_are_not_same",
    "max_rest_epochs",
    "supervised",
    "weight",
    "min_batch_allocation",
    "kl_penalty_coef",
    "kl_discount_factor",
    "loss_weight",
    "num_rollouts_per_group_for_logging",
    "num_rollouts_to_keep",
    "data_dir_to_save_evals",
    "data_path_to_save_groups",
    "full_debug",
    "eval_all_rotations",
    "eval_handling",
    "eval_limit_ratio",
    "max_num_workers_per_node",
    "max_eval_workers",
    "max_retries",
    "retry_delay",
    "python",
    "processes",
    "max_episodes",
    "timeout_seconds",
];

/// These are about training in a type that has an `eval_temperature`. Any other evaluates with them too.
const ROLLOUT_SAMPLING: [&str; 3] = ["rollout_temperature", "rollout_top_k", "rollout_top_p"];

impl EnvironmentOptions {
    /// Those that say how a held-out item is asked and scored. Null is one that is not set.
    pub fn measuring(&self) -> Map<String, Value> {
        let samples_apart = self.names.contains(&"eval_temperature");
        let is_beside = |name: &str| {
            BESIDE_THE_SCORE.contains(&name) || samples_apart && ROLLOUT_SAMPLING.contains(&name)
        };
        let names = self.names.iter().filter(|name| !is_beside(name));
        names.map(|&name| (name.into(), self.resolved.get(name).cloned().into())).collect()
    }

    /// Of the code files that are text, or empty. An interpreter or a pickle differs between machines.
    pub(super) fn code_digest(&self) -> String {
        let texts = self.code_files().into_iter().filter_map(|file| rollcage_text::read(file).ok());
        let code = String::from_iter(texts);
        if code.is_empty() { code } else { rollcage_proto::weights::digest(code.as_bytes()) }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_rollouts_temperature_counts_only_where_evaluations_use_it() {
        for (kind, counts) in [("proof_search", true), ("math", false)] {
            let [cool, hot] = [0.5, 1.0].map(|temperature| {
                let options =
                    json!({"train_dataset": "builtin:easy", "rollout_temperature": temperature});
                EnvironmentOptions::parse(kind, &options).unwrap().measuring()
            });
            assert_eq!(cool != hot, counts, "{kind}");
        }
    }
}
