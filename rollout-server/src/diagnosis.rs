//! Why a run is stuck or slow, and what to scale. It is pure: the ledger gathers a [`Cluster`].

use std::collections::{BTreeMap, BTreeSet};

use rollcage_proto::v1::{Activity, Flow};

/// Scoring that has gone on for this long with no answer, and for so many times its usual length, is stuck.
const STALL_SECONDS: f64 = 5.0;
const STALL_MULTIPLE: f64 = 3.0;
/// With fewer groups in flight for each worker, its batches are too small to keep it busy.
const FEW_GROUPS: u64 = 8;
const NAMED_HOSTS: usize = 3;

#[derive(Default)]
pub(crate) struct Cluster {
    pub(crate) environments: Vec<Environment>,
    pub(crate) workers: u64,
    /// The pool of each live frozen worker.
    pub(crate) pools: Vec<String>,
    pub(crate) hosts: u64,
    /// The most tickets that all hosts would hold.
    pub(crate) capacity: u64,
    pub(crate) max_staleness: u64,
    pub(crate) is_complete: bool,
}

#[derive(Default)]
pub(crate) struct Environment {
    pub(crate) name: String,
    pub(crate) in_flight: u64,
    pub(crate) waiting: u64,
    pub(crate) batch_share: f64,
    /// It is neither paused nor resting.
    pub(crate) is_wanted: bool,
    pub(crate) failing_hosts: Vec<String>,
    pub(crate) odd_hosts: Vec<String>,
    /// Each with its host's name.
    pub(crate) activities: Vec<(String, Activity)>,
}

/// 0 where there is nothing to divide by.
fn ratio(part: f64, whole: f64) -> f64 {
    if whole > 0.0 { part / whole } else { 0.0 }
}

fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}

fn is_stalled(activity: &Activity) -> bool {
    let before =
        activity.scoring_seconds - activity.stalled_seconds * f64::from(activity.in_flight);
    let usual = ratio(before, activity.ended.into());
    activity.stalled_seconds > STALL_SECONDS.max(STALL_MULTIPLE * usual)
}

impl Environment {
    fn sum(&self, figure: impl Fn(&Activity) -> f64) -> f64 {
        self.activities.iter().fold(0.0, |sum, (_, activity)| sum + figure(activity))
    }

    fn pools(&self) -> BTreeSet<&String> {
        self.activities.iter().flat_map(|(_, activity)| &activity.pools).collect()
    }

    /// One that still holds goes before one that is over.
    fn last_error(&self) -> Option<&(String, Activity)> {
        let failed = self.activities.iter().filter(|(_, activity)| !activity.last_error.is_empty());
        failed.max_by_key(|(_, activity)| activity.is_error_current)
    }

    /// What holds up its rollouts on some host, if anything does.
    fn hold_up(&self) -> Option<String> {
        let name = &self.name;
        if self.in_flight + self.waiting == 0 {
            return None;
        }
        if let Some((host, activity)) =
            self.last_error().filter(|(_, activity)| activity.is_error_current)
        {
            return Some(format!("`{name}` is failing on {host}: {}", activity.last_error));
        }
        let (host, activity) = self.activities.iter().find(|(_, activity)| is_stalled(activity))?;
        let seconds = activity.stalled_seconds;
        Some(match activity.judging_seconds > activity.scoring_seconds / 2.0 {
            true => format!(
                "`{name}` has waited {seconds:.0} s for its judge, on {host}; check that the judge is running"
            ),
            false => format!(
                "`{name}` has waited {seconds:.0} s for its reward or its agent, on {host}; check whether that hangs"
            ),
        })
    }
}

impl Cluster {
    fn workers_of(&self, pool: &str) -> usize {
        self.pools.iter().filter(|other| *other == pool).count()
    }

    fn total(&self, figure: impl Fn(&Environment) -> f64) -> f64 {
        self.environments.iter().map(figure).sum()
    }

    pub(crate) fn flows(&self) -> Vec<Flow> {
        let flow = |own: &Environment| {
            let ended = own.sum(|it| it.ended.into());
            let timed = ended + own.sum(|it| it.in_flight.into());
            let needed = own.pools().into_iter().filter(|_| own.is_wanted && !self.is_complete);
            Flow {
                environment: own.name.clone(),
                groups_per_second: own.sum(|it| {
                    ratio(f64::from(it.ended.saturating_sub(it.failed)), it.window_seconds)
                }),
                in_flight: own.in_flight,
                waiting: own.waiting,
                flat_share: ratio(own.sum(|it| it.flat.into()), ended),
                failed_share: ratio(own.sum(|it| it.failed.into()), ended),
                batch_share: own.batch_share,
                sampling_seconds: ratio(own.sum(|it| it.sampling_seconds), timed),
                scoring_seconds: ratio(own.sum(|it| it.scoring_seconds), timed),
                last_error: own
                    .last_error()
                    .map(|(host, it)| format!("{host}: {}", it.last_error))
                    .unwrap_or_default(),
                is_stuck: own.hold_up().is_some(),
                pools: BTreeMap::from_iter(
                    needed.map(|pool| (pool.clone(), self.workers_of(pool) as u32)),
                ),
                failing_hosts: own.failing_hosts.clone(),
            }
        };
        self.environments.iter().map(flow).collect()
    }

    /// What stops rollouts, the deepest cause first.
    pub(crate) fn hold_ups(&self) -> Vec<String> {
        let mut found = Vec::new();
        for own in self.environments.iter().filter(|own| own.is_wanted && !self.is_complete) {
            let missing = own.pools().into_iter().find(|pool| self.workers_of(pool) == 0).map(|pool| {
                format!("`{}` needs the frozen model `{pool}`, which has no worker; start one with `rollcage inference-worker --frozen`", own.name)
            });
            found.extend(missing.or_else(|| own.hold_up()));
        }
        found
    }

