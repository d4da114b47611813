//! What to tell someone who wrote a key that does not exist. A wrong guess is worse than none.

use rollcage_envs::EnvironmentType;
use strsim::osa_distance;

use super::Recipe;
use super::foreign_keys::{self, ForeignKeys};

/// More guesses than this help less than the list of keys.
const MOST_GUESSES: usize = 4;

pub(super) struct UnknownKey<'a> {
    /// Where it stands, its own name included.
    pub(super) path: &'a str,
    pub(super) name: &'a str,
    /// The keys that may stand there.
    pub(super) known: Vec<&'a str>,
    /// If it is a section, the first key with a value inside it.
    pub(super) inner: Option<&'a str>,
}

/// Without what sets `groupSize`, `group-size` and `group_size` apart.
fn letters(name: &str) -> String {
    name.replace(['_', '-', ' '], "").to_lowercase()
}

/// A slip of the fingers. Two slips in a short word make another word, as `min` is to `max`.
fn is_typo(written: &str, known: &str) -> bool {
    let is_slip = |written: &str, known: &str| {
        let allowed = match known.len() {
            0..=2 => 0,
            3..=7 => 1,
            _ => 2,
        };
        written.len().abs_diff(known.len()) <= allowed && osa_distance(written, known) <= allowed
    };
    let written_words = Vec::from_iter(written.split(['_', '-']).map(str::to_lowercase));
    let known_words = Vec::from_iter(known.split('_'));
    let has_same_words = written_words.len() == known_words.len()
        && written_words.iter().zip(known_words).all(|(written, known)| is_slip(written, known));
    has_same_words || (known.len() > 2 && osa_distance(&letters(written), &letters(known)) <= 1)
}

/// As `temperature` is to `rollout_temperature`.
fn is_short_for(written: &str, known: &str) -> bool {
    format!("_{known}_").contains(&format!("_{written}_"))
}

fn foreign_advice(is_meant: impl Fn(&str) -> bool) -> Option<String> {
    let is_found = |keys: &&ForeignKeys| keys.names.split(' ').any(&is_meant);
    foreign_keys::ALL.iter().find(is_found).map(|keys| keys.advice.to_owned())
}

fn types_with(option: &str) -> Vec<&'static str> {
    let has_it = |kind: &&EnvironmentType| kind.options().iter().any(|help| help.name == option);
    EnvironmentType::all().iter().filter(has_it).map(|kind| kind.name).collect()
}

/// The paths of the keys called `name`, outside the environments.
fn places_of(name: &str) -> Vec<String> {
    let schema = Recipe::schema();
    let mut places = Vec::new();
    for (section, keys) in schema["properties"].as_object().into_iter().flatten() {
        if section == name && keys.get("default").is_some() {
            places.push(section.clone());
        } else if section != "envs" && keys["properties"].get(name).is_some() {
            places.push(format!("{section}.{name}"));
        }
    }
    places
}

fn ask_about(guesses: &[String]) -> Option<String> {
    let is_helpful = (1..=MOST_GUESSES).contains(&guesses.len());
    is_helpful.then(|| format!("did you mean `{}`?", guesses.join("` or `")))
}

