//! `rollcage dashboard` and `rollcage wandb`, which show run folders and change nothing in a run.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::Result;
use axum::response::Redirect;
use axum::routing::get;
use clap::builder::BoolishValueParser;
use rollcage_dashboard::WandbMirror;
use rollcage_proto::client::Server;
use rollcage_transport::server::HttpListener;
use serde_json::json;

use super::serve::until_signal;
use super::stop_on_signal;
use crate::terminal::Terminal;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Show runs, finished or not, in a browser
    Dashboard(Pages),
    /// Send a run's metrics and rollouts to Weights & Biases
    Wandb(Wandb),
}

#[derive(clap::Args)]
pub(crate) struct Pages {
    /// Run folders, or folders of them
    #[arg(value_name = "DIR", default_value = "runs")]
    runs: Vec<PathBuf>,
    /// Where to serve the pages
    #[arg(long, value_name = "ADDR", env = "ROLLCAGE_HTTP", default_value = "127.0.0.1:8080")]
    http: SocketAddr,
    /// Also show the roles and the queue of this rollout server
    #[arg(long, value_name = "URL", env = "ROLLCAGE_SERVER")]
    server: Option<String>,
}

#[derive(clap::Args)]
pub(crate) struct Wandb {
    /// A run folder
    #[arg(value_name = "DIR")]
    run: PathBuf,
    /// Go on sending new steps, until Ctrl-C
    #[arg(long, env = "ROLLCAGE_FOLLOW", value_parser = BoolishValueParser::new())]
    follow: bool,
    /// Steps between tables of training rollouts; each evaluation has one too. 0 sends no text
    #[arg(long, value_name = "STEPS", env = "ROLLCAGE_TABLE_EVERY", default_value_t = 10)]
    table_every: u64,
    /// A Python that has the wandb package
    #[arg(long, value_name = "PROGRAM", env = "ROLLCAGE_PYTHON", default_value = "python3")]
    python: PathBuf,
}

pub(crate) async fn dashboard(command: Command, terminal: &Terminal) -> Result<()> {
    match command {
        Command::Dashboard(args) => serve(args, terminal).await,
        Command::Wandb(args) => mirror(args, terminal).await,
    }
}

async fn serve(Pages { runs, http, server }: Pages, terminal: &Terminal) -> Result<()> {
    let server = server.as_deref().map(Server::new).transpose()?;
    let listener = HttpListener::bind(http).await?;
    runs.iter().try_for_each(|path| rollcage_dashboard::check_folder(path))?;
    let url = format!("{}/dashboard/", listener.url());
    terminal.say(format!("dashboard at {url}"), json!({"dashboard": url}));
    let pages = rollcage_dashboard::pages(runs, server);
    let pages = pages.route("/", get(async || Redirect::temporary("dashboard/")));
    until_signal(listener.serve(pages)).await
}

async fn mirror(
    Wandb { run, follow, table_every, python }: Wandb,
    terminal: &Terminal,
) -> Result<()> {
    let (mirror, stop) = (WandbMirror { run, python, table_every }, stop_on_signal()?);
    let send = move || mirror.send(|| !follow || stop.is_cancelled());
    let step = tokio::task::spawn_blocking(send).await??;
    terminal.say(format!("sent the run up to step {step}"), json!({"step": step}));
    Ok(())
}
