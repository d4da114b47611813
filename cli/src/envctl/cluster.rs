//! The commands that change or show what a rollout server runs.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use clap::Subcommand;
use clap::builder::BoolishValueParser;
use rollcage_proto::client::{Backoff, Server};
use rollcage_proto::rpc;
use rollcage_proto::v1::environment_status::State;
use rollcage_proto::v1::{
    Environment, EnvironmentStatus, ListEnvironmentsRequest, PauseRequest, UnregisterRequest,
};
use serde_json::{Value, json};

use super::Choice;
use crate::args;
use crate::commands::serve::{host_here, until_signal};
use crate::feedback::Listener;
use crate::terminal::Terminal;

/// For a server that is restarting.
const PATIENCE: Duration = Duration::from_secs(3);
/// Hosts look for news every second.
const WAIT_FOR_A_HOST: Duration = Duration::from_secs(15);

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Add an environment to the run, or change its options, and wait until a host has loaded it
    Register {
        #[command(flatten)]
        choice: Choice,
        /// Host it in this process, until Ctrl-C
        #[arg(long, env = "ROLLCAGE_RUN", value_parser = BoolishValueParser::new())]
        run: bool,
        #[command(flatten)]
        server: args::Server,
    },
    /// Show the registered environments, and how each of them stands
    Status(args::Server),
    /// Pass an environment's share of each batch to the others
    Pause(Named),
    /// Give a paused environment its share back
    Resume(Named),
    /// Take an environment out of the run; the groups that it has made are still trained
    Unregister(Named),
    /// Answer a search's questions about its steps, until the end of input
    Feedback(args::Server),
}

#[derive(clap::Args)]
pub(crate) struct Named {
    /// The name that it is registered under
    name: String,
    #[command(flatten)]
    server: args::Server,
}

struct Registry(Server);

impl Command {
    pub(super) async fn run(self, terminal: &Terminal) -> Result<()> {
        let (Named { name, server }, paused) = match self {
            Self::Register { choice, run, server } => {
                return register(&choice, run, &server, terminal).await;
            }
            Self::Status(server) => return status(&Registry::at(&server)?, terminal).await,
            Self::Feedback(server) => {
                let listener = Listener::join(Registry::at(&server)?.0, terminal).await?;
                tracing::info!("waiting for questions; Ctrl-D ends");
                return listener.until_end_of_input().await.map(drop);
            }
            Self::Pause(named) => (named, Some(true)),
            Self::Resume(named) => (named, Some(false)),
            Self::Unregister(named) => (named, None),
        };
        let registry = Registry::at(&server)?;
        registry.require(&name).await?;
        match paused {
            Some(paused) => {
                plainly(
                    rpc!(registry.0, pause, PauseRequest { name: name.clone(), paused }).await,
                )?;
                show(&registry.require(&name).await?, terminal);
            }
            None => {
                registry.set(&name, None).await?;
                terminal.say(
                    format!("{name} is unregistered"),
                    json!({"name": name, "state": "unregistered"}),
                );
            }
        }
        Ok(())
    }
}

fn plainly<T>(answer: Result<T, tonic::Status>) -> Result<T> {
    answer.map_err(|status| anyhow!("{}", status.message()))
}

impl Registry {
    fn at(server: &args::Server) -> Result<Self> {
        Ok(Self(Server::new(&server.server)?.with_patience(PATIENCE)))
    }

    async fn all(&self) -> Result<Vec<EnvironmentStatus>> {
        Ok(plainly(rpc!(self.0, list_environments, ListEnvironmentsRequest {}).await)?.environments)
    }

    async fn require(&self, name: &str) -> Result<EnvironmentStatus> {
        let found = self.all().await?.into_iter().find(|status| status.name() == name);
        found.ok_or_else(|| {
            anyhow!(
                "no environment is registered as `{name}`; `envctl status` lists those that are"
            )
        })
    }

    async fn set(&self, name: &str, environment: Option<Environment>) -> Result<()> {
        let answer = match environment {
            Some(environment) => rpc!(self.0, register, environment).await,
            None => rpc!(self.0, unregister, UnregisterRequest { name: name.into() }).await,
        };
        plainly(answer).map(drop)
    }

    /// Waits until it has loaded, or has a problem. Another host's failure is none if `is_hosted_here`.
    async fn outcome(&self, name: &str, is_hosted_here: bool) -> Result<EnvironmentStatus> {
        let (mut backoff, mut last_heard) = (Backoff::default(), Instant::now());
        loop {
            let status = self.require(name).await?;
            let has_failed =
                !status.problem.is_empty() && (status.profile.is_some() || !is_hosted_here);
            match status.state() {
                _ if has_failed => return Ok(status),
                State::Running | State::Paused if status.profile.is_some() => return Ok(status),
                State::Silent if last_heard.elapsed() > WAIT_FOR_A_HOST => bail!(
                    "`{name}` is registered, but no host has taken it; start `rollcage env-host`, or add --run"
                ),
                State::Silent => {}
                _ => last_heard = Instant::now(),
            }
            backoff.pause().await;
        }
    }
}

async fn register(
    choice: &Choice,
    run: bool,
    server: &args::Server,
    terminal: &Terminal,
) -> Result<()> {
    let (name, options, registry) = (&choice.name, choice.options()?, Registry::at(server)?);
    if run {
        // Any context will do to find a fault in the data.
        options.inspect(u32::MAX)?;
    }
    let before = registry.all().await?.into_iter().find(|status| status.name() == name);
    registry.set(name, Some(options.registration(name))).await?;
    let confirming = async {
        let status = registry.outcome(name, run).await?;
        if !status.problem.is_empty() {
            let kept =
                if before.is_some() { "its earlier options stay" } else { "it is not registered" };
            registry.set(name, before.and_then(|status| status.environment)).await?;
            bail!("{} ({kept})", status.problem);
        }
        show(&status, terminal);
        Ok(())
    };
    if !run {
        return confirming.await;
    }
    let hosting = host_here(Server::new(&server.server)?, Some(name.clone()));
    until_signal(async { tokio::try_join!(confirming, hosting).map(drop) }).await
}

async fn status(registry: &Registry, terminal: &Terminal) -> Result<()> {
    let all = registry.all().await?;
    if all.is_empty() {
        tracing::info!("no environment is registered; add one with `envctl register`");
    }
    all.iter().for_each(|status| show(status, terminal));
    Ok(())
}

fn show(status: &EnvironmentStatus, terminal: &Terminal) {
    let Environment { name, kind, options_json } = status.environment.clone().unwrap_or_default();
    let state = status.state().as_str_name().trim_start_matches("STATE_").to_lowercase();
    let mut text = format!("{name:<24} {state:<8} {kind}");
    if let Some(profile) = status.profile {
        text += &format!(", groups of {}, weight {}", profile.group_size, profile.weight);
    }
    let problem = Some(&status.problem).filter(|problem| !problem.is_empty());
    text.extend(problem.map(|problem| format!(": {problem}")));
    let options: Value = serde_json::from_str(&options_json).unwrap_or_default();
    let json = json!({
        "name": name,
        "type": kind,
        "state": state,
        "problem": problem,
        "group_size": status.profile.map(|profile| profile.group_size),
        "weight": status.profile.map(|profile| profile.weight),
        "options": options,
    });
    terminal.say(text, json);
}
