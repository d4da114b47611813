//! The recipe's environments. A trainer offers them at each start, and must not undo what `envctl` has done.

use rollcage_proto::v1::{Environment, OfferRequest};
use serde_json::{Map, Value};

use super::Ledger;
use super::records::{EnvironmentRecord, Subject, key};
use crate::Error;

/// `current`, with the options that differ between `before` and `now` as they are in `now`.
fn with_changes(current: Environment, before: &Environment, now: &Environment) -> Environment {
    if current == *before || before.kind != now.kind {
        return now.clone();
    }
    if before == now || current.kind != now.kind {
        return current;
    }
    let [mut options, before, now] = [&current, before, now].map(|environment| {
        serde_json::from_str::<Map<String, Value>>(&environment.options_json).unwrap_or_default()
    });
    options.retain(|name, _| now.contains_key(name) || !before.contains_key(name));
    options.extend(now.into_iter().filter(|(name, value)| before.get(name) != Some(value)));
    Environment { options_json: Value::Object(options).to_string(), ..current }
}

impl Ledger<'_> {
    pub(crate) fn offer(&mut self, request: &OfferRequest) -> Result<(), Error> {
        let has_begun = self.run_of(&request.token)?.committed.is_some();
        let earlier: Vec<Environment> = self.get_or_default(key::OFFERED)?;
        for offered in &request.environments {
            self.check_registration(offered)?;
            let before = earlier.iter().find(|before| before.name == offered.name);
            let record =
                self.get::<EnvironmentRecord>(&key::of(key::ENVIRONMENTS, &offered.name))?;
            match (record, before) {
                // It has been unregistered.
                (None, _) if has_begun => {}
                (Some(record), Some(before)) => {
                    let wanted = with_changes(record.environment.clone(), before, offered);
                    match wanted == record.environment {
                        true => self.register_again(record)?,
                        false => self.ask_to_load(&wanted)?,
                    }
                }
                _ => self.ask_to_load(offered)?,
            }
        }
        if earlier != request.environments {
            self.put(key::OFFERED, &request.environments)?;
            self.announce(Subject::Everything)?;
            // What one of them holds out is left out of every environment's training.
            self.load_all_again()?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_the_recipe_changed_is_changed() {
        let of = |json: &str| Environment { options_json: json.into(), ..Default::default() };
        let (before, now) =
            (of(r#"{"weight":1,"every":5,"gone":1}"#), of(r#"{"weight":1,"every":9}"#));
        let current = of(r#"{"weight":3,"every":5,"gone":1,"added":2}"#);
        assert_eq!(with_changes(current.clone(), &before, &before), current);
        assert_eq!(with_changes(current, &before, &now), of(r#"{"weight":3,"every":9,"added":2}"#));
    }
}
