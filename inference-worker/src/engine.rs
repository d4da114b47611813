//! The thread that owns the scheduler and the device.

use std::sync::Arc;

use rollcage_model::Kept;
use rollcage_proto::v1::Trajectory;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tonic::Status;

use crate::capacity::Capacity;
use crate::decoder::SharedDecoder;
use crate::job::Job;
use crate::metrics::{self, COMPUTED_TOKENS, IN_FLIGHT, PAGES_USED, TOKENS};
use crate::scheduler::{self, Failure, Scheduler};
use crate::weights::Lease;

/// Requests in the scheduler; as many again may wait for a place.
const MAX_REQUESTS: usize = 512;
/// Over all requests. Each takes about a kilobyte before it has a token.
const MAX_HELD_SEQUENCES: usize = 1 << 18;

struct Caller {
    /// Held until the request ends, so it finishes on the weights that it started with.
    weights: Arc<Lease>,
    reply: oneshot::Sender<Result<Vec<Trajectory>, Failure>>,
    _places: OwnedSemaphorePermit,
}

/// The thread ends when this is dropped.
pub(crate) struct Engine {
    requests: mpsc::Sender<(Vec<Job>, Caller)>,
    /// One for each sequence that the worker may still take on.
    places: Arc<Semaphore>,
    pages: usize,
}

impl Engine {
    pub(crate) fn start(
        decoder: SharedDecoder,
        capacity: Capacity,
        batch_tokens: usize,
    ) -> std::io::Result<Self> {
        let (requests, inbox) = mpsc::channel(MAX_REQUESTS);
        let pages = capacity.pages;
        metrics::add_worker(pages);
        let scheduler = Scheduler::new(capacity, batch_tokens);
        std::thread::Builder::new()
            .name("engine".into())
            .spawn(move || work(inbox, scheduler, decoder))?;
        Ok(Self { requests, places: Arc::new(Semaphore::new(MAX_HELD_SEQUENCES)), pages })
    }

    /// Gives the trajectories of all of a request's jobs, in order. Dropping the future cancels the
    /// request at the next step.
    pub(crate) fn submit(
        &self,
        jobs: Vec<Job>,
        weights: Arc<Lease>,
    ) -> Result<impl Future<Output = Result<Vec<Trajectory>, Status>> + use<>, Status> {
        for job in &jobs {
            let needed = scheduler::least_pages(job);
            if needed > self.pages {
                return Err(Status::failed_precondition(format!(
                    "a prompt of {} tokens and a reply of up to {} need {needed} pages of KV cache, but there \
                 are {}; raise worker.kv_cache_mib, or lower the reply's limit",
                    job.prompt.len(),
                    job.max_new_tokens,
                    self.pages
                )));
            }
        }
        let stopped = || Status::unavailable("the worker is stopping");
        let full = || Status::resource_exhausted("the worker's queue is full");
        let prompt_tokens: usize = jobs.iter().map(|job| job.prompt.len()).sum();
        let sequences: usize = jobs.iter().map(|job| job.members.len()).sum();
        let places = self.places.clone().try_acquire_many_owned(sequences as u32);
        let (reply, answer) = oneshot::channel();
        let caller = Caller { weights, reply, _places: places.map_err(|_| full())? };
        self.requests.try_send((jobs, caller)).map_err(|error| match error {
            mpsc::error::TrySendError::Full(_) => full(),
            mpsc::error::TrySendError::Closed(_) => stopped(),
        })?;
        let in_flight = IN_FLIGHT.hold();
        Ok(async move {
            let _in_flight = in_flight;
            let answer = answer.await.map_err(|_| stopped())?;
            let trajectories = answer.map_err(status_of)?;
            let lengths = trajectories.iter().map(|trajectory| trajectory.tokens.len());
            TOKENS.add(["prompt"], prompt_tokens as f64);
            TOKENS.add(["completion"], lengths.sum::<usize>() as f64);
            Ok(trajectories)
        })
    }

    /// Completes if the thread dies.
    pub(crate) async fn died(&self) {
        self.requests.closed().await;
    }
}

fn status_of(failure: Failure) -> Status {
    match failure {
        Failure::NotFinite => Status::internal(
            "the model's output is not finite; if training diverged, lower the learning rate",
        ),
        Failure::TooManyKept => Status::invalid_argument(
            "the tokens that survive the top-k or top-p cut do not fit in one answer; cut harder, or ask for fewer or shorter completions",
        ),
    }
}

fn work(
    mut inbox: mpsc::Receiver<(Vec<Job>, Caller)>,
    mut scheduler: Scheduler<Caller>,
    decoder: SharedDecoder,
) {
    let mut available = scheduler.available_pages();
    loop {
        while scheduler.len() < MAX_REQUESTS
            && let Ok((jobs, caller)) = inbox.try_recv()
        {
            scheduler.add(jobs, &caller.weights.clone().digest, caller);
        }
        for (caller, result) in scheduler.retire(|caller| caller.reply.is_closed()) {
            // A caller that has just gone away is no error.
            caller.reply.send(result).ok();
        }
        let before = std::mem::replace(&mut available, scheduler.available_pages());
        PAGES_USED.shift([], before as f64 - available as f64);
        let Some((step, caller)) = scheduler.plan() else {
            // A trainer in this process needs the most memory just when nothing is sampled.
            for kept in [Kept::All, Kept::Window] {
                decoder.lock().discard(kept, scheduler.free_pages(kept));
            }
            let Some((jobs, caller)) = inbox.blocking_recv() else { return };
            scheduler.add(jobs, &caller.weights.clone().digest, caller);
            continue;
        };
        let answers = decoder.lock().run(&step, &caller.weights);
        COMPUTED_TOKENS.add([], step.tokens.len() as f64);
        scheduler.record(&step, answers);
    }
}
