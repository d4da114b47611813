//! A Python library that makes the items as well as scoring them.

use std::io::Write;

use rollcage_text::printable;
use serde::Deserialize;
use serde_json::{Value, json};

use super::process::News;
use super::{Interpreter, Launch};
use crate::context::Context;
use crate::data::{BuiltIn, DataOptions, HeldOut, Items, Row};
use crate::options::{OptionsError, Reader, section};
use crate::{LoadError, program};

const SOURCE: &str = "builtin:library";
const MAX_ITEMS: u32 = 1_000_000;

section! {
    struct Options {
        /// Training items to draw from the library. Repeats are left out
        size: u32 = 2000,
        /// Held-out items, which are none of those
        eval_size: u32 = 200,
        /// Let the library reach other machines, as for a download or a hosted judge
        allow_network: bool = false,
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Library {
    pub(crate) launch: Launch,
    has_held_out_items: bool,
}

/// The first so many rows are held out.
#[derive(Deserialize)]
struct Listing {
    rows: Vec<Value>,
    held_out: usize,
}

impl Library {
    /// `settings` are those that only `module` has.
    pub(crate) fn read(
        reader: &mut Reader,
        module: &'static str,
        mut settings: Value,
    ) -> Result<Self, OptionsError> {
        let Interpreter { python } = reader.read()?;
        let options: Options = reader.read()?;
        reader.require("size", (1..=MAX_ITEMS).contains(&options.size), "be from 1 to 1000000");
        reader.require("eval_size", options.eval_size <= MAX_ITEMS, "be at most 1000000");
        settings["library"] = json!(options);
        Ok(Self {
            launch: Launch { python, module, settings },
            has_held_out_items: options.eval_size > 0,
        })
    }

    pub(crate) fn read_data_options(
        &self,
        reader: &mut Reader,
    ) -> Result<DataOptions, OptionsError> {
        let data = DataOptions::read_with(reader, None, |defaults| {
            defaults.train_dataset = Some(SOURCE.into());
            defaults.eval_dataset = self.has_held_out_items.then(|| SOURCE.into());
        })?;
        for (option, source) in
            [("train_dataset", &data.train_dataset), ("eval_dataset", &data.eval_dataset)]
        {
            let is_own = source.as_ref().is_none_or(|source| source == SOURCE);
            reader.require(
                option,
                is_own,
                "be left out, since the library makes the items; see size and eval_size",
            );
        }
        Ok(data)
    }

    /// Blocks.
    fn list(&self) -> Result<Listing, LoadError> {
        let python = &self.launch.python;
        let output = self.launch.command()?.spawn().and_then(|mut child| {
            child
                .stdin
                .take()
                .expect("it is piped")
                .write_all(self.launch.order("rows").as_bytes())
                .ok();
            child.wait_with_output()
        });
        let output =
            output.map_err(|error| LoadError(format!("cannot start {python}: {error}")))?;
        let mut lines = output.stdout.split(|&byte| byte == b'\n');
        let problem = match lines.find_map(|line| serde_json::from_slice::<News>(line).ok()) {
            Some(News { result: Some(listing), .. }) => {
                return Listing::deserialize(listing)
                    .map_err(|error| LoadError(format!("the library's items: {error}")));
            }
            Some(News { error: Some(why), .. }) => printable(&why),
            _ => {
                let last_words =
                    output.stderr.trim_ascii_end().rsplit(|&byte| byte == b'\n').next();
                format!(
                    "{python} ended without listing the items ({}): {:.300}",
                    output.status,
                    program::shown(last_words.unwrap_or_default())
                )
            }
        };
        Err(LoadError(problem))
    }

    /// As [`Items::load`].
    pub(crate) fn load<T: 'static>(
        &self,
        data: &DataOptions,
        context: Context,
        elsewhere: &HeldOut,
        read: impl Fn(Row) -> Result<T, LoadError> + Send + Sync + 'static,
    ) -> Result<Items<T>, LoadError> {
        let Listing { rows, held_out } = self.list()?;
        Items::load(
            data,
            context,
            elsewhere,
            &[(SOURCE, &|| BuiltIn { rows: rows.clone(), held_out })],
            read,
        )
    }
}
