//! Verdicts on partial programs, from the real verifiers in the sandbox.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use super::lexer::lex;
use super::problem::{Language, Problem, unix_lines};
use super::{coq, dafny};
use crate::LoadError;
use crate::options::{OptionsError, Reader, section};
use crate::sandbox::{Ending, Job, Sandbox, Toolchain, on_a_core};

/// The settings of Debian's Mono and OCaml. Mono and .NET also find their own stack in the map of memory.
const SETTINGS: [&str; 4] =
    ["/proc/self/maps", "/etc/mono", "/etc/ocamlfind.conf", "/etc/ocamlfind.conf.d"];

section! {
    struct Own {
        /// The Coq libraries that the model may require
        allowed_imports: Vec<String> = ["Arith", "Lia", "List", "Bool"].map(String::from).into(),
        /// Coq 8.16's compiler
        coqc: PathBuf = "coqc".into(),
        /// Dafny 2.3 or 4
        dafny: PathBuf = "dafny".into(),
    }
}

#[derive(Clone, Debug)]
pub(super) struct VerifierOptions(Own, Sandbox);

impl VerifierOptions {
    pub(super) fn read(reader: &mut Reader) -> Result<Self, OptionsError> {
        Ok(Self(reader.read()?, Sandbox::read(reader)?))
    }

    pub(super) fn load(&self) -> Result<Arc<Verifiers>, LoadError> {
        let suffix = format!("{:016x}", rand::random::<u64>());
        Ok(Arc::new(Verifiers {
            own: self.0.clone(),
            sandbox: self.1.start()?,
            jobs: Default::default(),
            suffix,
        }))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    /// With the file that passed, its pin included.
    Solution(String),
    Good,
    Undecided,
    /// With what was refused, if the verifier itself found no fault.
    Bad(Option<String>),
}

impl Verdict {
    pub(super) fn is_solution(&self) -> bool {
        matches!(self, Self::Solution(_))
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Solution(_) => write!(out, "solution"),
            Self::Good => write!(out, "good"),
            Self::Undecided => write!(out, "undecided"),
            Self::Bad(None) => write!(out, "bad"),
            Self::Bad(Some(what)) => write!(out, "refused: {what}"),
        }
    }
}

/// What a verifier made of a file.
#[derive(PartialEq, Eq)]
pub(super) enum Reading {
    Complete,
    /// Right so far, with a proof still open.
    Pending,
    /// Its only faults are where it breaks off.
    Unfinished,
    Wrong,
    Refused(&'static str),
}

/// A verifier's run that ended by itself.
pub(super) struct Run {
    pub(super) status: i32,
    pub(super) stdout: String,
    pub(super) stderr: String,
}

impl Run {
    pub(super) fn crash(&self, program: &str) -> String {
        let last =
            self.stdout.lines().chain(self.stderr.lines()).rfind(|line| !line.trim().is_empty());
        format!(
            "{program} broke down, with status {} ({:.300})",
            self.status,
            last.unwrap_or_default()
        )
    }
}

pub(super) struct Verifiers {
    own: Own,
    sandbox: Sandbox,
    /// By language. Each is started by the first problem that needs it.
    jobs: [OnceLock<Result<Job, String>>; 2],
    /// Ends the names in a pin, so that the model cannot guess them.
    suffix: String,
}

fn with_source(job: &Job, language: Language, source: &str) -> Job {
    let name = format!("f.{}", language.extension());
    Job { files: vec![(name.clone(), format!("{source}\n"))], ..job.clone().with_arguments([name]) }
}

impl Verifiers {
    /// Proves that the language's verifier works here.
    pub(super) fn job(&self, language: Language) -> Result<&Job, String> {
        let start = || {
            let (program, arguments, theorem) = match language {
                Language::Coq => (
                    &self.own.coqc,
                    &coq::ARGUMENTS[..],
                    "Example e : 1 = 1. Proof. reflexivity. Qed.",
                ),
                Language::Dafny => (
                    &self.own.dafny,
                    &dafny::ARGUMENTS[..],
                    "lemma L(n: nat) ensures n + 1 > 0 { }",
                ),
            };
            let mut job = self.sandbox.job(&Toolchain::find(program)?).with_arguments(arguments);
            job.limits.read_only.extend(
                SETTINGS
                    .map(Path::new)
                    .into_iter()
                    .filter(|path| path.exists())
                    .map(Path::to_owned),
            );
            job.limits.read_only.extend(dafny::release_folder(&job.program));
            self.sandbox
                .require_success(&with_source(&job, language, theorem), language.name())
                .map(|_| job)
        };
        self.jobs[language as usize]
            .get_or_init(|| start().map_err(|error| error.0))
            .as_ref()
            .map_err(Clone::clone)
    }