impl UnknownKey<'_> {
    pub(super) fn advice(&self) -> String {
        let name = self.name;
        let respelt = self.known_where(|known| letters(known) == letters(name));
        ask_about(&respelt)
            .or_else(|| foreign_advice(|foreign| letters(foreign) == letters(name)))
            .or_else(|| ask_about(&self.guesses()))
            .or_else(|| foreign_advice(|foreign| is_typo(name, foreign)))
            .or_else(|| self.advice_on_inner_key())
            .unwrap_or_else(|| self.where_to_look())
    }

    fn is_an_environments_option(&self) -> bool {
        self.path.starts_with("envs.") && self.path.split('.').count() == 3
    }

    fn known_where(&self, fits: impl Fn(&str) -> bool) -> Vec<String> {
        self.known.iter().filter(|known| fits(known)).map(|&known| known.to_owned()).collect()
    }

    fn other_places(&self, name: &str) -> Vec<String> {
        let mut places = places_of(name);
        if !self.is_an_environments_option() && !types_with(name).is_empty() {
            places.push(format!("envs.NAME.{name}"));
        }
        places
    }

    fn guesses(&self) -> Vec<String> {
        let mut guesses = self.known_where(|known| is_typo(self.name, known));
        if guesses.is_empty() {
            guesses = self.known_where(|known| is_short_for(self.name, known));
        }
        guesses.extend(self.other_places(self.name));
        guesses
    }

    /// For a section of another trainer's, such as verl's `actor_rollout_ref`.
    fn advice_on_inner_key(&self) -> Option<String> {
        let inner = self.inner?;
        let advice = foreign_advice(|foreign| foreign == inner)
            .or_else(|| ask_about(&self.other_places(inner)))?;
        Some(format!("for its `{inner}`, {advice}"))
    }

    fn where_to_look(&self) -> String {
        if !self.is_an_environments_option() {
            return format!("the keys there are {}", self.known.join(", "));
        }
        match &types_with(self.name)[..] {
            [] => "`envctl show TYPE` lists a type's options".into(),
            types => format!("it is an option of other types: {}", types.join(", ")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_advice_names_what_was_meant_and_nothing_else() {
        for (key, expected) in [
            ("train.stpes", "did you mean `steps`?"),
            ("optimizer.learningRate", "did you mean `learning_rate`?"),
            ("optimizer.lerning_rat", "did you mean `learning_rate`?"),
            ("envs.math.rollout_temprature", "did you mean `rollout_temperature`?"),
            ("envs.math.timeout", "did you mean `timeout_seconds`?"),
            ("envs.math.dataset", "did you mean `train_dataset` or `eval_dataset`?"),
            ("train.learning_rate", "did you mean `optimizer.learning_rate`?"),
            ("train.seed", "did you mean `seed` or `envs.NAME.seed`?"),
            ("train.group_size", "did you mean `envs.NAME.group_size`?"),
            ("train.tolerance", "did you mean `gate.tolerance`?"),
            ("envs.math.beta", "did you mean `grpo.beta` or `ppo.beta` or `dpo.beta`?"),
            ("envs.math.num_choices", "it is an option of other types: pairwise_judgement"),
            ("envs.math.train_min_tokens", "`envctl show TYPE` lists a type's options"),
            ("envs.math.length_weight", "`envctl show TYPE` lists a type's options"),
            ("lora.colour", "the keys there are rank, alpha, use_rslora, target_modules, experts"),
            ("envs.math.reward_weight", "`envs.NAME.extra_rewards`"),
            ("envs.math.reward_wieghts", "`envs.NAME.extra_rewards`"),
            ("envs.math.num_generations", "`envs.NAME.group_size`"),
            ("envs.math.max_batches_offpolicy", "`train.max_staleness`"),
            ("grpo.epsilon", "`grpo.eps_low`"),
            ("train.max_steps", "`train.steps`"),
            ("train.per_device_train_batch_size", "counts the replies"),
            ("lora.r", "`lora.rank`"),
            ("lora.lora_dropout", "no counterpart"),
            ("actor_rollout_ref.rollout.n", "for its `n`, set `envs.NAME.group_size`"),
            ("data.shuffle", "for its `shuffle`, did you mean `envs.NAME.shuffle`?"),
        ] {
            let message = Recipe::load("math", &[format!("{key}=1")]).unwrap_err().to_string();
            assert!(message.contains("unknown key") && message.contains(expected), "{message}");
        }
    }

    #[test]
    fn advice_on_other_trainers_keys_names_only_keys_that_exist() {
        for keys in foreign_keys::ALL {
            let quoted = keys.advice.split('`').skip(1).step_by(2);
            for path in quoted.filter(|quoted| quoted.contains('.')) {
                let (section, name) = path.rsplit_once('.').unwrap();
                let exists = match section {
                    "envs.NAME" => !types_with(name).is_empty(),
                    _ => places_of(name).contains(&path.to_owned()),
                };
                assert!(exists, "{path}");
            }
        }
    }
}
