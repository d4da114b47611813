//! Keeps the files that a registration names within the folders that the host was given.

use std::path::{Component, Path, PathBuf};

use serde_json::Value;

use crate::bridge;

/// The options, at any depth, whose values a host reads or writes as files.
const FILE_OPTIONS: [&str; 8] = [
    "judge",
    "train_dataset",
    "eval_dataset",
    "path",
    "read_only",
    "virtualenv",
    "data_dir_to_save_evals",
    "data_path_to_save_groups",
];

/// With no `roots`, any file may be named.
pub(super) fn check(options: &Value, roots: &[PathBuf]) -> Result<(), String> {
    if roots.is_empty() { Ok(()) } else { check_option("", options, roots) }
}

fn check_option(name: &str, value: &Value, roots: &[PathBuf]) -> Result<(), String> {
    match value {
        Value::Object(all) => {
            all.iter().try_for_each(|(name, value)| check_option(name, value, roots))
        }
        Value::Array(all) => all.iter().try_for_each(|value| check_option(name, value, roots)),
        Value::String(text) => match file_named(name, text) {
            Some(path) if !is_within(path, roots) => {
                Err(format!("{name}: {text} is outside this host's --data-root"))
            }
            _ => Ok(()),
        },
        _ => Ok(()),
    }
}

fn file_named<'a>(option: &str, value: &'a str) -> Option<&'a Path> {
    let path = Path::new(value);
    match option {
        "train_dataset" | "eval_dataset"
            if value.starts_with("hf://") || value.starts_with("builtin:") =>
        {
            None
        }
        // A pool's name, unless this host can read it.
        "judge" if !path.exists() => None,
        "reward_funcs" | "function" => bridge::file_of(value),
        // A virtualenv's interpreter is a link to the system's, so its folder counts.
        "python" => path.parent().filter(|folder| !folder.as_os_str().is_empty()),
        _ => FILE_OPTIONS.contains(&option).then_some(path),
    }
}

/// A pattern, or a file that does not exist yet, is judged by the nearest part of it that does.
fn is_within(path: &Path, roots: &[PathBuf]) -> bool {
    let whole = std::path::absolute(path).unwrap_or_default();
    let real = whole.ancestors().find_map(|part| part.canonicalize().ok()).unwrap_or_default();
    !path.components().any(|part| part == Component::ParentDir)
        && roots.iter().any(|root| root.canonicalize().is_ok_and(|root| real.starts_with(root)))
}

#[cfg(all(test, unix))]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn no_option_leaves_the_roots_by_a_link_a_pattern_or_a_parent() {
        let folder = tempfile::tempdir().unwrap();
        let at = |name: &str| folder.path().join(name);
        ["data", "data-private"].iter().for_each(|name| std::fs::create_dir(at(name)).unwrap());
        std::os::unix::fs::symlink(at("data-private"), at("data/link")).unwrap();
        let allows = |options| check(&options, &[at("data")]).is_ok();
        for (path, is_allowed) in [
            ("data", true),
            ("data/new/*.jsonl", true),
            ("data-private", false),
            ("data*/x.jsonl", false),
            ("data/link/x.jsonl", false),
            ("data/new/../../data-private", false),
        ] {
            let nested = json!({"rewards": [{"read_only": [at(path)]}]});
            for options in [
                json!({"eval_dataset": at(path)}),
                json!({"sources": [{"path": at(path)}]}),
                json!({"reward_funcs": ["trl.rewards:think_format_reward", format!("{}/r.py:f(x=':')", at(path).display())]}),
                json!({"function": format!("{}/a.py:play", at(path).display()), "python": "python3"}),
                json!({"python": at(path).join("bin/python")}),
                nested,
            ] {
                assert_eq!(allows(options), is_allowed, "{path}");
            }
        }
        assert!(allows(
            json!({"train_dataset": "hf://datasets/a/b", "system_prompt": "/no_think"})
        ));
        assert!(check(&json!({"train_dataset": at("data-private")}), &[]).is_ok());
    }
}
