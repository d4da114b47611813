//! The user's own reward: a long-lived program that answers each line of JSON with another.
//!
//! A `pool` holds the copies; each is a `process`, whose lines `answer` reads.

mod answer;
mod pool;
mod process;
#[cfg(all(test, unix))]
mod tests;

use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::Duration;

use self::pool::Pool;
use crate::LoadError;
use crate::options::{OptionsError, Reader, TIMEOUT_RULE, is_timeout, section};
use crate::program::CommandLine;
use crate::sandbox::find_program;
use crate::tasks::{Reward, RewardOptions};

section! {
    struct Options {
        /// The program and its arguments, as a list or a quoted string. No shell runs it
        command: Option<CommandLine> = None,
        /// Copies of the program that score side by side
        processes: NonZeroU16 = NonZeroU16::MIN,
        /// For one answer, the program's start included
        timeout_seconds: f64 = 60.0,
    }
}

impl Options {
    fn words(&self) -> Vec<String> {
        self.command.as_ref().map(CommandLine::words).unwrap_or_default()
    }
}

pub(crate) fn read(reader: &mut Reader) -> Result<Arc<dyn RewardOptions>, OptionsError> {
    let options: Options = reader.read()?;
    let rule =
        "name the program that scores, such as \"python3 reward.py\", with its quotes closed";
    reader.require("command", !options.words().is_empty(), rule);
    reader.require("timeout_seconds", is_timeout(options.timeout_seconds), TIMEOUT_RULE);
    Ok(Arc::new(options))
}

impl RewardOptions for Options {
    fn load(&self) -> Result<Box<dyn Reward>, LoadError> {
        let words = self.words();
        find_program(words[0].as_ref())?;
        let timeout = Duration::from_secs_f64(self.timeout_seconds);
        Ok(Box::new(Pool::new(words, self.processes.get().into(), timeout)))
    }

    fn columns(&self) -> Option<&[&str]> {
        None
    }
}
