//! `rollcage status`.

use std::time::Duration;

use anyhow::{Result, anyhow};
use rollcage_proto::client::Server;
use rollcage_proto::rpc;
use rollcage_proto::v1::{Counts, Flow, StatusRequest, StatusResponse};
use serde_json::json;

use crate::args;
use crate::terminal::Terminal;

/// A server that is paused takes the connection and never answers.
const DEADLINE: Duration = Duration::from_secs(5);

fn list(names: impl IntoIterator<Item = String>) -> String {
    names.into_iter().reduce(|all, name| format!("{all}, {name}")).unwrap_or("none".into())
}

fn overview(status: StatusResponse) -> String {
    let counts = status.counts.unwrap_or_default();
    let Counts { accepted, queued, leased, trained, dropped, failed_tickets, .. } = counts;
    let weights = status.head.map(|head| format!("version {}, step {}", head.number, head.step));
    let checkpoint = status.committed.map(|checkpoint| format!("step {}", checkpoint.step()));
    let findings = status.findings.into_iter().map(|finding| ("why", finding));
    let lines = [
        ("weights", list(weights)),
        ("checkpoint", list(checkpoint)),
        (
            "groups",
            format!(
                "{accepted} accepted = {queued} queued + {leased} leased + {trained} trained + {dropped} dropped"
            ),
        ),
        (
            "dropped as",
            list(counts.dropped_by_reason.iter().map(|(why, count)| format!("{why} {count}"))),
        ),
        ("failed", format!("{failed_tickets} tickets")),
        ("environments", list(status.environments)),
        ("from Atropos", list(status.atropos_environments)),
        ("hosts", list(status.hosts)),
        ("workers", list(status.workers)),
        (
            "frozen",
            list(
                status
                    .frozen_workers
                    .iter()
                    .map(|worker| format!("{} at {}", worker.pool, worker.url)),
            ),
        ),
    ];
    let lines = [("waiting for", status.waiting_for)].into_iter().chain(findings).chain(lines);
    Vec::from_iter(lines.map(|(label, value)| format!("{label:<13} {value}"))).join("\n")
}

fn table(flows: &[Flow]) -> String {
    let Some(width) = flows.iter().map(|flow| flow.environment.len().max(11)).max() else {
        return String::new();
    };
    let mut text = format!(
        "\n\n{:width$}  groups/s  in flight  waiting  flat  failed  of batch  sampling  scoring",
        "environment"
    );
    for flow in flows {
        text += &format!(
            "\n{:width$}  {:>8.2}  {:>9}  {:>7}  {:>3.0}%  {:>5.0}%  {:>7.0}%  {:>6.1} s  {:>5.1} s",
            flow.environment,
            flow.groups_per_second,
            flow.in_flight,
            flow.waiting,
            100.0 * flow.flat_share,
            100.0 * flow.failed_share,
            100.0 * flow.batch_share,
            flow.sampling_seconds,
            flow.scoring_seconds,
        );
        if !flow.last_error.is_empty() {
            text += &format!("\n  last error, on {}", flow.last_error);
        }
    }
    text
}

pub(crate) async fn status(args: args::Server, terminal: &Terminal) -> Result<()> {
    let server = Server::new(&args.server)?.with_patience(Duration::ZERO).with_deadline(DEADLINE);
    let status = rpc!(server, status, StatusRequest {})
        .await
        .map_err(|status| anyhow!("{}", status.message()))?;
    let mut json = json!(status.counts.clone().unwrap_or_default());
    json["waiting_for"] = json!(status.waiting_for);
    json["findings"] = json!(status.findings);
    json["flows"] = json!(status.flows);
    json["head"] = json!(status.head);
    json["committed_step"] = json!(status.committed.as_ref().map(|checkpoint| checkpoint.step()));
    json["environments"] = json!(status.environments);
    json["atropos_environments"] = json!(status.atropos_environments);
    json["hosts"] = json!(status.hosts);
    json["frozen_workers"] = json!(status.frozen_workers);
    json["workers"] = json!(status.workers);
    let flows = table(&status.flows);
    terminal.say(overview(status) + &flows, json);
    Ok(())
}
