//! Continuous batching over a paged KV cache.
//!
//! A job's prompt has one set of pages, which all its members read. Sequences run in an order of
//! priority, and take pages from the last in that order when there are none free. An evicted sequence
//! is computed again later, to the same bits, so neither the order nor the budget changes a result.
//!
//! The order is that of a queue of requests, but for a request with many sequences. Those are cut
//! into slices: every request's first slice comes before any second one, and a request goes to the
//! back of the queue each time that a slice's worth has finished.

use std::ops::Range;
use std::sync::Arc;

use rollcage_kernels::{Carry, Decoded, PAGE_TOKENS, Run};
use rollcage_model::Kept;
use rollcage_proto::MAX_PROMPT_ROUTES;
use rollcage_proto::v1::{FinishReason, Trajectory};

use crate::cached::Cached;
use crate::capacity::Capacity;
use crate::job::{Job, Question};
use crate::limits::MAX_KEPT_IDS;
use crate::pages::{Need, Pages};
use crate::routes::Routes;

/// A group of the usual size is one slice, so that groups finish in the order in which they came.
const MAX_SLICE: usize = 64;
/// A step, and the cache, have room for at least this many slices.
const LEAST_SLICES: usize = 4;
/// A request of several slices takes turns of this many steps with those for other weights.
const STEPS_PER_TURN: u64 = 16;

/// One pass through the model.
#[derive(Default)]
pub(crate) struct Step {
    pub(crate) tokens: Vec<u32>,
    pub(crate) runs: Vec<Run>,
    /// If windowed layers have pages of their own, the one for each page of the runs.
    pub(crate) window_pages: Option<Arc<Vec<usize>>>,
    /// If the model has recurrent layers, one for each run.
    pub(crate) carries: Vec<Carry>,
    /// Each with the row whose output answers it.
    pub(crate) questions: Vec<(usize, Question)>,
    /// The job and the member that asked each question.
    askers: Vec<(Address, usize)>,
    /// The states that replies will need in the next step, whose prompts end in this one.
    promised_states: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Failure {
    /// The model's output was NaN or infinite.
    NotFinite,
    /// The survivors of its cuts outgrew an answer.
    TooManyKept,
}

struct Active {
    job: Job,
    /// The prompt, then each member.
    cached: Vec<Cached>,
    /// The members that were not finished before this step, in order.
    unfinished: Vec<usize>,
}

impl Active {
    fn release(&mut self, pages: &mut Pages) {
        self.cached.iter_mut().for_each(|cached| cached.release(pages));
    }

    fn finish_member(&mut self, member: usize, pages: &mut Pages) {
        let (prompt, members) = self.cached.split_first_mut().expect("the prompt comes first");
        let reply = &self.job.members[member].trajectory;
        // A reply may be in the prompt of a next turn, but one of a group that was cut short has none.
        let may_go_on = match reply.finish_reason() {
            FinishReason::Stop => true,
            FinishReason::Length => members.len() == 1,
            FinishReason::Unspecified => false,
        };
        if may_go_on {
            members[member].publish_after(prompt, pages, &reply.tokens);
        }
        members[member].release(pages);
        self.unfinished.retain(|&other| other != member);
        if self.unfinished.is_empty() {
            self.release(pages);
        }
    }
}

struct Request<T> {
    jobs: Vec<Active>,
    weights_digest: String,
    /// The sequences that have finished since it joined the back of the queue.
    finished_in_turn: usize,
    kept_ids: usize,
    failure: Option<Failure>,
    tag: T,
}

/// Where a job is, until the queue next changes.
#[derive(Clone, Copy)]
struct Address {
    request: usize,
    job: usize,
}

struct Slice {
    address: Address,
    /// How many slices of its request come before it.
    rank: usize,
    /// A part of the job's `unfinished`. The prompt belongs to the part that starts at 0.
    members: Range<usize>,
}

/// `T` is whatever the caller keeps with each request.
pub(crate) struct Scheduler<T> {
    queue: Vec<Request<T>>,
    pages: Pages,
    /// If the model has experts.
    routes: Option<Routes>,
    batch_tokens: usize,
    slice_len: usize,
    slice_pages: usize,
    steps: u64,
}

/// The pages without which a job could not finish even alone.
pub(crate) fn least_pages(job: &Job) -> usize {
    job.prompt.len().div_ceil(PAGE_TOKENS)
        + job.max_new_tokens.saturating_sub(1).div_ceil(PAGE_TOKENS)
}

impl<T> Scheduler<T> {
    pub(crate) fn new(capacity: Capacity, batch_tokens: usize) -> Self {
        let slice_len = (batch_tokens / LEAST_SLICES).clamp(1, MAX_SLICE);
        Self {
            queue: Vec::new(),
            pages: Pages::new(capacity),
            routes: capacity.routing.map(|routing| Routes::new(routing, capacity.pages)),
            batch_tokens,
            slice_len,
            slice_pages: capacity.room(Kept::Window) / LEAST_SLICES,
            steps: 0,
        }
    }

