//! What a name stands for where a model is wanted: a model, an adapter on its base, or a run's weights.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use rollcage_inference_worker::HttpSettings;
use rollcage_model::{
    Adapter, ChatTemplate, ModelFiles, Pointer, Quantize, TRAINED_TEMPLATE, Tokenizer,
};
use rollcage_proto::judge::Card;
use rollcage_run_folder::{ORIGIN, RECIPE, is_marked};

use crate::recipe::Recipe;
use crate::terminal::Terminal;
use crate::{roles, steps, whole_weights};

#[derive(Clone, Debug, Default)]
pub(crate) struct Served {
    /// A hub name or a model's folder.
    pub(crate) base: String,
    /// An adapter, or the folder that points at a run's whole weights.
    pub(crate) adapter: Option<PathBuf>,
    /// As `model.chat_template`. Unless set, it is the one that the adapter was trained with.
    pub(crate) chat_template: Option<String>,
    /// As `model.quantize`, likewise.
    pub(crate) quantize: Option<Quantize>,
}

/// The model that the weights in `folder` were trained from, if they say.
pub(crate) fn base_of(folder: &Path) -> Result<Option<String>> {
    let base = match Pointer::is_in(folder) {
        true => Some(Pointer::read(folder)?.base_model),
        false => Adapter::base_model_name(folder)?,
    };
    // A fork has its base inside it, wherever it has been moved.
    if base.as_ref().is_some_and(|base| Path::new(base).ends_with(ORIGIN))
        && let Some((run, _)) = run_around(folder)?
        && run.join(ORIGIN).is_dir()
    {
        return Ok(Some(run.join(ORIGIN).display().to_string()));
    }
    Ok(base)
}

/// A run's folder stands for its latest weights, and `RUN@STEP` for those of a step.
pub(crate) fn adapter_in(folder: &Path) -> Result<PathBuf> {
    if !is_marked(folder) {
        return steps::resolve(folder);
    }
    let adapter = steps::weights_of(folder);
    ensure!(
        adapter.exists(),
        "{} has no weights yet; let the run reach a checkpoint",
        folder.display()
    );
    steps::check_saved(folder)?;
    Ok(adapter)
}

/// The run that `folder` is, or lies in: `adapter/` is one level inside, and `steps/N/` two.
pub(crate) fn run_around(folder: &Path) -> Result<Option<(PathBuf, Recipe)>> {
    let whole = std::path::absolute(folder)?;
    let Some(run) = whole.ancestors().take(3).find(|folder| is_marked(folder)) else {
        return Ok(None);
    };
    Ok(Some((run.to_owned(), Recipe::load(&run.join(RECIPE).to_string_lossy(), &[])?)))
}

impl Served {
    pub(crate) fn named(name: &str, adapter: Option<&Path>) -> Result<Self> {
        let folder = &steps::resolve(name.as_ref())?;
        if adapter.is_some()
            || !(is_marked(folder) || ModelFiles::is_adapter(folder) || Pointer::is_in(folder))
        {
            return Ok(Self {
                base: name.into(),
                adapter: adapter.map(adapter_in).transpose()?,
                ..Self::default()
            });
        }
        let adapter = adapter_in(folder)?;
        let base = base_of(&adapter)?;
        let base = base.with_context(|| format!("{name} does not name its base model; give that as the model, and this as its adapter"))?;
        Ok(Self { base, adapter: Some(adapter), ..Self::default() })
    }

    /// A fault in the adapter is reported where that is loaded.
    pub(crate) fn quantize_setting(&self) -> Option<Quantize> {
        self.quantize.or_else(|| Adapter::base_quantization(self.lora()?).ok()?)
    }

    /// The folder that points at whole weights, if these are such.
    pub(crate) fn whole(&self) -> Option<&Path> {
        self.adapter.as_deref().filter(|folder| Pointer::is_in(folder))
    }

    /// The adapter, if these are one.
    pub(crate) fn lora(&self) -> Option<&Path> {
        self.adapter.as_deref().filter(|folder| !Pointer::is_in(folder))
    }

    /// The `base` model's files, to be loaded as these weights want them.
    pub(crate) fn prepare(&self, base: ModelFiles) -> Result<ModelFiles> {
        let files = base.quantized(self.quantize_setting());
        match self.whole() {
            Some(folder) => whole_weights::laid_over(folder, files),
            None => Ok(files),
        }
    }

    pub(crate) fn fetch(&self, terminal: &Terminal) -> Result<ModelFiles> {
        self.prepare(roles::fetch(&self.base, terminal)?)
    }

    /// What a worker calls its models.
    pub(crate) fn http_settings(&self) -> HttpSettings {
        HttpSettings {
            model_name: self
                .whole()
                .map_or(self.base.clone(), |folder| folder.display().to_string()),
            adapter: self.lora().map(Into::into),
            ..Default::default()
        }
    }

    /// What to give a worker as `--chat-template`.
    pub(crate) fn template_setting(&self) -> Option<String> {
        let trained = self
            .adapter
            .as_ref()
            .map(|adapter| adapter.join(TRAINED_TEMPLATE))
            .filter(|file| file.exists());
        self.chat_template.clone().or(trained.map(|file| file.to_string_lossy().into()))
    }

    /// The base alone, with the settings that the adapter would have brought.
    pub(crate) fn without_adapter(&self) -> Self {
        Self {
            base: self.base.clone(),
            adapter: None,
            chat_template: self.template_setting(),
            quantize: self.quantize_setting(),
        }
    }

    pub(crate) fn tokenizer(&self, files: &ModelFiles) -> Result<Tokenizer> {
        let template =
            self.template_setting().map(|setting| ChatTemplate::named(&setting)).transpose()?;
        Ok(Tokenizer::with_template(files, template.as_ref())?)
    }

    /// How these weights are asked, if they were trained as a judge.
    pub(crate) fn judge(&self) -> Result<Option<Card>> {
        let folder = self.adapter.as_deref().unwrap_or(self.base.as_ref());
        let card = if folder.is_dir() {
            Card::read(folder).map_err(|problem| anyhow!(problem))?
        } else {
            None
        };
        if card.is_some() || self.adapter.is_none() {
            return Ok(card);
        }
        // A run that has no card beside its weights still has its recipe.
        Ok(run_around(folder).ok().flatten().and_then(|(_, recipe)| recipe.judge_card()))
    }
}

impl Recipe {
    /// The model with the weights that the run starts from.
    pub(crate) fn served(&self) -> Served {
        let model = &self.model;
        Served {
            base: model.name.clone(),
            adapter: model.adapter.clone(),
            chat_template: model.chat_template.clone(),
            quantize: model.quantize,
        }
    }

    /// The same for the workers of a run, which get their weights from its trainer.
    pub(crate) fn policy(&self) -> Served {
        self.served().without_adapter()
    }

    fn judge_card(&self) -> Option<Card> {
        let card = self.environments.values().find_map(|options| options.judge_card())?;
        Some(Card { chat_template_kwargs: self.model.chat_template_kwargs.clone(), ..card })
    }
}
