//! Tasks that bring their own files and test command.

use std::sync::LazyLock;

use regex::Regex;

use super::Verdict;
use super::task::Project;
use crate::sandbox::{Ending, Job, Sandbox};

/// `shell` is `sh -c`, with Python's toolchain.
pub(super) fn check(
    sandbox: &Sandbox,
    shell: &Job,
    project: &Project,
    program: &str,
) -> Result<Verdict, String> {
    let mut job = shell.clone().with_arguments([&project.test_command]);
    job.files.extend(
        project.files.iter().cloned().chain([(project.solution_file.clone(), program.into())]),
    );
    let outcome = sandbox.run(&job, &[])?;
    let complains = |status, ending| {
        outcome.ending == Ending::Exited(status)
            && outcome.stdout.is_empty()
            && String::from_utf8_lossy(&outcome.stderr).trim_end().ends_with(ending)
    };
    if complains(127, "not found") || complains(1, ": No module named pytest") {
        return Err(format!(
            "the test command cannot start: it {}; set virtualenv to one that has it",
            outcome.summary()
        ));
    }
    let (passed, total) = match project.test_command.contains("pytest") {
        true => pytest_counts(&String::from_utf8_lossy(&outcome.stdout)),
        false => (usize::from(outcome.succeeded()), 1),
    };
    // A failing status is never a full pass, and no test at all is none.
    let total = total.max(passed + usize::from(!outcome.succeeded())).max(1);
    Ok(Verdict { passed, total, hit_limit: outcome.hit_limit() })
}

/// From pytest's last line, which a solution that exits early never lets it print.
fn pytest_counts(output: &str) -> (usize, usize) {
    static COUNT: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"\b([0-9]{1,6}) (passed|failed|error|skipped|xfailed)").expect("it is valid")
    });
    let last = output.trim_end().lines().last().unwrap_or_default();
    COUNT.captures_iter(last).fold((0, 0), |(passed, total), found| {
        let count = found[1].parse().unwrap_or(0);
        (passed + if &found[2] == "passed" { count } else { 0 }, total + count)
    })
}