    /// `None` when the sandbox ended it.
    fn run(&self, language: Language, source: &str) -> Result<Option<Run>, String> {
        let outcome = self.sandbox.run(&with_source(self.job(language)?, language, source), &[])?;
        let [stdout, stderr] = [&outcome.stdout, &outcome.stderr]
            .map(|bytes| String::from_utf8_lossy(bytes).into_owned());
        match outcome.ending {
            Ending::Exited(status) => Ok(Some(Run { status, stdout, stderr })),
            _ if outcome.hit_limit() => Ok(None),
            _ => Err(format!("{} {}", language.name(), outcome.summary())),
        }
    }

    fn read(&self, language: Language, source: &str) -> Result<Reading, String> {
        let lexed = lex(source, language);
        if lexed.is_open || lexed.tokens.is_empty() {
            return Ok(Reading::Unfinished);
        }
        let Some(run) = self.run(language, source)? else { return Ok(Reading::Wrong) };
        let read = if language == Language::Coq { coq::read } else { dafny::read };
        read(source, &lexed.tokens, &run)
    }

    /// The file with its pin, if that passes.
    fn pinned(&self, problem: &Problem, written: &str) -> Result<Option<String>, String> {
        let (file, passes) = match problem.language {
            Language::Coq => {
                let (file, proofs) = coq::pinned(problem, written, &self.suffix);
                let passes = self
                    .run(Language::Coq, &file)?
                    .is_some_and(|run| coq::is_closed(&run, &self.suffix, proofs));
                (file, passes)
            }
            // First, since Dafny lets an open comment swallow whatever follows.
            Language::Dafny => {
                let file = format!(
                    "{}\n\n{}{written}\n",
                    problem.check.as_deref().unwrap_or_default(),
                    problem.preamble
                );
                let passes = self.read(Language::Dafny, &file)? == Reading::Complete;
                (file, passes)
            }
        };
        Ok(passes.then_some(file))
    }

    fn judge(&self, problem: &Problem, written: &str) -> Result<Verdict, String> {
        let (code, from) = (format!("{}{written}", problem.preamble), problem.preamble.len());
        let tokens = lex(&code, problem.language).tokens;
        let refusal = match problem.language {
            Language::Coq => coq::refusal(&code, &tokens, from, &self.own.allowed_imports),
            Language::Dafny => dafny::refusal(&code, &tokens, from),
        };
        if refusal.is_some() {
            return Ok(Verdict::Bad(refusal));
        } else if tokens.last().is_none_or(|last| last.end() <= from) {
            return Ok(Verdict::Undecided);
        }
        let is_long_enough =
            code.lines().filter(|line| !line.trim().is_empty()).count() >= problem.min_lines;
        Ok(match self.read(problem.language, &code)? {
            Reading::Complete if is_long_enough => {
                self.pinned(problem, written)?.map_or(Verdict::Good, Verdict::Solution)
            }
            Reading::Complete | Reading::Pending => Verdict::Good,
            Reading::Unfinished => Verdict::Undecided,
            Reading::Wrong => Verdict::Bad(None),
            Reading::Refused(what) => Verdict::Bad(Some(what.into())),
        })
    }

    /// `written` is the model's part of the code. An error is never the model's.
    pub(super) async fn verdict(
        self: &Arc<Self>,
        problem: &Problem,
        written: &str,
    ) -> Result<Verdict, String> {
        let (verifiers, problem, written) = (self.clone(), problem.clone(), unix_lines(written));
        on_a_core(move || verifiers.judge(&problem, &written)).await
    }

    /// Whether the problem's own code is wrong, so that nothing could solve it.
    pub(super) async fn is_broken(self: &Arc<Self>, problem: &Problem) -> Result<bool, String> {
        let (verifiers, language) = (self.clone(), problem.language);
        let source = if language == Language::Coq {
            coq::pinned_preamble(problem, &self.suffix)
        } else {
            problem.preamble.clone()
        };
        on_a_core(move || {
            Ok(matches!(verifiers.read(language, &source)?, Reading::Wrong | Reading::Refused(_)))
        })
        .await
    }
}
