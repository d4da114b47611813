//! Continuous batching over a paged KV cache.
//!
//! A job's prompt has one set of pages, which all its members read. Older sequences come first,
//! and take pages from the youngest when there are none free. An evicted sequence is computed
//! again later, to the same bits, so a small budget costs time and changes nothing else.

use std::collections::VecDeque;
use std::ops::Range;

use rollcage_kernels::{Drawn, Extent, PAGE_TOKENS, Run};
use rollcage_proto::v1::Trajectory;

use crate::job::{Job, Question};
use crate::pages::{Key, Pages};

/// One pass through the model.
#[derive(Default)]
pub(crate) struct Step {
    pub(crate) tokens: Vec<u32>,
    pub(crate) runs: Vec<Run>,
    /// Each with the row whose output answers it.
    pub(crate) questions: Vec<(usize, Question)>,
    /// The job and the member that asked each question.
    askers: Vec<(usize, usize)>,
}

/// The model's output was NaN or infinite.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct NotFinite;

/// A sequence's place in the cache.
#[derive(Default)]
struct Cached {
    pages: Vec<usize>,
    len: usize,
}

impl Cached {
    fn extents(&self) -> impl Iterator<Item = Extent> {
        let starts = (0..self.len).step_by(PAGE_TOKENS);
        starts.zip(&self.pages).map(|(start, page)| Extent {
            slot: page * PAGE_TOKENS,
            len: PAGE_TOKENS.min(self.len - start),
        })
    }

    /// The end first, since it is of no use without the start.
    fn release(&mut self, pages: &mut Pages) {
        self.pages.drain(..).rev().for_each(|page| pages.release(page));
        self.len = 0;
    }
}

struct Active<T> {
    job: Job,
    /// The prompt, then each member.
    cached: Vec<Cached>,
    /// Of the prompt's full pages.
    keys: Vec<Key>,
    failed: bool,
    tag: T,
}

/// `T` is whatever the caller keeps with each job.
pub(crate) struct Scheduler<T> {
    active: VecDeque<Active<T>>,
    pages: Pages,
    batch_tokens: usize,
}

/// The pages without which a job could not finish even alone.
pub(crate) fn least_pages(job: &Job) -> usize {
    job.prompt.len().div_ceil(PAGE_TOKENS)
        + job.max_new_tokens.saturating_sub(1).div_ceil(PAGE_TOKENS)
}

impl<T> Scheduler<T> {
    pub(crate) fn new(pages: usize, batch_tokens: usize) -> Self {
        Self { active: VecDeque::new(), pages: Pages::new(pages), batch_tokens }
    }

    /// The cache must have at least [`least_pages`].
    pub(crate) fn add(&mut self, job: Job, weights_digest: &str, tag: T) {
        let keys = self.pages.keys(weights_digest, &job.prompt);
        let cached = (0..=job.members.len()).map(|_| Cached::default()).collect();
        self.active.push_back(Active { job, cached, keys, failed: false, tag });
    }

    pub(crate) fn len(&self) -> usize {
        self.active.len()
    }

    pub(crate) fn available_pages(&self) -> usize {
        self.pages.available()
    }

    pub(crate) fn free_pages(&self) -> &[usize] {
        self.pages.free()
    }

    pub(crate) fn oldest(&self) -> Option<&T> {
        self.active.front().map(|active| &active.tag)
    }

    /// Removes the jobs that are over, and those that `cancelled` picks.
    pub(crate) fn retire(
        &mut self,
        cancelled: impl Fn(&T) -> bool,
    ) -> Vec<(T, Result<Vec<Trajectory>, NotFinite>)> {
        let mut finished = Vec::new();
        for mut active in std::mem::take(&mut self.active) {
            let over =
                active.failed || active.job.members.iter().all(|member| member.is_finished());
            if !over && !cancelled(&active.tag) {
                self.active.push_back(active);
                continue;
            }
            active.cached.iter_mut().for_each(|cached| cached.release(&mut self.pages));
            if over {
                let trajectories =
                    active.job.members.into_iter().map(|member| member.trajectory).collect();
                finished.push((
                    active.tag,
                    if active.failed { Err(NotFinite) } else { Ok(trajectories) },
                ));
            }
        }
        finished
    }

    /// The next step, from the jobs that `eligible` picks. [`Self::record`] must follow.
    pub(crate) fn plan(&mut self, eligible: impl Fn(&T) -> bool) -> Step {
        let mut step = Step::default();
        for index in 0..self.active.len() {
            if eligible(&self.active[index].tag) && self.plan_job(index, &mut step).is_none() {
                break;
            }
        }
        step
    }

