//! `rollcage export`: trained weights as a folder that other tools load.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::builder::BoolishValueParser;
use indicatif::HumanBytes;
use rollcage_model::{Adapter, Base, ChatTemplate, Precision};
use rollcage_proto::judge;
use serde_json::json;

use super::trained::Trained;
use super::{fetch_without_weights, model_card, trained};
use crate::terminal::Terminal;
use crate::{adapters, roles};

/// Holds the files until all are written, so that an export that was cut short cannot be loaded.
const PARTIAL: &str = ".partial";

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    trained: trained::Choice,
    /// A new or empty folder
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Add the adapter to the base weights, and write a whole Hugging Face model, as a run that trained every weight always does
    #[arg(long, env = "ROLLCAGE_MERGE", value_parser = BoolishValueParser::new())]
    merge: bool,
    /// Write a whole model in bfloat16, which is half the size of float32 but rounds small updates away
    #[arg(long, env = "ROLLCAGE_BF16", value_parser = BoolishValueParser::new())]
    bf16: bool,
}

/// What an export holds.
pub(super) struct Written {
    what: &'static str,
    is_whole: bool,
    bytes: u64,
}

pub(super) fn export(args: Args, terminal: &Terminal) -> Result<()> {
    let (trained, out) = (args.trained.find()?, &args.out);
    let Written { what, is_whole, bytes } = write(&trained, out, args.merge, args.bf16, terminal)?;
    terminal.say(
        format!(
            "Wrote {what}, its tokenizer and a model card to {} ({}).",
            out.display(),
            HumanBytes(bytes)
        ),
        json!({"out": out.to_string_lossy(), "base_model": trained.model, "merged": is_whole, "bytes": bytes}),
    );
    Ok(())
}

pub(super) fn write(
    trained: &Trained,
    out: &Path,
    merge: bool,
    bf16: bool,
    terminal: &Terminal,
) -> Result<Written> {
    let mut entries = out.read_dir().into_iter().flatten().flatten();
    ensure!(
        entries.all(|entry| entry.file_name() == PARTIAL),
        "{} is not empty, and its files could be overwritten; choose another --out",
        out.display()
    );
    let served = trained.served();
    let is_whole = merge || served.whole().is_some();
    ensure!(is_whole || !bf16, "--bf16 is for a whole model, and this is an adapter; add --merge");
    let precision = is_whole.then_some(if bf16 { Precision::Bf16 } else { Precision::F32 });
    let fetch = if is_whole { roles::fetch } else { fetch_without_weights };
    let files =
        served.prepare(fetch(&trained.model, terminal).context("the base model (see --model)")?)?;
    let adapter = served.lora().map(|folder| adapters::load(folder, &files)).transpose()?;
    let of_adapter = served.lora().map(Adapter::base_fingerprint).transpose()?.flatten();
    let fingerprint = files.base_fingerprint()?.or(of_adapter);
    let judge = served.judge()?;
    let chat_template = served.tokenizer(&files)?.foreign_template().map(str::to_owned);
    // An export is read from other folders than this one.
    let name = match Path::new(&trained.model) {
        folder if folder.is_dir() => std::path::absolute(folder)?.to_string_lossy().into(),
        _ => trained.model.clone(),
    };
    let base = Base { name, fingerprint, chat_template };
    let card = model_card::write(
        trained,
        &files.architecture,
        adapter.as_ref().map(|adapter| adapter.shape.settings()),
        precision,
        judge.as_ref(),
    )?;

    let bytes = fill(out, |folder| {
        match (&adapter, precision) {
            (Some(adapter), Some(precision)) => adapter.merge(&files, folder, precision)?,
            (Some(adapter), None) => adapter.save(folder, &base)?,
            (None, precision) => files.save(folder, precision.unwrap_or(Precision::F32))?,
        }
        files.copy_tokenizer(folder)?;
        if let Some(source) = &base.chat_template {
            ChatTemplate::install(source, folder)?;
        }
        if let Some(card) = &judge {
            fs::write(folder.join(judge::FILE), card.to_json())?;
        }
        Ok(fs::write(folder.join("README.md"), card)?)
    })?;
    let what = match adapter {
        None => "the trained model",
        Some(_) if merge => "the merged model",
        Some(_) => "a PEFT adapter",
    };
    Ok(Written { what, is_whole, bytes })
}

/// Gives the size of what `write` wrote.
fn fill(out: &Path, write: impl FnOnce(&Path) -> Result<()>) -> Result<u64> {
    let partial = out.join(PARTIAL);
    fs::remove_dir_all(&partial).ok();
    fs::create_dir_all(&partial)
        .with_context(|| format!("cannot make {}; choose another --out", out.display()))?;
    let written = write(&partial).and_then(|()| {
        let mut bytes = 0;
        for entry in partial.read_dir()?.collect::<Result<Vec<_>, _>>()? {
            bytes += entry.metadata()?.len();
            fs::rename(entry.path(), out.join(entry.file_name()))?;
        }
        Ok(bytes)
    });
    fs::remove_dir_all(&partial).ok();
    written
}
