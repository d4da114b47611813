//! Programming tasks: the reply's program is tested in the sandbox.
//!
//! `task` reads a row as one of three kinds, which `unit_tests`, `languages` and `project` check.
//! `cases` reads inputs and outputs, `extract` finds the program, and `output` judges what it prints.

mod builtin;
mod cases;
mod extract;
mod languages;
mod output;
mod project;
mod task;
#[cfg(all(test, target_os = "linux"))]
mod tests;
mod unit_tests;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use rollcage_proto::thinking::after_thinking;

use self::languages::{Language, PYTHON, Runner};
use self::task::{Task, UnitTests};
use self::unit_tests::Checker;
pub(crate) use self::unit_tests::POOLS;
use crate::LoadError;
use crate::data::{BuiltIn, Row};
use crate::options::{OptionsError, Reader, section};
use crate::sandbox::{Job, Sandbox, Toolchain, on_a_core};
use crate::tasks::{Attempt, Grade, Reward, RewardOptions};

section! {
    struct Own {
        /// For rows that name none: python, rust, cpp, or one of `languages`
        language: String = PYTHON.into(),
        /// More languages, by name. Each has `file` and `run`, and may have `compile`, `empty_program` and `aliases`
        languages: BTreeMap<String, Language> = BTreeMap::new(),
        /// Reward the share of tests passed, and not only all of them
        partial_credit: bool = false,
        /// Use this virtualenv's Python and packages, read-only
        virtualenv: Option<PathBuf> = None,
    }
}

#[derive(Debug)]
struct Options {
    own: Own,
    languages: BTreeMap<String, Language>,
    sandbox: Sandbox,
}

pub(crate) fn read(reader: &mut Reader) -> Result<Arc<dyn RewardOptions>, OptionsError> {
    let (own, mut languages) = (reader.read::<Own>()?, languages::built_in());
    for (name, language) in &own.languages {
        let is_plain = !language.file.is_empty() && rollcage_hub::stays_inside(&language.file);
        reader.require(&format!("languages.{name}.file"), is_plain, "be a plain file name");
        reader.require(
            &format!("languages.{name}.run"),
            !language.run.is_empty(),
            "name a program",
        );
        languages.insert(name.to_lowercase(), language.clone());
    }
    let rule = format!("be one of: {}", Vec::from_iter(languages.keys().cloned()).join(", "));
    reader.require("language", languages.contains_key(&own.language.to_lowercase()), &rule);
    Ok(Arc::new(Options { own, languages, sandbox: Sandbox::read(reader)? }))
}

impl RewardOptions for Options {
    fn load(&self) -> Result<Box<dyn Reward>, LoadError> {
        let languages = self
            .languages
            .iter()
            .map(|(name, language)| (name.clone(), (language.clone(), OnceLock::new())));
        Ok(Box::new(Arc::new(Code {
            own: self.own.clone(),
            sandbox: self.sandbox.start()?,
            languages: languages.collect(),
            checker: OnceLock::new(),
            shell: OnceLock::new(),
        })))
    }

    fn columns(&self) -> Option<&[&str]> {
        Some(&task::COLUMNS)
    }

    fn built_in(&self) -> BuiltIn {
        builtin::tasks()
    }
}

struct Verdict {
    passed: usize,
    total: usize,
    hit_limit: bool,
}

/// Started when the first row needs it, so that only the toolchains in use have to be installed.
type OnDemand<T> = OnceLock<Result<T, String>>;

fn started<T>(
    cell: &OnDemand<T>,
    start: impl FnOnce() -> Result<T, LoadError>,
) -> Result<&T, LoadError> {
    cell.get_or_init(|| start().map_err(|error| error.0))
        .as_ref()
        .map_err(|why| LoadError(why.clone()))
}

struct Code {
    own: Own,
    sandbox: Sandbox,
    languages: BTreeMap<String, (Language, OnDemand<Runner>)>,
    checker: OnDemand<Checker>,
    shell: OnDemand<Job>,
}

impl Code {
    fn language(&self, row: &Row) -> Result<&str, LoadError> {
        let name =
            row.text(&["language"])?.as_ref().unwrap_or(&self.own.language).trim().to_lowercase();
        let found = self.languages.keys().find(|known| self.is_name_of(known, &name));
        Ok(found.ok_or_else(|| {
            row.error(format!("there is no language `{name}`; add it to `languages`"))
        })?)
    }

