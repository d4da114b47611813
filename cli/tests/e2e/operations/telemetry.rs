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

/// It writes to `spans.jsonl`.
fn receiver(workspace: &Workspace) -> Process {
    let script = format!("{ROOT}/tests/operations/otlp_receiver.py");
    workspace.launch(Command::new("otlp-python").args([&script, "spans.jsonl"]))
}

#[test]
fn one_trace_follows_each_group_to_its_step_and_every_role_has_metrics() {
    let workspace = Workspace::new();
    let mut receiver = receiver(&workspace);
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
                found.remove("3 rollcage-rollout-server rollcage.v1.Rollout/LocateWeights");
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
}

#[test]
fn every_protocol_works_with_no_scheme_and_a_mistake_stops_nothing() {
    let workspace = Workspace::new();
    let mut receiver = receiver(&workspace);
    let [http, grpc] = ["HTTP at http://", "gRPC at http://"].map(|marker| receiver.says(marker));
    // Serves one traced request, and gives the log.
    let serve = |name: &str, settings: &[(&str, &str)]| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_rollcage"));
        command.args(words(&format!("rollout-server {ANY_PORTS}"))).env("OTEL_SERVICE_NAME", name);
        command
            .envs(settings.iter().map(|(key, value)| (format!("OTEL_EXPORTER_OTLP_{key}"), value)));
        let mut server = workspace.launch(&mut command);
        let parent = format!("00-{}-{}-01", "1".repeat(32), "2".repeat(16));
        Http::of(&mut server).send("GET", "/info", &[("traceparent", &parent)], b"");
        server.signal("TERM");
        server.succeeds().stderr()
    };
    let has_arrived = |name: &str| {
        let spans = workspace.rows("spans.jsonl");
        spans.iter().any(|span| span["service"] == name && span["trace"] == "1".repeat(32))
    };
    let path = format!("{http}/v1/traces");
    for (name, settings) in [
        ("bare", &[("ENDPOINT", &http[..])][..]),
        ("json", &[("TRACES_ENDPOINT", &path), ("PROTOCOL", "HTTP/JSON")]),
        ("grpc", &[("ENDPOINT", &grpc), ("PROTOCOL", "grpc"), ("INSECURE", "true")]),
    ] {
        let log = serve(name, settings);
        assert!(has_arrived(name) && !log.contains("WARN"), "{name}: {log}");
    }
    assert_eq!(receiver.stdout().matches("received application/json").count(), 1);

    let log = serve("unknown", &[("ENDPOINT", &http), ("PROTOCOL", "zipkin")]);
    assert!(has_arrived("unknown") && log.contains("not `zipkin`"), "{log}");
    assert!(serve("malformed", &[("ENDPOINT", "http://a b")]).contains("traces are off"));
    let log = serve("tls", &[("ENDPOINT", &grpc), ("PROTOCOL", "grpc")]);
    assert!(!has_arrived("tls") && log.contains("begin it with http://"), "{log}");
}
