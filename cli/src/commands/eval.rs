//! `rollcage eval`: the training loop's own evaluation, with no trainer.

use anyhow::{Result, bail, ensure};

use rollcage_proto::server::Listeners;

use crate::args;
use crate::recipe::Recipe;
use crate::roles::{self, LocalServices, WorkerParts};
use crate::terminal::Terminal;

pub(crate) async fn eval(args: args::Eval, terminal: &Terminal) -> Result<()> {
    let recipe = Recipe::load(&args.recipe.recipe, &args.recipe.overrides.all())?;
    let has_items = recipe.environments.values().any(|options| options.steps_per_eval().is_some());
    ensure!(has_items, "the recipe has no held-out items; set an environment's eval_dataset");
    let files = roles::fetch(&recipe.model.name, terminal)?;
    recipe.profiles(&files)?;
    let worker = WorkerParts::new(&files, args.adapter.as_deref(), recipe.worker)?;
    let (model, queue) = (roles::load(&files)?, tempfile::tempdir()?);
    let listeners = [Listeners::any().await?, Listeners::any().await?];
    let mut services =
        LocalServices::start(&recipe, listeners, queue.path(), &model, worker).await?;
    let (server, plan, entries) = (
        services.server.clone(),
        recipe.plan(&model),
        Vec::from_iter(
            recipe.registrations().into_iter().map(|e| roles::describe(&recipe.model.name, e)),
        ),
    );
    let evaluation = services
        .supervise(async { Ok(rollcage_trainer::evaluate(&server, &plan, &entries).await?) })
        .await?;
    if let Some(why) = &evaluation.incomplete {
        if !evaluation.metrics.contains_key("eval/reward") {
            bail!("{why}");
        }
        tracing::warn!("{why}");
    }
    terminal.scores(&evaluation);
    Ok(())
}