    /// Adds a request. The cache must have at least the [`least_pages`] of each job.
    pub(crate) fn add(&mut self, jobs: Vec<Job>, weights_digest: &str, tag: T) {
        self.pages.expect(weights_digest);
        let activate = |job: Job| Active {
            cached: (0..=job.members.len()).map(|_| Cached::default()).collect(),
            unfinished: (0..job.members.len())
                .filter(|&at| !job.members[at].is_finished())
                .collect(),
            job,
        };
        let jobs = jobs.into_iter().map(activate).collect();
        self.queue.push(Request {
            jobs,
            weights_digest: weights_digest.into(),
            finished_in_turn: 0,
            kept_ids: 0,
            failure: None,
            tag,
        });
    }

    pub(crate) fn len(&self) -> usize {
        self.queue.len()
    }

    pub(crate) fn available_pages(&self) -> usize {
        self.pages.available()
    }

    pub(crate) fn free_pages(&self, kept: Kept) -> &[usize] {
        self.pages.free(kept)
    }

    /// Removes the requests that are over, and those that `cancelled` picks.
    pub(crate) fn retire(
        &mut self,
        cancelled: impl Fn(&T) -> bool,
    ) -> Vec<(T, Result<Vec<Trajectory>, Failure>)> {
        let mut finished = Vec::new();
        let mut to_the_back = Vec::new();
        for mut request in std::mem::take(&mut self.queue) {
            let is_over = request.failure.is_some()
                || request.jobs.iter().all(|active| active.unfinished.is_empty());
            if is_over || cancelled(&request.tag) {
                request.jobs.iter_mut().for_each(|active| active.release(&mut self.pages));
                if is_over {
                    let members = request.jobs.into_iter().flat_map(|active| active.job.members);
                    let trajectories = members.map(|member| member.trajectory).collect();
                    finished.push((request.tag, request.failure.map_or(Ok(trajectories), Err)));
                }
            } else if request.finished_in_turn >= self.slice_len {
                request.finished_in_turn = 0;
                to_the_back.push(request);
            } else {
                self.queue.push(request);
            }
        }
        self.queue.append(&mut to_the_back);
        finished
    }

    /// The next step, with the tag of a request whose weights it needs. [`Self::retire`] must come
    /// before it, and [`Self::record`] after.
    pub(crate) fn plan(&mut self) -> Option<(Step, &T)> {
        let front = self.queue.first()?;
        let slices = self.slices();
        self.steps += 1;
        // A step has one adapter. Taking that of the front means that no request waits for ever.
        let is_large = slices.iter().any(|slice| slice.address.request == 0 && slice.rank > 0);
        let gives_way = is_large && self.steps / STEPS_PER_TURN % 2 == 1;
        let other = self.queue.iter().position(|it| it.weights_digest != front.weights_digest);
        if gives_way && let Some(other) = other {
            let step = self.plan_with_weights_of(other, &slices);
            if !step.tokens.is_empty() {
                return Some((step, &self.queue[other].tag));
            }
        }
        Some((self.plan_with_weights_of(0, &slices), &self.queue[0].tag))
    }

    /// All unfinished sequences, in the order of their priority.
    fn slices(&self) -> Vec<Slice> {
        let mut slices = Vec::new();
        for (request, Request { jobs, .. }) in self.queue.iter().enumerate() {
            let first = slices.len();
            for (job, active) in jobs.iter().enumerate() {
                let mut members = 0..self.first_slice_len(active);
                while !members.is_empty() {
                    let next =
                        members.end..active.unfinished.len().min(members.end + self.slice_len);
                    let rank = slices.len() - first;
                    slices.push(Slice { address: Address { request, job }, rank, members });
                    members = next;
                }
            }
        }
        slices.sort_by_key(|slice| slice.rank);
        slices
    }

    /// A job of several slices leaves most of the cache, too, to the first slices of others.
    fn first_slice_len(&self, Active { job, unfinished, .. }: &Active) -> usize {
        if unfinished.len() <= self.slice_len {
            return unfinished.len();
        }
        let mut pages = 0;
        let fitting = unfinished[..self.slice_len].iter().take_while(|&&member| {
            pages += job.members[member].inputs().len().div_ceil(PAGE_TOKENS);
            pages <= self.slice_pages
        });
        fitting.count().max(1)
    }