    fn unfit_hosts(&self) -> Vec<String> {
        let mut found = Vec::new();
        for Environment { name, failing_hosts, odd_hosts, .. } in &self.environments {
            let failing = failing_hosts.iter().take(NAMED_HOSTS);
            found.extend(failing.map(|failure| format!("`{name}` cannot be loaded on {failure}")));
            let odd = odd_hosts.iter().take(NAMED_HOSTS);
            found.extend(odd.map(|host| format!("{host} has other data for `{name}`, and gets no tickets; give every host the same")));
        }
        found
    }

    /// Which part sets the pace.
    fn pace(&self) -> Option<String> {
        let waiting = self.total(|own| own.waiting as f64) as u64;
        let in_flight = self.total(|own| own.in_flight as f64) as u64;
        if waiting + in_flight > 0 && self.hosts == 0 {
            return Some("there is no environment host; start `rollcage env-host`".into());
        }
        if waiting + in_flight > 0 && self.workers == 0 {
            return Some("there is no inference worker; start `rollcage inference-worker`".into());
        }
        let sampling = self.total(|own| own.sum(|it| it.sampling_seconds));
        let scoring = self.total(|own| own.sum(|it| it.scoring_seconds));
        let judging = self.total(|own| own.sum(|it| it.judging_seconds));
        let share = |part| percent(ratio(part, sampling + scoring));
        let activities = self.environments.iter().flat_map(|own| &own.activities);
        let busy =
            activities.map(|(_, it)| ratio(it.busy_seconds, it.window_seconds)).fold(0.0, f64::max);
        let are_hosts_full = waiting > 0 && 10 * in_flight >= 9 * self.capacity;
        let slowest = self.environments.iter().max_by(|a, b| {
            a.sum(|it| it.scoring_seconds).total_cmp(&b.sum(|it| it.scoring_seconds))
        })?;
        let name = &slowest.name;
        Some(if sampling + scoring == 0.0 {
            return None;
        } else if busy < 0.5 && waiting == 0 {
            let overlap =
                if self.max_staleness == 0 { ", or raise train.max_staleness" } else { "" };
            format!(
                "the trainer sets the pace, and rollouts run {} of the time; add trainer devices{overlap}",
                percent(busy)
            )
        } else if judging > sampling && judging > scoring - judging {
            let pools = Vec::from_iter(slowest.pools().into_iter().map(|pool| format!("`{pool}`")));
            let whom = if pools.is_empty() { "it".into() } else { pools.join(" and ") };
            format!(
                "the judge or teacher of `{name}` takes {} of the rollouts' time; add workers for {whom}",
                share(judging)
            )
        } else if scoring > sampling {
            format!(
                "scoring takes {} of the rollouts' time, most of it in `{name}`; add environment hosts",
                share(scoring)
            )
        } else if are_hosts_full && in_flight < FEW_GROUPS * self.workers {
            format!(
                "{waiting} groups wait while the hosts hold all the {in_flight} that they may; add environment hosts, or raise --groups-per-worker"
            )
        } else {
            format!(
                "sampling takes {} of the rollouts' time; add inference workers",
                share(sampling)
            )
        })
    }

    pub(crate) fn findings(&self) -> Vec<String> {
        let hold_ups = self.hold_ups();
        let pace = self.pace().filter(|_| hold_ups.is_empty() && !self.is_complete);
        hold_ups.into_iter().chain(self.unfit_hosts()).chain(pace).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn findings(change: impl FnOnce(&mut Cluster, &mut Activity)) -> String {
        let own =
            Environment { name: "e".into(), in_flight: 32, is_wanted: true, ..Default::default() };
        let mut cluster = Cluster {
            environments: vec![own],
            workers: 1,
            hosts: 1,
            capacity: 32,
            ..Default::default()
        };
        let mut activity = Activity {
            window_seconds: 60.0,
            busy_seconds: 58.0,
            ended: 100,
            in_flight: 32,
            sampling_seconds: 900.0,
            scoring_seconds: 100.0,
            ..Default::default()
        };
        change(&mut cluster, &mut activity);
        cluster.environments[0].activities.push(("node7/1".into(), activity));
        cluster.findings().join("\n")
    }

    #[test]
    fn each_cause_is_told_from_the_others() {
        type Change = fn(&mut Cluster, &mut Activity);
        let cases: [(Change, &str); 10] = [
            (|_, _| (), "sampling takes 90% of the rollouts' time; add inference workers"),
            (|_, it| it.scoring_seconds = 2700.0, "scoring takes 75%"),
            (
                |_, it| (it.scoring_seconds, it.judging_seconds) = (2700.0, 2600.0),
                "the judge or teacher of `e`",
            ),
            (|_, it| it.busy_seconds = 6.0, "the trainer sets the pace"),
            (|all, _| (all.workers, all.environments[0].waiting) = (8, 50), "50 groups wait"),
            (|all, _| all.workers = 0, "there is no inference worker"),
            (|_, it| it.pools = vec!["judge".into()], "`e` needs the frozen model `judge`"),
            (
                |_, it| (it.stalled_seconds, it.scoring_seconds) = (9.0, 388.0),
                "`e` has waited 9 s for its reward",
            ),
            // Its rewards always take that long.
            (|_, it| (it.stalled_seconds, it.scoring_seconds) = (9.0, 1288.0), "scoring takes"),
            (
                |_, it| (it.last_error, it.is_error_current) = ("no key".into(), true),
                "`e` is failing on node7/1: no key",
            ),
        ];
        for (change, start) in cases {
            let found = findings(change);
            assert!(found.starts_with(start) && !found.contains('\n'), "{found}");
        }
    }
}
