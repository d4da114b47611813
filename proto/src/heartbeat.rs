//! Keeping a host's view of the run up to date, from answers that may hold only changes.

use std::collections::HashSet;

use crate::v1::{HeartbeatResponse, Registration};

fn name_of(registration: &Registration) -> &str {
    registration.environment.as_ref().map_or("", |environment| &environment.name)
}

impl HeartbeatResponse {
    /// Makes this what a whole answer would have been. `answer` is to a request with its `edition`.
    pub fn update(&mut self, mut answer: Self) {
        let Some(changes) = answer.changes.take() else {
            *self = answer;
            return;
        };
        let names = HashSet::<String>::from_iter(changes.environments);
        self.registrations.retain(|registration| !names.contains(name_of(registration)));
        self.registrations.append(&mut answer.registrations);
        self.registrations.sort_by(|one, other| name_of(one).cmp(name_of(other)));

        let urls = HashSet::<String>::from_iter(changes.workers);
        self.workers.retain(|url| !urls.contains(url));
        self.workers.append(&mut answer.workers);
        self.workers.sort();
        self.frozen.retain(|worker| !urls.contains(&worker.url));
        self.frozen.append(&mut answer.frozen);
        self.frozen.sort_by(|one, other| one.url.cmp(&other.url));

        self.lost = answer.lost;
        self.revision = answer.revision;
        self.edition = answer.edition;
    }
}