    fn is_name_of(&self, language: &str, name: &str) -> bool {
        language == name || self.languages[language].0.aliases.iter().any(|alias| alias == name)
    }

    fn python(&self) -> Result<Toolchain, LoadError> {
        Toolchain::python(self.own.virtualenv.as_deref())
    }

    fn checker(&self) -> Result<&Checker, LoadError> {
        started(&self.checker, || Checker::prepare(&self.sandbox, &self.python()?))
    }

    fn runner(&self, name: &str) -> Result<&Runner, LoadError> {
        let (language, runner) = &self.languages[name];
        started(runner, || {
            Runner::start(name, language, &self.sandbox, self.own.virtualenv.as_deref())
        })
    }

    fn shell(&self) -> Result<&Job, LoadError> {
        started(&self.shell, || {
            let job = self.sandbox.job(&self.python()?).with_arguments(["-c"]);
            self.sandbox.require_success(&job.clone().with_arguments(["pass"]), "Python")?;
            Ok(Job { program: "/bin/sh".into(), ..job })
        })
    }

    fn test(&self, row: &Row, reply: &str) -> Result<Verdict, LoadError> {
        let (task, language, sandbox) = (Task::new(row)?, self.language(row)?, &self.sandbox);
        let program =
            extract::program(after_thinking(reply), &task, |name| self.is_name_of(language, name));
        let stop_early = !self.own.partial_credit;
        match &task {
            _ if program.trim().is_empty() => Ok(Verdict { passed: 0, total: 1, hit_limit: false }),
            Task::UnitTests(tests) => self.checker()?.check(sandbox, tests, &program, stop_early),
            Task::Pairs(pairs) => {
                self.runner(language)?.check(sandbox, pairs, &program, stop_early)
            }
            Task::Project(files) => project::check(sandbox, self.shell()?, files, &program),
        }
        .map_err(|why| row.error(why))
    }
}

#[tonic::async_trait]
impl Reward for Arc<Code> {
    fn check(&self, row: &Row) -> Result<(), LoadError> {
        match (Task::new(row)?, self.language(row)?) {
            (Task::UnitTests(_), PYTHON) => self.checker().map(drop),
            (Task::UnitTests(_), other) => Err(row.error(format!(
                "unit tests are for Python; give a task in {other} `inputs` and `outputs`, or a `test_command`"
            ))),
            (Task::Pairs(_), language) => self.runner(language).map(drop),
            (Task::Project(_), _) => self.shell().map(drop),
        }
    }

    fn instructions(&self) -> Option<String> {
        Some("Solve the programming task. Give the whole solution in one code block.".into())
    }

    fn pose(&self, row: &Row, mut prompt: String) -> Result<String, LoadError> {
        let language = self.language(row)?;
        if let Some(starter) = row.text(&["starter_code"])?
            && !prompt.contains(starter.trim())
        {
            prompt += &format!(
                "\nStart from this code.\n```{language}\n{}\n```",
                starter.trim_matches('\n')
            );
        }
        Ok(match Task::new(row)? {
            Task::UnitTests(UnitTests { preamble, .. }) if !preamble.is_empty() => {
                format!("Complete this Python code.\n```python\n{}\n```", prompt.trim_matches('\n'))
            }
            Task::UnitTests(UnitTests { entry_point: Some(name), .. })
                if !prompt.contains(&name) =>
            {
                format!("{prompt}\nWrite it in Python, as the function `{name}`.")
            }
            // One test gives the function's name, and the others stay hidden.
            Task::UnitTests(UnitTests { entry_point: None, example: Some(test), .. }) => {
                format!("{prompt}\nIt must pass tests such as:\n{test}")
            }
            Task::Pairs(_) => format!(
                "{prompt}\nWrite a {language} program that reads standard input and writes standard output."
            ),
            Task::UnitTests(_) | Task::Project(_) => prompt,
        })
    }

    async fn grade(&self, attempt: &Attempt<'_>) -> Result<Grade, String> {
        let (code, row, reply) = (self.clone(), attempt.row.clone(), attempt.reply.to_owned());
        let verdict = on_a_core(move || code.test(&row, &reply).map_err(|error| error.0)).await?;
        let (correct, share) =
            (verdict.passed == verdict.total, verdict.passed as f64 / verdict.total as f64);
        let grade = Grade::new(if self.own.partial_credit { share } else { correct.into() });
        Ok(grade.with("percent_correct", correct).with("hit_limit_rate", verdict.hit_limit))
    }
}
