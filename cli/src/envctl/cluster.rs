//! The commands that change or show what a rollout server runs.

use std::time::Duration;

use anyhow::{Result, anyhow};
use clap::Subcommand;
use rollcage_proto::client::Server;
use rollcage_proto::rpc;
use rollcage_proto::v1::{
    Environment, EnvironmentStatus, EvaluationWish, ListEnvironmentsRequest, PauseRequest,
    UnregisterRequest,
};
use serde_json::{Value, json};

use super::{evaluate, register};
use crate::args;
use crate::feedback::Listener;
use crate::terminal::Terminal;

/// For a server that is restarting.
const PATIENCE: Duration = Duration::from_secs(3);
/// A server that is paused takes the connection and never answers.
const DEADLINE: Duration = Duration::from_secs(15);

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Add an environment to the run, or change the options that --set names, and wait until a host has loaded it
    Register(register::Args),
    /// Show the registered environments, and how each of them stands
    Status(args::Server),
    /// Have the trainer evaluate the current weights now, and show the scores
    Evaluate(evaluate::Args),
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

pub(super) struct Registry(Server);

impl Command {
    pub(super) async fn run(self, terminal: &Terminal) -> Result<()> {
        let (Named { name, server }, paused) = match self {
            Self::Register(args) => return register::register(args, terminal).await,
            Self::Evaluate(args) => return evaluate::evaluate(args, terminal).await,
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
    pub(super) fn at(server: &args::Server) -> Result<Self> {
        Ok(Self(Server::new(&server.server)?.with_patience(PATIENCE).with_deadline(DEADLINE)))
    }

    pub(super) async fn all(&self) -> Result<Vec<EnvironmentStatus>> {
        Ok(plainly(rpc!(self.0, list_environments, ListEnvironmentsRequest {}).await)?.environments)
    }

    pub(super) async fn require(&self, name: &str) -> Result<EnvironmentStatus> {
        let found = self.all().await?.into_iter().find(|status| status.name() == name);
        found.ok_or_else(|| {
            anyhow!(
                "no environment is registered as `{name}`; `envctl status` lists those that are"
            )
        })
    }

    pub(super) async fn request_evaluation(&self, name: &str) -> Result<()> {
        plainly(rpc!(self.0, request_evaluation, EvaluationWish { name: name.into() }).await)
            .map(drop)
    }

    pub(super) async fn set(&self, name: &str, environment: Option<Environment>) -> Result<()> {
        let answer = match environment {
            Some(environment) => rpc!(self.0, register, environment).await,
            None => rpc!(self.0, unregister, UnregisterRequest { name: name.into() }).await,
        };
        plainly(answer).map(drop)
    }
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
    let (text, json) = describe(status);
    terminal.say(text, json);
}

pub(super) fn describe(status: &EnvironmentStatus) -> (String, Value) {
    let Environment { name, kind, options_json } = status.environment.clone().unwrap_or_default();
    let state = status.state().as_str_name().trim_start_matches("STATE_").to_lowercase();
    let mut text = format!("{name:<24} {state:<8} {kind}");
    if let Some(profile) = status.profile {
        text += &format!(", groups of {}, weight {}", profile.group_size, profile.weight);
    }
    let problem = Some(&status.problem).filter(|problem| !problem.is_empty());
    text.extend(problem.map(|problem| format!(": {problem}")));
    for host in &status.hosts_with_other_data {
        text += &format!("\n  {host} has other data, and gets no tickets");
    }
    for failure in status.failing_hosts.iter().filter(|_| problem.is_none()) {
        text += &format!("\n  it cannot be loaded on {failure}");
    }
    let options: Value = serde_json::from_str(&options_json).unwrap_or_default();
    let json = json!({
        "name": name,
        "type": kind,
        "state": state,
        "problem": problem,
        "group_size": status.profile.map(|profile| profile.group_size),
        "weight": status.profile.map(|profile| profile.weight),
        "hosts_with_other_data": status.hosts_with_other_data,
        "failing_hosts": status.failing_hosts,
        "options": options,
    });
    (text, json)
}