    fn active(&mut self, address: Address) -> &mut Active {
        &mut self.queue[address.request].jobs[address.job]
    }

    fn plan_with_weights_of(&mut self, leader: usize, slices: &[Slice]) -> Step {
        let mut step = Step::default();
        // The slices past this one have given up all their pages.
        let mut end = slices.len();
        for (index, slice) in slices.iter().enumerate() {
            let digest = &self.queue[slice.address.request].weights_digest;
            if *digest != self.queue[leader].weights_digest {
                continue;
            }
            let mut later = &slices[index + 1..end.max(index + 1)];
            if self.plan_slice(slice, &mut later, &mut step).is_none() {
                break;
            }
            end = index + 1 + later.len();
        }
        step.window_pages = self.pages.windows.as_ref().map(|windows| windows.of_page.clone());
        step
    }

    /// `None` when the step or the cache is full, so that nothing later may run.
    fn plan_slice(&mut self, slice: &Slice, later: &mut &[Slice], step: &mut Step) -> Option<()> {
        let address = slice.address;
        let prompt_len = self.active(address).job.prompt.len();
        // Only a job's first slice computes its prompt.
        if slice.members.start == 0 {
            self.slide_window(address, 0);
        }
        if self.active(address).cached[0].len < prompt_len {
            self.leaves_promised_states(step).then_some(())?;
            self.share_prefix(address);
            if self.must_wait(address, 0) {
                return Some(());
            }
            let fed = self.feed(slice, 0, later, step)?;
            // A pass writes its keys and values before it reads any, so they can be shared at once.
            let Active { job, cached, .. } = &mut self.queue[address.request].jobs[address.job];
            cached[0].publish(&mut self.pages, &job.prompt);
            (fed.end == prompt_len).then_some(())?;
            for member in 0..self.active(address).job.members.len() {
                self.ask(address, member, 0, step.tokens.len() - 1, step);
            }
            if self.active(address).job.max_new_tokens > 1 {
                step.promised_states += slice.members.len();
            }
        }
        for at in slice.members.clone() {
            let member = self.active(address).unfinished[at];
            if self.must_wait(address, member + 1) {
                continue;
            }
            let first_row = step.tokens.len();
            self.slide_window(address, member + 1);
            for (row, input) in (first_row..).zip(self.feed(slice, member + 1, later, step)?) {
                self.ask(address, member, input + 1, row, step);
            }
        }
        Some(())
    }

    /// A prompt that took one of those would only be evicted, and computed again.
    fn leaves_promised_states(&self, step: &Step) -> bool {
        let Some(states) = &self.pages.states else { return true };
        step.promised_states == 0 || states.available() > step.promised_states
    }

    /// Whether the state that a sequence goes on from is only made in the planned step.
    fn must_wait(&self, address: Address, sequence: usize) -> bool {
        let cached = &self.queue[address.request].jobs[address.job].cached;
        let from = cached[sequence].state().or(cached[0].state());
        from.zip(self.pages.states.as_ref()).is_some_and(|(slot, states)| states.is_pending(slot))
    }

    fn slide_window(&mut self, address: Address, sequence: usize) {
        let active = &mut self.queue[address.request].jobs[address.job];
        active.cached[sequence].slide_window(&mut self.pages);
    }

    fn share_prefix(&mut self, address: Address) {
        let Request { jobs, weights_digest, .. } = &mut self.queue[address.request];
        let Active { job, cached, .. } = &mut jobs[address.job];
        // Whatever it shares, the job has to be able to finish alone.
        let spare_pages = self.pages.count() - least_pages(job);
        cached[0].share(&mut self.pages, weights_digest, &job.prompt, spare_pages);
    }

    fn ask(
        &mut self,
        address: Address,
        member: usize,
        position: usize,
        row: usize,
        step: &mut Step,
    ) {
        let Job { members, distribution, .. } = &mut self.active(address).job;
        // After an eviction, positions that are settled pass through again.
        if position >= members[member].settled() && !members[member].is_finished() {
            step.questions.push((row, members[member].question(position, distribution)));
            step.askers.push((address, member));
        }
    }

