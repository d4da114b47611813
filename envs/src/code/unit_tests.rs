//! Python unit tests, run by `checker.py` outside the solution's process.

use super::Verdict;
use super::task::UnitTests;
use crate::LoadError;
use crate::sandbox::{Job, Sandbox, Toolchain};

const CHECKER: &str = include_str!("checker.py");
/// Prints the search path and the compiled checker, which spares every check that work.
const PREPARE: &str = "\
import marshal, sys
assert sys.version_info >= (3, 10), 'Python 3.10 or later is needed'
code = compile(open('checker.py').read(), 'checker.py', 'exec', optimize=2)
sys.stdout.buffer.write(marshal.dumps(([folder for folder in sys.path if folder], code)))";
/// Takes the solution's folder off the search path, so that no test imports a file from it.
const START: &str = "\
import marshal, posix, sys
sys.path[:], code = marshal.loads(posix.read(0, int(posix.read(0, 12))))
exec(code)";

pub(super) struct Checker {
    job: Job,
    /// The first part of every check's input.
    prepared: Vec<u8>,
}

impl Checker {
    pub(super) fn prepare(sandbox: &Sandbox, python: &Toolchain) -> Result<Self, LoadError> {
        let mut job = sandbox.job(python).with_arguments(["-c", PREPARE]);
        job.files.push(("checker.py".into(), CHECKER.into()));
        let prepared = sandbox.require_success(&job, "Python")?.stdout;
        let job = sandbox.job(python).with_arguments(["-S", "-c", START]);
        Ok(Self { job: Job { private_stdout: true, ..job }, prepared })
    }

    pub(super) fn check(
        &self,
        sandbox: &Sandbox,
        task: &UnitTests,
        program: &str,
    ) -> Result<Verdict, String> {
        let UnitTests { preamble, entry_point, setup, tests } = task;
        let is_body = program
            .lines()
            .find(|line| !line.trim().is_empty())
            .is_some_and(|line| line.starts_with([' ', '\t']));
        let source = if is_body { format!("{preamble}\n{program}") } else { program.to_owned() };
        let (entry_point, count) =
            (entry_point.clone().unwrap_or_default(), tests.len().to_string());
        let texts = [preamble, &entry_point, &source, setup, &count].into_iter().chain(tests);
        let mut input = Vec::new();
        for part in [&self.prepared[..]].into_iter().chain(texts.map(String::as_bytes)) {
            input.extend(format!("{:012}", part.len()).as_bytes());
            input.extend(part);
        }

        let outcome = sandbox.run(&self.job, &input)?;
        match &outcome.stdout[..] {
            [b'R', .., b'U'] => {
                let stderr = String::from_utf8_lossy(&outcome.stderr);
                Err(stderr.lines().last().unwrap_or_default().to_owned())
            }
            [b'R', marks @ ..] => {
                let passed = marks.iter().filter(|&&mark| mark == b'1').count();
                Ok(Verdict { passed, total: tests.len(), hit_limit: outcome.hit_limit() })
            }
            _ => Err(format!("the task's tests cannot start: the checker {}", outcome.summary())),
        }
    }
}
