//! `rollcage status`.

use std::time::Duration;

use anyhow::{Result, anyhow};
use rollcage_proto::client::Server;
use rollcage_proto::rpc;
use rollcage_proto::v1::{Counts, StatusRequest};
use serde_json::json;

use crate::args;
use crate::terminal::Terminal;

pub(crate) async fn status(args: args::Server, terminal: &Terminal) -> Result<()> {
    let server = Server::new(&args.server)?.with_patience(Duration::ZERO);
    let status = rpc!(server, status, StatusRequest {})
        .await
        .map_err(|status| anyhow!("{}", status.message()))?;
    let counts = status.counts.unwrap_or_default();
    let Counts { accepted, queued, leased, trained, dropped, failed_tickets, .. } = counts;
    let committed_step = status.committed.map(|checkpoint| checkpoint.step());
    let list = |names: &[String]| if names.is_empty() { "none".into() } else { names.join(", ") };
    let lines = [
        ("waiting for", status.waiting_for.clone()),
        (
            "weights",
            status.head.as_ref().map_or("none".into(), |head| {
                format!("version {}, step {}", head.number, head.step)
            }),
        ),
        ("checkpoint", committed_step.map_or("none".into(), |step| format!("step {step}"))),
        (
            "groups",
            format!(
                "{accepted} accepted = {queued} queued + {leased} leased + {trained} trained + {dropped} dropped"
            ),
        ),
        (
            "dropped as",
            list(&Vec::from_iter(
                counts.dropped_by_reason.iter().map(|(why, count)| format!("{why} {count}")),
            )),
        ),
        ("failed", format!("{failed_tickets} tickets")),
        ("environments", list(&status.environments)),
        ("from Atropos", list(&status.atropos_environments)),
        ("hosts", list(&status.hosts)),
        ("workers", list(&status.workers)),
        (
            "frozen",
            list(&Vec::from_iter(
                status.frozen_workers.iter().map(|w| format!("{} at {}", w.pool, w.url)),
            )),
        ),
    ];
    let mut json = json!(counts);
    json["waiting_for"] = json!(status.waiting_for);
    json["head"] = json!(status.head);
    json["committed_step"] = json!(committed_step);
    json["environments"] = json!(status.environments);
    json["atropos_environments"] = json!(status.atropos_environments);
    json["hosts"] = json!(status.hosts);
    json["frozen_workers"] = json!(status.frozen_workers);
    json["workers"] = json!(status.workers);
    terminal.say(lines.map(|(label, value)| format!("{label:<13} {value}")).join("\n"), json);
    Ok(())
}
