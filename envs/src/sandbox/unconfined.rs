//! Runs a job with no sandbox, limited only in time and output.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::process::{Child, ExitStatus};
use std::thread::sleep;
use std::time::{Duration, Instant};

use super::{Ending, Input, Job, Outcome, bytes};

pub(super) fn run(job: &Job, input: Input) -> io::Result<Outcome> {
    let scratch = tempfile::tempdir()?;
    let folder = job.folder.as_deref().unwrap_or(scratch.path());
    job.write_files(folder)?;
    let (stdout, stderr) = (tempfile::tempfile()?, tempfile::tempfile()?);
    let mut command = job.command(folder)?;
    command.stdin(input.open(tempfile::tempfile)?);
    command.stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
    #[cfg(unix)]
    std::os::unix::process::CommandExt::process_group(&mut command, 0);

    let (mut child, start, most) = (command.spawn()?, Instant::now(), bytes(job.limits.output_mib));
    let mut watch = || loop {
        let status = child.try_wait()?;
        if stdout.metadata()?.len() + stderr.metadata()?.len() > most {
            return Ok(Ending::TooMuchOutput);
        }
        match status {
            Some(status) => return Ok(ending(status)),
            None if start.elapsed().as_secs_f64() > job.limits.timeout_seconds => {
                return Ok(Ending::OutOfTime);
            }
            None => sleep(Duration::from_millis(2)),
        }
    };
    let ending: io::Result<_> = watch();
    end(child)?;
    let read = |mut file: File| {
        let mut start = Vec::new();
        file.rewind().and_then(|()| file.take(most).read_to_end(&mut start)).map(|_| start)
    };
    Ok(Outcome { ending: ending?, stdout: read(stdout)?, stderr: read(stderr)? })
}

fn ending(status: ExitStatus) -> Ending {
    #[cfg(unix)]
    if let Some(signal) = std::os::unix::process::ExitStatusExt::signal(&status) {
        return Ending::Signalled(signal);
    }
    Ending::Exited(status.code().unwrap_or(1))
}

fn end(mut child: Child) -> io::Result<ExitStatus> {
    #[cfg(unix)]
    {
        use rustix::process::{Pid, Signal, kill_process_group};
        kill_process_group(Pid::from_child(&child), Signal::KILL).ok();
    }
    child.kill().ok();
    child.wait()
}
