//! `envctl register`: adds an environment, or changes one while it runs.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use clap::builder::BoolishValueParser;
use rollcage_envs::{EnvironmentOptions, HeldOut};
use rollcage_proto::OUTSIDE_KIND;
use rollcage_proto::client::Server;
use rollcage_proto::v1::environment_status::State;
use rollcage_proto::v1::{Environment, EnvironmentStatus};
use rollcage_transport::client::Backoff;
use serde_json::{Map, Value, json};

use super::Choice;
use super::cluster::{Registry, describe};
use crate::commands::serve::until_signal;
use crate::hosting::host_here;
use crate::terminal::Terminal;
use crate::{args, recipe};

/// Hosts look for news every second.
const WAIT_FOR_A_HOST: Duration = Duration::from_secs(15);

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    choice: Choice,
    /// Give every option that --set does not name its default again
    #[arg(long)]
    replace: bool,
    /// Host it in this process, until Ctrl-C
    #[arg(long, env = "ROLLCAGE_RUN", value_parser = BoolishValueParser::new())]
    run: bool,
    #[command(flatten)]
    server: args::Server,
}

pub(super) async fn register(args: Args, terminal: &Terminal) -> Result<()> {
    let (name, registry) = (&args.choice.name, Registry::at(&args.server)?);
    let before = registry.all().await?.into_iter().find(|status| status.name() == name);
    let before =
        before.and_then(|status| status.environment).filter(|before| before.kind != OUTSIDE_KIND);
    let options = wanted_options(&args, before.as_ref())?;
    if args.run {
        // Any seed and context will do to find a fault in the data.
        options.inspect(0, u32::MAX, &HeldOut::default())?;
    }
    let wanted = options.registration(name);
    registry.set(name, Some(wanted.clone())).await?;
    let confirming = async {
        match outcome(&registry, name, args.run).await? {
            Ok(status) if status.environment.as_ref() == Some(&wanted) => {
                show(&status, before.as_ref(), &wanted, terminal)
            }
            Ok(_) => bail!(
                "`{name}` was changed by someone else meanwhile; see `envctl status`, and try again"
            ),
            Err(problem) => {
                let kept = if before.is_some() {
                    "its earlier options stay"
                } else {
                    "it is not registered"
                };
                registry.set(name, before).await?;
                bail!("{problem} ({kept})");
            }
        }
        Ok(())
    };
    if !args.run {
        return confirming.await;
    }
    let hosting = host_here(Server::new(&args.server.server)?, Some(name.clone()));
    until_signal(async { tokio::try_join!(confirming, hosting).map(drop) }).await
}

/// One that names no data gets the built-in items, unless they would take the place of the user's own.
fn wanted_options(args: &Args, before: Option<&Environment>) -> Result<EnvironmentOptions> {
    let name = &args.choice.name;
    let overrides = args.choice.overrides.all()?;
    let kept = before.filter(|_| !args.replace);
    let options = recipe::environment(name, &overrides, kept)?;
    if options.lacks_data() && before.is_none_or(recipe::trains_on_built_in_items) {
        return recipe::demonstration(name, &overrides, kept);
    }
    Ok(options)
}

/// Waits until it has loaded, or has a problem. Another host's failure is none if `is_hosted_here`.
async fn outcome(
    registry: &Registry,
    name: &str,
    is_hosted_here: bool,
) -> Result<Result<EnvironmentStatus, String>> {
    let (mut backoff, mut last_heard, mut first_refused) =
        (Backoff::default(), Instant::now(), None);
    loop {
        let status = registry.require(name).await?;
        let (problem, has_loaded) = match status.proposed {
            Some(_) => (&status.proposed_problem, false),
            None => (&status.problem, status.profile.is_some()),
        };
        if !problem.is_empty() {
            let is_too_late =
                first_refused.get_or_insert_with(Instant::now).elapsed() > WAIT_FOR_A_HOST;
            if has_loaded || !is_hosted_here || (status.proposed.is_some() && is_too_late) {
                return Ok(Err(problem.clone()));
            }
        }
        match status.state() {
            State::Running | State::Paused if has_loaded => return Ok(Ok(status)),
            State::Silent if last_heard.elapsed() > WAIT_FOR_A_HOST => bail!(
                "`{name}` is registered, but no host has taken it; start `rollcage env-host`, or add --run"
            ),
            State::Silent => {}
            _ => last_heard = Instant::now(),
        }
        backoff.pause().await;
    }
}

fn options(environment: &Environment) -> Map<String, Value> {
    let mut options: Map<_, _> =
        serde_json::from_str(&environment.options_json).unwrap_or_default();
    options.insert("type".into(), environment.kind.as_str().into());
    options
}

fn demonstration_note(name: &str, options: &Map<String, Value>) -> String {
    let is_verdict_only = options.get("verdict_only") == Some(&Value::Bool(true));
    let manner = if is_verdict_only { ", with verdict_only = true" } else { "" };
    format!(
        "It trains on the built-in items, which are only a demonstration{manner}. To name your own:\n  \
         envctl register {name} --set train_dataset=FILE --set eval_dataset=FILE"
    )
}

fn show(
    status: &EnvironmentStatus,
    before: Option<&Environment>,
    now: &Environment,
    terminal: &Terminal,
) {
    let (mut text, mut json) = describe(status);
    let is_demonstration = recipe::trains_on_built_in_items(now);
    let [before, now] = [before.unwrap_or(now), now].map(options);
    let mut changes = Map::new();
    for name in BTreeSet::from_iter(before.keys().chain(now.keys())) {
        let (from, to) = (before.get(name), now.get(name));
        if from != to {
            let [old, new] = [from, to].map(|value| value.map_or("unset".into(), Value::to_string));
            text += &format!("\n  {name}: {old} -> {new}");
            changes.insert(name.clone(), json!({"from": from, "to": to}));
        }
    }
    json["changes"] = changes.into();
    if is_demonstration {
        let note = demonstration_note(status.name(), &now);
        text += &format!("\n{note}");
        json["note"] = note.into();
    }
    terminal.say(text, json);
}
