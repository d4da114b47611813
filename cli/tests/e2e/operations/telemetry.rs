//! Traces, metrics and JSON logs from four processes, read by other people's programs.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::process::Command;

use serde_json::Value;

use super::fixtures::*;
use crate::harness::*;
use crate::services::{Http, free_port};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

/// The names in `text`, after promtool has accepted it.
fn linted(workspace: &Workspace, text: &str) -> Vec<String> {
    workspace.write("metrics.txt", text);
    let input = File::open(workspace.path("metrics.txt")).unwrap();
    workspace.launch(Command::new("promtool").args(["check", "metrics"]).stdin(input)).succeeds();
    text.lines()
        .filter_map(|line| Some(line.strip_prefix("# TYPE ")?.split_once(' ')?.0.into()))
        .collect()
}

/// A span and all below it, each as `depth service name`.
fn tree(spans: &[Value], span: &Value, depth: usize) -> BTreeSet<String> {
    let children = spans
        .iter()
        .filter(|child| child["parent"] == span["id"] && child["trace"] == span["trace"]);
    let own =
        format!("{depth} {} {}", span["service"].as_str().unwrap(), span["name"].as_str().unwrap());
    children.flat_map(|child| tree(spans, child, depth + 1)).chain([own]).collect()
}

#[test]
fn one_trace_follows_each_group_to_its_step_and_every_role_has_metrics() {
    let workspace = Workspace::new();
    let mut receiver = workspace.launch(
        Command::new("otlp-python")
            .arg(format!("{ROOT}/tests/operations/otlp_receiver.py"))
            .arg("spans.jsonl"),
    );
    let [over_http, over_grpc] =
        ["HTTP at ", "gRPC at "].map(|marker| url_after(&mut receiver, marker));
    let start = |line: String, more: &[(&str, &str)]| {
        let common =
            [("OTEL_EXPORTER_OTLP_ENDPOINT", &over_http[..]), ("ROLLCAGE_LOG_FORMAT", "json")];
        workspace.start_with(&words(&line), &[&common, more].concat())
    };
    let mut server = start(format!("rollout-server {ANY_PORTS}"), &[]);
    let join = format!("--server {}", url_after(&mut server, "gRPC at "));
    let worker = start(
        format!("inference-worker {ANY_PORTS} {join} --model {}", tiny_model("qwen3")),
        &[("OTEL_EXPORTER_OTLP_ENDPOINT", &over_grpc), ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")],
    );
    let host =
        start(format!("env-host --http {ANY_PORT} {join}"), &[("OTEL_SERVICE_NAME", "my-host")]);
    let mut trainer = start(
        format!("trainer tiny.toml --out run --set train.steps=9999 --http {ANY_PORT} {join}"),
        &[],
    );
    trainer.says("step    5/");

    let mut roles = [trainer, host, worker, server];
    let ports = roles.each_mut().map(|role| Http(url_after(role, "HTTP at ")));
    let texts = ports.each_ref().map(|port| port.send("GET", "/metrics", &[], b"").1);
    let served = BTreeSet::from_iter(texts.iter().flat_map(|text| linted(&workspace, text)));
    let manual = fs::read_to_string(format!("{ROOT}/docs/observability.md")).unwrap();
    let documented =
        manual.split('`').filter(|word| word.starts_with("rollcage_") && !word.contains('='));
    assert_eq!(served, documented.map(str::to_owned).collect());
    assert!(metric(&ports[0], "rollcage_trainer_step") >= 5.0);
    assert!(
        metric(&ports[1], "rollcage_host_rollouts_total{environment=\"judge\",outcome=\"scored\"}")
            >= 5.0
    );
    assert!(metric(&ports[2], "rollcage_worker_tokens_total{kind=\"completion\"}") >= 80.0);
    assert!(metric(&ports[3], "rollcage_committed_step") >= 4.0);
    for role in &mut roles {
        role.signal("TERM");
        role.exit();
        let lines = json_lines(&role.stderr());
        assert!(
            lines.iter().all(|line| ["timestamp", "level", "message"]
                .iter()
                .all(|key| line[key].is_string()))
        );
        assert!(lines.len() >= 2 && lines.iter().all(|line| line["level"] == "INFO"), "{lines:?}");
    }

    let spans = workspace.rows("spans.jsonl");
    let find =
        |is_wanted: &dyn Fn(&Value) -> bool| spans.iter().find(|span| is_wanted(span)).unwrap();
    let mut groups = 0;
    for batch in &workspace.rows("run/batches.jsonl")[..5] {
        let step = find(&|span| {
            span["name"] == "step"
                && span["attributes"]["step"].to_string().trim_matches('"').parse().ok()
                    == batch["step"].as_u64()
        });
        for (environment, numbers) in batch["groups"].as_object().unwrap() {
            for number in numbers.as_array().unwrap() {
                let root = find(&|span| {
                    let is = |key: &str, value: Value| span["attributes"][key] == value;
                    is("environment", environment[..].into())
                        && is("number", number.clone())
                        && is("is_evaluation", false.into())
                });
                let mut expected = BTreeSet::from([
                    "0 my-host rollout",
                    "1 my-host sample",
                    "2 rollcage-inference-worker rollcage.v1.Inference/Generate",
                    "1 rollcage-rollout-server rollcage.v1.Rollout/Push",
                    "2 rollcage-trainer leased",
                ]);
                expected.extend((environment == "judge").then_some("1 my-host score"));
                let mut found = tree(&spans, root, 0);
                // A request that reaches the worker ahead of its weights fetches them itself.
                found.remove("3 rollcage-rollout-server rollcage.v1.Rollout/GetWeights");
                assert_eq!(found, expected.into_iter().map(str::to_owned).collect());
                let leased =
                    find(&|span| span["name"] == "leased" && span["trace"] == root["trace"]);
                assert_eq!(leased["links"], Value::from([step["id"].clone()]));
                assert!(step["links"].as_array().unwrap().contains(&leased["id"]));
                groups += 1;
            }
        }
    }
    println!("{groups} groups traced in {} spans; {} metrics", spans.len(), served.len());
    assert!(groups >= 10);
}

#[test]
fn a_collector_that_is_away_costs_a_warning_and_changes_nothing() {
    let workspace = Workspace::new();
    let endpoint = format!("http://127.0.0.1:{}", free_port());
    let variables =
        [("OTEL_EXPORTER_OTLP_ENDPOINT", &endpoint[..]), ("OTEL_BSP_SCHEDULE_DELAY", "10")];
    let traced = workspace.start_with(&words("run tiny.toml --out traced"), &variables).succeeds();
    assert_eq!(traced.stderr().matches("traces are being lost").count(), 1);
    workspace.run("plain", &[]).succeeds();
    assert_eq!(workspace.outcome("traced"), workspace.outcome("plain"));
    let unknown = [variables[0], ("OTEL_EXPORTER_OTLP_PROTOCOL", "zipkin")];
    workspace.start_with(&words("run tiny.toml"), &unknown).fails_with(&["http/protobuf or grpc"]);
}
