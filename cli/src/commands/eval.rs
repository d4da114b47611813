//! `rollcage eval` and `rollcage search`: the training loop's own evaluation, with no trainer.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use rollcage_envs::HeldOut;
use rollcage_proto::v1::Plan;
use rollcage_run_folder::SAMPLES;
use rollcage_transport::server::Listeners;

use crate::args;
use crate::local_services::LocalServices;
use crate::recipe::Recipe;
use crate::roles;
use crate::run_folder::RunFolder;
use crate::subject::Subject;
use crate::terminal::Terminal;

pub(crate) async fn eval(args: args::Eval, terminal: &Terminal) -> Result<()> {
    let recipe = Recipe::load(&args.recipe.recipe, &args.recipe.overrides.all()?)?;
    evaluate(&recipe, &args.subject, args.out.as_deref(), terminal).await
}

pub(crate) async fn search(args: args::Eval, terminal: &Terminal) -> Result<()> {
    let (source, mut overrides) = (&args.recipe.recipe, args.recipe.overrides.all()?);
    let recipe = Recipe::load(source, &overrides)?;
    let searches = Vec::from_iter(
        recipe.environments.iter().filter(|(_, options)| options.kind() == "proof_search"),
    );
    ensure!(
        !searches.is_empty(),
        "the recipe has nothing to search; add an [envs.proof_search] section"
    );
    for (name, options) in
        searches.into_iter().filter(|(_, options)| options.steps_per_eval().is_none())
    {
        let options: serde_json::Value =
            serde_json::from_str(&options.registration(name).options_json)?;
        overrides.extend(
            options["train_dataset"].as_str().map(|problems| {
                format!("envs.{name}.eval_dataset={}", toml::Value::from(problems))
            }),
        );
    }
    let mut recipe = Recipe::load(source, &overrides)?;
    recipe.environments.retain(|_, options| options.kind() == "proof_search");
    let unused = (1..).map(|number| {
        RunFolder::default_path(source).with_added_extension(format!("search-{number}"))
    });
    let out: PathBuf =
        args.out.into_iter().chain(unused.filter(|path| !path.exists())).next().unwrap_or_default();
    evaluate(&recipe, &args.subject, Some(&out), terminal).await?;
    tracing::info!(
        "the proofs, the trees and a line for each search are in {}",
        out.join(SAMPLES).display()
    );
    Ok(())
}

async fn evaluate(
    recipe: &Recipe,
    choice: &args::Subject,
    out: Option<&Path>,
    terminal: &Terminal,
) -> Result<()> {
    let has_items = recipe.environments.values().any(|options| options.steps_per_eval().is_some());
    ensure!(has_items, "the recipe has no held-out items; set an environment's eval_dataset");
    if let Some(out) =
        out.filter(|out| out.read_dir().is_ok_and(|mut entries| entries.next().is_some()))
    {
        bail!(
            "{} is not empty, and its files could be overwritten; choose another --out",
            out.display()
        );
    }
    let subject = Subject::open(recipe, choice, &HeldOut::without_training(), terminal).await?;
    let plan = Plan { evaluates_only: true, ..subject.plan.clone() };
    let entries = Vec::from_iter(
        recipe.registrations().into_iter().map(|e| roles::describe(&subject.name, e)),
    );
    let queue = tempfile::tempdir()?;
    let LocalServices { server, all: mut services } =
        LocalServices::without_workers(recipe, Listeners::any().await?, queue.path()).await?;
    subject.serve(&mut services, Some(&server)).await?;
    let evaluation = services
        .supervise(async { Ok(rollcage_trainer::evaluate(&server, &plan, &entries, out).await?) })
        .await?;
    if let Some(why) = &evaluation.incomplete {
        if evaluation.lacks_a_score {
            bail!("{why}");
        }
        tracing::warn!("{why}");
    }
    terminal.scores(&evaluation);
    Ok(())
}
