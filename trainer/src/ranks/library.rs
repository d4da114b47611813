//! A library of collectives, on a thread of its own: MPI wants all its calls from one, and a call
//! that waits for a dead rank never returns, which must not keep this process from ending.

use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use super::alarm::Alarm;
use crate::Error;

/// How long a library gets to give up after a failure.
const ABORT_TIME: Duration = Duration::from_secs(2);
/// NCCL's search of the topology recurses deeper than the 2 MiB of a Rust thread allow.
const STACK_BYTES: usize = 8 << 20;

/// Every rank makes the same calls, with vectors of one length.
pub(super) trait Communicator {
    /// Replaces `values` with the lead's.
    fn broadcast(&mut self, values: &mut [f32]) -> Result<(), String>;
    /// Replaces `values` with the sum of everyone's.
    fn sum(&mut self, values: &mut [f32]) -> Result<(), String>;
    /// Called only if all ranks are alive and call it too.
    fn finish(&mut self) {}
}

pub(super) type Opened<T> = Result<(Box<dyn Communicator>, T), String>;
type Job = Box<dyn FnOnce(&mut dyn Communicator) + Send>;

pub(super) struct Library {
    jobs: mpsc::Sender<Job>,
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
        let (jobs, mut queued) = mpsc::channel::<Job>(1);
        let ((report, opened), (alive, ended)) = (oneshot::channel(), oneshot::channel());
        let work = move || {
            let _alive = alive;
            match open() {
                Ok((mut communicator, found)) => {
                    report.send(Ok(found)).ok();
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
        let found = answer(opened, alarm, patience[0]).await?.map_err(Error::Ranks)?;
        Ok((Self { jobs, ended, alarm: alarm.clone(), patience: patience[1] }, found))
    }

    async fn call(
        &self,
        mut values: Vec<f32>,
        call: fn(&mut dyn Communicator, &mut [f32]) -> Result<(), String>,
    ) -> Result<Vec<f32>, Error> {
        let (report, outcome) = oneshot::channel();
        let job: Job = Box::new(move |communicator| {
            report.send(call(communicator, &mut values).map(|()| values)).ok();
        });
        self.jobs.send(job).await.ok();
        answer(outcome, &self.alarm, self.patience).await?.map_err(|why| self.alarm.lose(&why))
    }

    pub(super) async fn broadcast(&self, values: Vec<f32>) -> Result<Vec<f32>, Error> {
        self.call(values, |communicator, values| communicator.broadcast(values)).await
    }

    pub(super) async fn sum(&self, values: Vec<f32>) -> Result<Vec<f32>, Error> {
        self.call(values, |communicator, values| communicator.sum(values)).await
    }

    pub(super) async fn close(self, is_orderly: bool) {
        let Self { jobs, ended, patience, .. } = self;
        if is_orderly {
            jobs.send(Box::new(|communicator| communicator.finish())).await.ok();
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
