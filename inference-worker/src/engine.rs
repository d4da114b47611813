//! The thread that owns the scheduler and the device.

use std::sync::Arc;

use rollcage_proto::v1::Trajectory;
use tokio::sync::{mpsc, oneshot};
use tonic::Status;

use crate::decoder::Decoder;
use crate::job::Job;
use crate::metrics::{self, IN_FLIGHT, PAGES_USED, TOKENS};
use crate::scheduler::{self, NotFinite, Scheduler};
use crate::weights::Weights;

/// Jobs in the scheduler; as many again may wait for a place.
const MAX_JOBS: usize = 512;
const NOT_FINITE: &str =
    "the model's output is not finite; if training diverged, lower the learning rate";

struct Caller {
    /// Held until the job ends, so it finishes on the weights that it started with.
    weights: Arc<Weights>,
    reply: oneshot::Sender<Result<Vec<Trajectory>, NotFinite>>,
}

/// The thread ends when this is dropped.
pub(crate) struct Engine {
    jobs: mpsc::Sender<(Job, Caller)>,
    pages: usize,
}

impl Engine {
    pub(crate) fn start(
        decoder: Box<dyn Decoder>,
        pages: usize,
        batch_tokens: usize,
    ) -> std::io::Result<Self> {
        let (jobs, inbox) = mpsc::channel(MAX_JOBS);
        metrics::add_worker(pages);
        let scheduler = Scheduler::new(pages, batch_tokens);
        std::thread::Builder::new()
            .name("engine".into())
            .spawn(move || work(inbox, scheduler, decoder))?;
        Ok(Self { jobs, pages })
    }

    /// Dropping the future cancels the job at the next step.
    pub(crate) fn submit(
        &self,
        job: Job,
        weights: Arc<Weights>,
    ) -> Result<impl Future<Output = Result<Vec<Trajectory>, Status>> + use<>, Status> {
        let needed = scheduler::least_pages(&job);
        if needed > self.pages {
            return Err(Status::failed_precondition(format!(
                "a prompt of {} tokens and a reply of up to {} need {needed} pages of KV cache, but there \
                 are {}; raise worker.kv_cache_mib, or lower the reply's limit",
                job.prompt.len(),
                job.max_new_tokens,
                self.pages
            )));
        }
        let stopped = || Status::unavailable("the worker is stopping");
        let ((reply, answer), prompt_tokens) = (oneshot::channel(), job.prompt.len());
        self.jobs.try_send((job, Caller { weights, reply })).map_err(|error| match error {
            mpsc::error::TrySendError::Full(_) => {
                Status::resource_exhausted("the worker's queue is full")
            }
            mpsc::error::TrySendError::Closed(_) => stopped(),
        })?;
        let in_flight = IN_FLIGHT.hold();
        Ok(async move {
            let _in_flight = in_flight;
            let answer = answer.await.map_err(|_| stopped())?;
            let trajectories = answer.map_err(|NotFinite| Status::internal(NOT_FINITE))?;
            let lengths = trajectories.iter().map(|trajectory| trajectory.tokens.len());
            TOKENS.add(["prompt"], prompt_tokens as f64);
            TOKENS.add(["completion"], lengths.sum::<usize>() as f64);
            Ok(trajectories)
        })
    }

    /// Completes if the thread dies.
    pub(crate) async fn died(&self) {
        self.jobs.closed().await;
    }
}

fn work(
    mut inbox: mpsc::Receiver<(Job, Caller)>,
    mut scheduler: Scheduler<Caller>,
    mut decoder: Box<dyn Decoder>,
) {
    let mut available = scheduler.available_pages();
    loop {
        while scheduler.len() < MAX_JOBS
            && let Ok((job, caller)) = inbox.try_recv()
        {
            scheduler.add(job, &caller.weights.clone().digest, caller);
        }
        for (caller, result) in scheduler.retire(|caller| caller.reply.is_closed()) {
            // A caller that has just gone away is no error.
            caller.reply.send(result).ok();
        }
        let before = std::mem::replace(&mut available, scheduler.available_pages());
        PAGES_USED.shift([], before as f64 - available as f64);
        // A step has one adapter. Taking the oldest job's means that no job waits for ever.
        let Some(weights) = scheduler.oldest().map(|caller| caller.weights.clone()) else {
            // A trainer in this process needs the most memory just when nothing is sampled.
            decoder.discard(scheduler.free_pages());
            let Some((job, caller)) = inbox.blocking_recv() else { return };
            scheduler.add(job, &caller.weights.clone().digest, caller);
            continue;
        };
        let step = scheduler.plan(|caller| caller.weights.digest == weights.digest);
        let answers = decoder.run(&step, &weights);
        scheduler.record(&step, answers);
    }
}