    /// `None` when the step or the cache is full, so that nothing younger may run.
    fn plan_job(&mut self, index: usize, step: &mut Step) -> Option<()> {
        let prompt_len = self.active[index].job.prompt.len();
        if self.active[index].cached[0].len < prompt_len {
            self.share_prefix(index);
            let fed = self.feed(index, 0, step)?;
            // A pass writes its keys and values before it reads any, so they can be shared at once.
            let Active { cached, keys, .. } = &self.active[index];
            let filled = fed.start / PAGE_TOKENS..fed.end / PAGE_TOKENS;
            for (&page, &key) in cached[0].pages[filled.clone()].iter().zip(&keys[filled]) {
                self.pages.publish(page, key);
            }
            (fed.end == prompt_len).then_some(())?;
            for member in 0..self.active[index].job.members.len() {
                self.ask(index, member, 0, step.tokens.len() - 1, step);
            }
        }
        for member in 0..self.active[index].job.members.len() {
            if !self.active[index].job.members[member].is_finished() {
                let first_row = step.tokens.len();
                for (row, input) in (first_row..).zip(self.feed(index, member + 1, step)?) {
                    self.ask(index, member, input + 1, row, step);
                }
            }
        }
        Some(())
    }

    /// The prompt's last token is always computed, since its output is wanted.
    fn share_prefix(&mut self, index: usize) {
        let Active { job, cached, keys, .. } = &mut self.active[index];
        let prompt = &mut cached[0];
        if prompt.pages.len() * PAGE_TOKENS == prompt.len {
            let wanted = &keys[prompt.pages.len()..(job.prompt.len() - 1) / PAGE_TOKENS];
            prompt.pages.extend(wanted.iter().map_while(|key| self.pages.share(key)));
            prompt.len = prompt.pages.len() * PAGE_TOKENS;
        }
    }

    fn ask(&mut self, index: usize, member: usize, position: usize, row: usize, step: &mut Step) {
        let Job { members, distribution, .. } = &mut self.active[index].job;
        // After an eviction, positions that are settled pass through again.
        if position >= members[member].settled() && !members[member].is_finished() {
            step.questions.push((row, members[member].question(position, distribution)));
            step.askers.push((index, member));
        }
    }

    /// Adds as many of a sequence's uncached tokens as the step has room for, and returns which.
    fn feed(&mut self, index: usize, sequence: usize, step: &mut Step) -> Option<Range<usize>> {
        fn inputs(job: &Job, sequence: usize) -> &[u32] {
            sequence.checked_sub(1).map_or(&job.prompt, |member| job.members[member].inputs())
        }
        // A prompt's last token asks a question for each member, and each is a row of the last layer.
        let rows = step.tokens.len().max(step.questions.len());
        let room = self.batch_tokens.checked_sub(rows).filter(|&room| room > 0)?;
        let known = inputs(&self.active[index].job, sequence).len();
        // Pages for all that is known, so that an evicted sequence waits until it can stay.
        self.reserve(index, sequence, known.div_ceil(PAGE_TOKENS))?;

        let Active { job, cached, .. } = &mut self.active[index];
        let fed = cached[sequence].len..known.min(cached[sequence].len + room);
        if !fed.is_empty() {
            cached[sequence].len = fed.end;
            let own = cached[sequence].extents().filter(|_| sequence > 0);
            step.runs
                .push(Run { rows: fed.len(), context: cached[0].extents().chain(own).collect() });
            step.tokens.extend(&inputs(job, sequence)[fed.clone()]);
        }
        Some(fed)
    }

    fn reserve(&mut self, index: usize, sequence: usize, pages: usize) -> Option<()> {
        let missing = pages - self.active[index].cached[sequence].pages.len();
        let from_here = self.active.range_mut(index..).enumerate();
        let mut younger = from_here.flat_map(|(later, active)| {
            &mut active.cached[if later == 0 { sequence + 1 } else { 0 }..]
        });
        while self.pages.available() < missing {
            younger.next_back()?.release(&mut self.pages);
        }
        let taken = (0..missing).filter_map(|_| self.pages.take());
        self.active[index].cached[sequence].pages.extend(taken);
        Some(())
    }

    /// `answers` are in the order of the step's questions.
    pub(crate) fn record(&mut self, step: &Step, answers: Vec<Drawn>) {
        for (&(index, member), answer) in step.askers.iter().zip(answers) {
            let active = &mut self.active[index];
            active.failed |= !answer.logprob.is_finite();
            active.job.record(member, answer);
            if active.job.members[member].is_finished() {
                active.cached[member + 1].release(&mut self.pages);
            }
        }
    }
}

#[cfg(test)]
mod tests;
