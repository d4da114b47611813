//! A library of collectives, on a thread of its own: MPI wants all its calls from one, and a call
//! that waits for a dead rank never returns, which must not keep this process from ending.

use std::time::Duration;

use burn::tensor::TensorData;
use rollcage_kernels::Loan;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use super::alarm::Alarm;
use crate::Error;

/// How long a library gets to give up after a failure.
const ABORT_TIME: Duration = Duration::from_secs(2);
/// NCCL's search of the topology recurses deeper than the 2 MiB of a Rust thread allow.
const STACK_BYTES: usize = 8 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operation {
    /// Every rank gets the lead's vector.
    Broadcast,
    /// Every rank gets the sum of all the ranks' vectors, which are f32.
    Sum,
    /// Every rank gets its own part of that sum.
    Scatter,
    /// Every rank gets all the ranks' vectors, one after another.
    Gather,
}

impl Operation {
    pub(super) fn target_len(self, source_len: usize, ranks: usize) -> usize {
        match self {
            Self::Broadcast | Self::Sum => source_len,
            Self::Scatter => source_len / ranks,
            Self::Gather => source_len * ranks,
        }
    }
}

/// What a collective reads and fills. Numbers of 16 bits travel in pairs, as words of 32.
#[cfg_attr(
    not(all(feature = "cuda", feature = "mpi")),
    expect(dead_code, reason = "each is for one library")
)]
pub(super) enum Buffers {
    Host {
        source: TensorData,
        target: TensorData,
    },
    /// The source has this many words.
    Device {
        loan: Loan,
        words: usize,
    },
}

/// With the target, if that is on the host.
pub(crate) type Answer = oneshot::Receiver<Result<Option<TensorData>, String>>;

/// Every rank makes the same calls, with vectors of one length.
pub(super) trait Communicator {
    /// Which kind of [`Buffers`] it takes.
    fn is_on_device(&self) -> bool;
    /// Returns the target, if that is on the host.
    fn run(&mut self, operation: Operation, buffers: Buffers)
    -> Result<Option<TensorData>, String>;
    /// Called only if all ranks are alive and call it too.
    fn finish(&mut self) {}
}

pub(super) type Opened<T> = Result<(Box<dyn Communicator>, T), String>;
type Job = Box<dyn FnOnce(&mut dyn Communicator) + Send>;

pub(super) struct Library {
    pub(super) is_on_device: bool,
    /// A pass waits for one layer's before it starts those of the next, so they are few.
    jobs: mpsc::UnboundedSender<Job>,
    /// Fails once the thread has dropped its communicator.
    ended: oneshot::Receiver<()>,
    alarm: Alarm,
    patience: Duration,
}

/// What the thread answers, unless a rank is lost or it takes longer than `patience`.
async fn answer<T>(
    answer: oneshot::Receiver<T>,
    alarm: &Alarm,
    patience: Duration,
) -> Result<T, Error> {
    let answer = alarm.unless_raised(timeout(patience, answer)).await?;
    answer.ok().and_then(Result::ok).ok_or_else(|| {
        let seconds = patience.as_secs();
        alarm.lose(&format!(
            "a collective did not end in {seconds} s, so check the network between the ranks"
        ))
    })
}

impl Library {
    /// `patience` is for `open`, and then for each call.
    pub(super) async fn start<T: Send + 'static>(
        open: impl FnOnce() -> Opened<T> + Send + 'static,
        alarm: &Alarm,
        patience: [Duration; 2],
    ) -> Result<(Self, T), Error> {
        let (jobs, mut queued) = mpsc::unbounded_channel::<Job>();
        let ((report, opened), (alive, ended)) = (oneshot::channel(), oneshot::channel());
        let work = move || {
            let _alive = alive;
            match open() {
                Ok((mut communicator, found)) => {
                    report.send(Ok((communicator.is_on_device(), found))).ok();
                    while let Some(job) = queued.blocking_recv() {
                        job(communicator.as_mut());
                    }
                }
                Err(why) => drop(report.send(Err(why))),
            }
        };
        std::thread::Builder::new().stack_size(STACK_BYTES).spawn(work).map_err(|error| {
            Error::Ranks(format!("cannot start a thread for the collectives: {error}"))
        })?;
        let (is_on_device, found) =
            answer(opened, alarm, patience[0]).await?.map_err(Error::Ranks)?;
        Ok((Self { is_on_device, jobs, ended, alarm: alarm.clone(), patience: patience[1] }, found))
    }

    /// Calls run in the order in which they start.
    pub(super) fn start_call(&self, operation: Operation, buffers: Buffers) -> Answer {
        let (report, outcome) = oneshot::channel();
        let job: Job = Box::new(move |communicator| {
            report.send(communicator.run(operation, buffers)).ok();
        });
        self.jobs.send(job).ok();
        outcome
    }

    pub(super) async fn finish_call(&self, outcome: Answer) -> Result<Option<TensorData>, Error> {
        answer(outcome, &self.alarm, self.patience).await?.map_err(|why| self.alarm.lose(&why))
    }

    pub(super) async fn close(self, is_orderly: bool) {
        let Self { jobs, ended, patience, .. } = self;
        if is_orderly {
            jobs.send(Box::new(|communicator| communicator.finish())).ok();
        }
        drop(jobs);
        timeout(if is_orderly { patience } else { ABORT_TIME }, ended).await.ok();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_library_may_use_most_of_an_8_mib_stack() {
        let open = || -> Opened<()> {
            let mut frame = [0_u8; 7 << 20];
            Err(format!("{} bytes", std::hint::black_box(&mut frame).len()))
        };
        let started = Library::start(open, &Alarm::default(), [Duration::from_secs(600); 2]).await;
        assert_eq!(started.err().unwrap().to_string(), "7340032 bytes");
    }
}
