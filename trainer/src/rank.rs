//! One rank of a trainer. The lead deals each batch and gives the orders, and then every rank, the
//! lead too, carries out its own in the same way. Between batches the lead gives all the same `tasks`,
//! by which it loads, saves and publishes their `state`.

mod state;
mod tasks;

use rollcage_proto::ValidGroup;
use rollcage_proto::client::Server;
use tokio::task::block_in_place;
use tokio_util::sync::CancellationToken;

use self::tasks::Task;
use crate::batch::Batch;
use crate::dealing::{by_cost, deal};
use crate::learner::Learner;
use crate::objective::Share;
use crate::publishing::Sender;
use crate::ranks::{Next, Order, Peers};
use crate::trainee::Trainee;
use crate::update::{Trained, Updater};
use crate::{Error, PassLimits, TrainerConfig};

/// How a batch is to be trained on.
pub(crate) struct Lesson {
    /// Which of the course's parts is under way, and its length in steps.
    pub(crate) part: usize,
    pub(crate) steps: u64,
    /// The weight of the KL penalty that the last batch left.
    pub(crate) beta: Option<f64>,
}

pub(crate) struct Rank<'a> {
    pub(crate) config: &'a TrainerConfig,
    pub(crate) trainee: &'a Trainee,
    pub(crate) server: &'a Server,
    pub(crate) learner: Box<dyn Learner>,
    pub(crate) peers: Peers,
    /// Those that fit every rank.
    pub(crate) limits: PassLimits,
    pub(crate) sender: Sender,
    /// Its groups of a [`Batch::Fetched`].
    pub(crate) fetched: Vec<ValidGroup>,
}

impl Rank<'_> {
    /// Has each rank read its share of a batch. `sizes` are those of each result's group, if it has one.
    pub(crate) async fn fetch(
        &mut self,
        step: u64,
        part: usize,
        sizes: &[Option<u64>],
    ) -> Result<Batch, Error> {
        let with_groups =
            (0..).zip(sizes).filter_map(|(result, size)| Some((result, (*size)? as usize)));
        let (results, costs): (Vec<u64>, Vec<usize>) = with_groups.unzip();
        let substeps = self.config.course.phase_of(part).train.substeps.get() as usize;
        let shares = by_cost(&costs, substeps, self.peers.split.count);
        let of_share = |share: &Vec<usize>| share.iter().map(|&place| results[place]).collect();
        self.command::<()>(Task::Fetch {
            step,
            part,
            results: shares.iter().map(of_share).collect(),
        })
        .await?;
        Ok(Batch::Fetched(shares))
    }

    /// Has all ranks train on `batch`. `None` if one was stopped, with nothing changed. It blocks.
    pub(crate) fn lead(
        &mut self,
        lesson: &Lesson,
        batch: Batch,
        stop: &CancellationToken,
    ) -> Result<Option<Trained>, Error> {
        let is_fetched = matches!(batch, Batch::Fetched(_));
        let (shares, batch) = match batch {
            Batch::Fetched(shares) => (shares, Vec::new()),
            Batch::AtHand(groups) => {
                let phase = self.config.course.phase_of(lesson.part);
                (deal(&groups, &phase, self.peers.split.count)?, groups)
            }
        };
        let batch_groups = shares.iter().map(Vec::len).sum::<usize>() as u64;
        let order = |places: Vec<usize>| Order {
            part: lesson.part as u64,
            steps: lesson.steps,
            beta: lesson.beta,
            limits: Some(self.limits.into()),
            is_fetched,
            batch_groups,
            places: places.into_iter().map(|place| place as u64).collect(),
        };
        let orders = Vec::from_iter(shares.into_iter().map(order));
        let (own, others) = orders.split_first().expect("the lead is a rank");
        self.peers.give_orders(others, &batch)?;
        let is_own = |(place, _): &(u64, _)| own.places.binary_search(place).is_ok();
        let groups = (0..).zip(batch).filter(is_own).map(|(_, group)| group);
        self.carry_out(own, groups.collect(), stop)
    }

    /// Until the lead ends the run. Returns whether that was interrupted.
    pub(crate) async fn follow(&mut self, stop: &CancellationToken) -> Result<bool, Error> {
        loop {
            let (order, groups) = match self.peers.next().await? {
                Next::Order(order, groups) => (order, groups),
                Next::Task(task) => {
                    self.answer(&task).await?;
                    continue;
                }
                Next::End { is_interrupted } => return Ok(is_interrupted),
            };
            let groups = groups.into_iter().map(|group| self.config.checked(group));
            let groups = groups.collect::<Result<_, _>>()?;
            match block_in_place(|| self.carry_out(&order, groups, stop)) {
                // All ranks find this together, and the lead is about to say so.
                Ok(_) | Err(Error::TooLong { .. }) => {}
                Err(error) => return Err(error),
            }
        }
    }

    fn carry_out(
        &mut self,
        order: &Order,
        groups: Vec<ValidGroup>,
        stop: &CancellationToken,
    ) -> Result<Option<Trained>, Error> {
        let mut phase = self.config.course.phase_of(order.part as usize);
        phase.train.limits = order.limits.unwrap_or_default().into();
        let groups = if order.is_fetched { std::mem::take(&mut self.fetched) } else { groups };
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