    /// Adds as many of a sequence's uncached tokens as the step has room for, and returns which.
    fn feed(
        &mut self,
        slice: &Slice,
        sequence: usize,
        later: &mut &[Slice],
        step: &mut Step,
    ) -> Option<Range<usize>> {
        fn inputs(job: &Job, sequence: usize) -> &[u32] {
            sequence.checked_sub(1).map_or(&job.prompt, |member| job.members[member].inputs())
        }
        // A prompt's last token asks a question for each member, and each is a row of the last layer.
        let rows = step.tokens.len().max(step.questions.len());
        let room = self.batch_tokens.checked_sub(rows).filter(|&room| room > 0)?;
        let Active { job, cached, .. } = &self.queue[slice.address.request].jobs[slice.address.job];
        let known = inputs(job, sequence).len();
        let fed = cached[sequence].len..known.min(cached[sequence].len + room);
        // Pages for all that is known, so that an evicted sequence waits until it can stay.
        let need = cached[sequence].need(&self.pages, fed.end, known);
        self.make_room(slice, sequence, need, later)?;
        let states = self.pages.states.as_ref();
        (need.states == 0 || states.is_some_and(|states| states.can_take())).then_some(())?;

        let Active { job, cached, .. } =
            &mut self.queue[slice.address.request].jobs[slice.address.job];
        cached[sequence].grow(&mut self.pages, fed.end, known);
        if !fed.is_empty() {
            let own = cached[sequence].extents().filter(|_| sequence > 0);
            step.runs
                .push(Run { rows: fed.len(), context: cached[0].extents().chain(own).collect() });
            step.tokens.extend(&inputs(job, sequence)[fed.clone()]);
            let of_prompt = cached[0].state();
            step.carries.extend(match sequence {
                0 => cached[0].carry_prompt(&mut self.pages, &job.prompt, fed.clone()),
                _ => cached[sequence].carry(&mut self.pages, of_prompt, fed.len()),
            });
        }
        Some(fed)
    }

    /// Slices that give up all their pages for it are taken off the end of `later`.
    fn make_room(
        &mut self,
        slice: &Slice,
        sequence: usize,
        need: Need,
        later: &mut &[Slice],
    ) -> Option<()> {
        while let Some((last, others)) = later.split_last()
            && !self.evict(last, 0, need)
        {
            *later = others;
        }
        self.evict(slice, sequence + 1, need).then_some(())
    }

    /// Evicts the slice's sequences, from its last down to `lowest`, until the cache can meet
    /// `need`. Returns whether it can.
    fn evict(&mut self, slice: &Slice, lowest: usize, need: Need) -> bool {
        let Active { cached, unfinished, .. } =
            &mut self.queue[slice.address.request].jobs[slice.address.job];
        let members = unfinished[slice.members.clone()].iter().rev().map(|member| member + 1);
        let prompt = (slice.members.start == 0).then_some(0);
        for sequence in members.chain(prompt) {
            if sequence < lowest || self.pages.can_meet(need) {
                break;
            }
            cached[sequence].release(&mut self.pages);
        }
        self.pages.can_meet(need)
    }

    /// What was `drawn` is in the order of the step's questions.
    pub(crate) fn record(&mut self, step: &Step, Decoded { drawn, routes }: Decoded) {
        if let Some(states) = &mut self.pages.states {
            states.end_step();
        }
        let of_rows = self.routes.as_mut().map(|kept| kept.keep(&step.runs, &routes));
        let askers = step.askers.iter().zip(&step.questions);
        for ((&(address, member), &(row, _)), mut answer) in askers.zip(drawn) {
            let request = &mut self.queue[address.request];
            let active = &mut request.jobs[address.job];
            if let (Some(kept), Some(of_rows), true) =
                (&self.routes, &of_rows, active.job.wants_routes)
            {
                let taken = &mut active.job.members[member].trajectory.routes;
                if member == 0 && taken.is_empty() {
                    *taken = kept.of_prompt(active.cached[0].extents(), MAX_PROMPT_ROUTES);
                }
                taken.push(of_rows[row].clone());
            }
            // A watcher has no use for what survived a cut.
            if active.job.watcher.is_some() {
                answer.kept = None;
            }
            request.kept_ids += answer.kept.as_ref().map_or(0, Vec::len);
            if !answer.logprob.is_finite() {
                request.failure = Some(Failure::NotFinite);
            } else if request.kept_ids > MAX_KEPT_IDS {
                request.failure = Some(Failure::TooManyKept);
            }
            active.job.record(member, answer);
            if active.job.members[member].is_finished() {
                request.finished_in_turn += 1;
                active.finish_member(member, &mut self.pages);
            }
        }
    }
}

#[cfg(test)]
mod tests;
