//! One rank of a trainer. The lead deals each batch and gives the orders, and then every rank, the
//! lead too, carries out its own in the same way.

use rollcage_proto::ValidGroup;
use tokio::task::block_in_place;
use tokio_util::sync::CancellationToken;

use crate::dealing::deal;
use crate::learner::{Learner, LearnerState};
use crate::objective::Share;
use crate::ranks::{Next, Order, Peers};
use crate::update::{Trained, Updater};
use crate::{Course, Error, PassLimits, TrainerConfig};

/// How a batch is to be trained on.
pub(crate) struct Lesson {
    /// Which of the course's parts is under way, and its length in steps.
    pub(crate) part: usize,
    pub(crate) steps: u64,
    /// The weight of the KL penalty that the last batch left.
    pub(crate) beta: Option<f64>,
}

pub(crate) struct Rank {
    learner: Box<dyn Learner>,
    pub(crate) peers: Peers,
    /// Those that fit every rank.
    pub(crate) limits: PassLimits,
    /// The lead's learner has been changed by something other than an update.
    is_ahead: bool,
}

impl Rank {
    pub(crate) fn new(learner: Box<dyn Learner>, peers: Peers, limits: PassLimits) -> Self {
        Self { learner, peers, limits, is_ahead: false }
    }

    pub(crate) fn learner(&self) -> &dyn Learner {
        &*self.learner
    }

    /// On the lead. The others follow before their next batch, as they do after the next method.
    pub(crate) fn restore(&mut self, state: LearnerState) {
        self.learner.restore(state);
        self.is_ahead = true;
    }

    pub(crate) fn set_reference(&mut self, parameters: Option<Vec<f32>>) {
        self.learner.set_reference(parameters);
        self.is_ahead = true;
    }

    /// Has all ranks train on `batch`. `None` if one was stopped, with nothing changed. It blocks.
    pub(crate) fn lead(
        &mut self,
        course: &Course,
        lesson: &Lesson,
        batch: Vec<ValidGroup>,
        stop: &CancellationToken,
    ) -> Result<Option<Trained>, Error> {
        let copies_state = std::mem::take(&mut self.is_ahead) && !self.peers.is_alone();
        let order = |places: Vec<usize>| Order {
            part: lesson.part as u64,
            steps: lesson.steps,
            beta: lesson.beta,
            limits: Some(self.limits.into()),
            copies_state,
            batch_groups: batch.len() as u64,
            places: places.into_iter().map(|place| place as u64).collect(),
        };
        let shares = deal(&batch, &course.phase_of(lesson.part), self.peers.followers() + 1)?;
        let orders = Vec::from_iter(shares.into_iter().map(order));
        let (own, others) = orders.split_first().expect("the lead is a rank");
        self.peers.give_orders(others, &batch)?;
        let is_own = |(place, _): &(u64, _)| own.places.binary_search(place).is_ok();
        let groups = (0..).zip(batch).filter(is_own).map(|(_, group)| group);
        self.carry_out(course, own, groups.collect(), stop)
    }

    /// Until the lead ends the run. Returns whether that was interrupted.
    pub(crate) async fn follow(
        &mut self,
        config: &TrainerConfig,
        stop: &CancellationToken,
    ) -> Result<bool, Error> {
        loop {
            let (order, groups) = match self.peers.next().await? {
                Next::Order(order, groups) => (order, groups),
                Next::End { is_interrupted } => return Ok(is_interrupted),
            };
            let groups = groups.into_iter().map(|group| config.checked(group));
            let groups = groups.collect::<Result<_, _>>()?;
            match block_in_place(|| self.carry_out(&config.course, &order, groups, stop)) {
                // All ranks find this together, and the lead is about to say so.
                Ok(_) | Err(Error::TooLong { .. }) => {}
                Err(error) => return Err(error),
            }
        }
    }

    fn carry_out(
        &mut self,
        course: &Course,
        order: &Order,
        groups: Vec<ValidGroup>,
        stop: &CancellationToken,
    ) -> Result<Option<Trained>, Error> {
        if order.copies_state {
            self.learner.copy_lead(&mut self.peers)?;
        }
        let mut phase = course.phase_of(order.part as usize);
        phase.train.limits = order.limits.unwrap_or_default().into();
        let places = order.places.iter().map(|&place| place as usize).collect();
        let share = Share { groups, places, batch_groups: order.batch_groups as usize };
        let updater = Updater {
            learner: &mut *self.learner,
            peers: &mut self.peers,
            phase: &phase,
            steps: order.steps,
            stop: stop.clone(),
        };
        updater.train(&share, order.beta)
    }
}
