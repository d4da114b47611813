//! The recipes' JSON Schema, and docs/options.md, which is made from it.

use std::fs;

use serde_json::{Map, Value};

use super::{in_repository, shipped_recipes};
use crate::harness::*;

const INTRODUCTION: &str = "\
<!-- Made from the code. To bring it up to date: UPDATE_DOCS=1 scripts/test first_hour::options -->
# Options

Every key of a [recipe](recipes.md). `rollcage schema` prints the same as JSON Schema, and `envctl show TYPE` one type's
options. A command's flags are in its `--help`.
";
/// An option that this many types of environment have is listed once.
const SHARED_BY: usize = 5;

fn schema(workspace: &Workspace) -> String {
    workspace.rollcage("schema").succeeds().stdout()
}

fn keys(section: &Value) -> impl Iterator<Item = (&String, &Value)> {
    let all = section["properties"].as_object().into_iter().flatten();
    all.filter(|(name, _)| *name != "type")
}

fn meaning(key: &Value) -> &str {
    key["description"].as_str().unwrap_or_default().trim_end_matches('.')
}

fn default(key: &Value) -> String {
    match &key["default"] {
        Value::Null => String::new(),
        // Some are f32, whose digits as f64 are noise.
        Value::Number(x) if x.is_f64() => format!("`{:?}`", x.as_f64().unwrap() as f32),
        default => format!("`{}`", default.to_string().replace(',', ", ")),
    }
}

fn table<'a>(keys: impl Iterator<Item = (&'a String, &'a Value)>) -> String {
    let rows = String::from_iter(keys.map(|(name, key)| {
        assert!(!meaning(key).is_empty(), "`{name}` needs a comment that says what it means");
        format!("| `{name}` | {} | {} |\n", default(key), meaning(key).replace('|', "\\|"))
    }));
    if rows.is_empty() {
        rows
    } else {
        format!("\n| key | default | meaning |\n| --- | --- | --- |\n{rows}")
    }
}

fn sections(schema: &Value) -> String {
    let mut text = table(keys(schema).filter(|(_, key)| key["type"] == "integer"));
    for (name, section) in keys(schema).filter(|(_, key)| key["type"] != "integer") {
        let (suffix, keys) = match &name[..] {
            "envs" => (".NAME", String::new()),
            "phases" => (".NAME", table(keys(&section["additionalProperties"]))),
            _ => ("", table(keys(section))),
        };
        text += &format!("\n## `[{name}{suffix}]`\n\n{}.\n{keys}", meaning(section));
    }
    text
}

fn environments(schema: &Value) -> String {
    let all = schema["definitions"].as_object().unwrap();
    let types = Vec::from_iter(all.iter().filter(|(name, _)| *name != "typed"));
    let mut shared = Map::new();
    for (name, key) in types.iter().flat_map(|(_, kind)| keys(kind)) {
        let count =
            |key: &Value| types.iter().filter(|(_, kind)| kind["properties"][name] == *key).count();
        if count(key) >= SHARED_BY.max(shared.get(name).map_or(0, count) + 1) {
            shared.insert(name.clone(), key.clone());
        }
    }
    let mut text = format!(
        "\n### Shared options\n\nEach type has these, unless it says otherwise.\n{}",
        table(shared.iter())
    );
    for (name, kind) in types {
        text += &format!("\n### `{name}`\n\n{}.", meaning(kind));
        let (has, lacks): (Vec<_>, Vec<_>) =
            shared.keys().partition(|name| !kind["properties"][name].is_null());
        let list = |names: &[&String]| {
            Vec::from_iter(names.iter().map(|name| format!("`{name}`"))).join(", ")
        };
        text += &match lacks.len() {
            0 => "\n".into(),
            count if count < has.len() => format!(" It has no {}.\n", list(&lacks)),
            _ => format!(" Of the shared options it has only {}.\n", list(&has)),
        };
        text += &table(keys(kind).filter(|(name, key)| shared.get(*name) != Some(key)));
    }
    text
}

#[test]
fn the_option_reference_is_current() {
    let schema: Value = serde_json::from_str(&schema(&Workspace::new())).unwrap();
    let (path, page) = (
        in_repository("docs/options.md"),
        INTRODUCTION.to_owned() + &sections(&schema) + &environments(&schema),
    );
    if std::env::var_os("UPDATE_DOCS").is_some() {
        fs::write(&path, &page).unwrap();
    }
    assert!(
        fs::read_to_string(path).unwrap() == page,
        "docs/options.md is stale; see its first line"
    );
}

#[test]
fn a_validator_accepts_real_recipes_and_refuses_the_mistakes_that_rollcage_refuses() {
    let workspace = Workspace::new();
    workspace.rollcage("init").succeeds();
    assert_eq!(workspace.text("recipe.schema.json"), schema(&workspace));
    workspace.run("run", &["train.steps=1"]).succeeds();
    let model = "model.name = 'm'\n";
    workspace
        .write("outside.toml", &format!("{model}envs.math = {{ type = 'atropos', weight = 2 }}"));

    let mistakes = [
        "train.step = 1",
        "lora.rank = 0",
        "grpo.loss = 'dapo'",
        "model.device = 'tpu'",
        "phases.one.optimizer.schedule = 'wavy'",
        "envs.math.num_choices = 2",
        "envs.math.python_tool = 'yes'",
        "envs.mine.group_size = 2",
        "envs.mine = { type = 'code', group_size = 'many' }",
        "envs.math = { type = 'atropos', group_size = 2 }",
    ];
    let mut wrong = Vec::new();
    for (number, mistake) in mistakes.iter().enumerate() {
        wrong.push(format!("wrong-{number}.toml"));
        workspace.write(&wrong[number], &format!("{model}{mistake}"));
        let refusal = workspace.rollcage(&format!("eval {}", wrong[number])).fails_with(&[]);
        assert!(!refusal.stderr().contains("held-out"), "`{mistake}` was accepted");
    }
    let mut validator = std::process::Command::new("check-jsonschema");
    validator.args(["--schemafile", "recipe.schema.json", "--output-format", "json"]);
    validator.args(["recipe.toml", "run/recipe.toml", "outside.toml"]).args(shipped_recipes());
    let mut validator = workspace.launch(validator.args(&wrong));
    validator.exit();
    let report: Value = serde_json::from_str(&validator.stdout())
        .unwrap_or_else(|_| panic!("{}", validator.stderr()));
    let errors = report["errors"].as_array().unwrap().iter();
    let mut refused = Vec::from_iter(errors.map(|error| error["filename"].as_str().unwrap()));
    refused.dedup();
    assert!(refused == wrong && report["parse_errors"][0].is_null(), "{report:#}");
}
