//! Atropos's `ScoredDataGroup`, and its translation to and from ours.

use rollcage_proto::v1::{Conversations, Mark, ScoredDataGroup, Trajectory};
use rollcage_proto::{GroupLimits, ValidGroup};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::numbers::{Float, Int};

/// The label of a token that carries no loss.
const NO_LOSS: Int = Int(-100);
/// Stands where a token has no log-probability; no real one is above 0.
const NO_LOGPROB: Float = Float(1.0);

type Rows<T> = Vec<Vec<T>>;

/// A row is a whole sequence, prompt included. Optional lists may be empty, or too short.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Group {
    tokens: Rows<Int>,
    masks: Rows<Int>,
    scores: Vec<Float>,
    advantages: Option<Rows<Float>>,
    ref_logprobs: Option<Rows<Float>>,
    messages: Option<Vec<Value>>,
    generation_params: Option<Map<String, Value>>,
    inference_logprobs: Option<Rows<Float>>,
    overrides: Option<Vec<Value>>,
    group_overrides: Option<Map<String, Value>>,
    #[serde(default)]
    images: Value,
    pub(crate) env_id: Option<Int>,
    distill_token_ids: Option<Vec<Rows<Int>>>,
    distill_logprobs: Option<Vec<Rows<Float>>>,
}

/// What the workers know of how a group was sampled.
#[derive(Clone, Copy, Default)]
pub(crate) struct Temperature {
    pub(crate) recalled: Option<f32>,
    pub(crate) of_earlier_groups: Option<f32>,
}

fn lengths<T>(rows: &[Vec<T>]) -> Vec<usize> {
    rows.iter().map(Vec::len).collect()
}

impl Group {
    pub(crate) fn sequences(&self) -> u32 {
        self.tokens.len() as u32
    }

    pub(crate) fn to_json(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("a group is plain data")
    }

    /// An error starts with the field's name.
    pub(crate) fn check(&self) -> Result<(), String> {
        let (count, expected) = (self.tokens.len(), lengths(&self.tokens));
        if count == 0 {
            return Err("`tokens` is empty".into());
        }
        let is_id = |id: &Int| u32::try_from(id.0).is_ok();
        if let Some(row) =
            self.tokens.iter().position(|row| row.is_empty() || !row.iter().all(is_id))
        {
            return Err(format!("`tokens[{row}]` is empty, or holds a number that is no token id"));
        }
        for (field, rows) in [("masks", self.masks.len()), ("scores", self.scores.len())] {
            if rows != count {
                return Err(format!("`{field}` has {rows} entries, but `tokens` has {count}"));
            }
        }
        if let Some(row) = self.scores.iter().position(|score| !(score.0 as f32).is_finite()) {
            return Err(format!("`scores[{row}]` is too large"));
        }
        let optional = |rows: &Option<Rows<Float>>| lengths(rows.as_deref().unwrap_or_default());
        for (field, found) in [
            ("masks", lengths(&self.masks)),
            ("inference_logprobs", optional(&self.inference_logprobs)),
            ("advantages", optional(&self.advantages)),
            ("ref_logprobs", optional(&self.ref_logprobs)),
            ("distill_token_ids", lengths(self.distill_token_ids.as_deref().unwrap_or_default())),
            ("distill_logprobs", lengths(self.distill_logprobs.as_deref().unwrap_or_default())),
        ] {
            let is_wrong =
                |&row: &usize| found[row] != expected[row] && (found[row] > 0 || field == "masks");
            if found.len() > count {
                return Err(format!(
                    "`{field}` has {} entries, but `tokens` has {count}",
                    found.len()
                ));
            } else if let Some(row) = (0..count).filter(|_| found.len() == count).find(is_wrong) {
                let (found, expected) = (found[row], expected[row]);
                return Err(format!(
                    "`{field}[{row}]` has {found} entries, but `tokens[{row}]` has {expected}"
                ));
            }
        }
        let is_message =
            |message: &Value| message.get("role").and(message.get("content")).is_some();
        let is_chat = |row: &Value| {
            row.is_string() || row.as_array().is_some_and(|row| row.iter().all(is_message))
        };
        match self.messages.iter().flatten().position(|row| !is_chat(row)) {
            Some(row) => Err(format!(
                "`messages[{row}]` must be a list of objects with a `role` and a `content`"
            )),
            None => Ok(()),
        }
    }

    /// An optional list's entry for `row`. In a short list there is no telling whose each one is.
    fn entry<'a, T>(&self, list: &'a Option<Vec<T>>, row: usize) -> Option<&'a T> {
        list.as_ref().filter(|list| list.len() == self.tokens.len())?.get(row)
    }

    fn temperature(&self, default: f32) -> Result<f32, String> {
        let shared = [&self.generation_params, &self.group_overrides];
        let shared =
            shared.into_iter().find_map(|options| options.as_ref()?.get("temperature")?.as_f64());
        let of = |row| {
            let own = self
                .entry(&self.overrides, row)
                .and_then(|options| options["temperature"].as_f64());
            // Atropos's trainer takes greedy sampling for a temperature of 1.
            own.or(shared).map_or(default, |stated| if stated > 0.0 { stated as f32 } else { 1.0 })
        };
        match (1..self.tokens.len()).all(|row| of(row) == of(0)) {
            true => Ok(of(0)),
            false => Err(
                "`overrides` gives one group several temperatures; send them as separate groups"
                    .into(),
            ),
        }
    }

    /// Which tokens of `row` carry loss. The first cannot, since nothing predicts it.
    fn trained(&self, row: usize) -> Vec<bool> {
        let labels = &self.masks[row];
        let is_binary =
            *labels != self.tokens[row] && labels.iter().all(|label| matches!(label.0, 0 | 1));
        let no_loss = if is_binary { Int(0) } else { NO_LOSS };
        labels.iter().enumerate().map(|(at, &label)| at > 0 && label != no_loss).collect()
    }

    /// One for each reply that a worker could know again. The group has passed [`Self::check`].
    pub(crate) fn marks(&self) -> Vec<Mark> {
        let mark = |row: usize| {
            let logprobs = self.entry(&self.inference_logprobs, row)?;
            let tokens = self.tokens[row].iter().zip(logprobs).zip(self.trained(row));
            let mut sampled = tokens.filter(|(_, is_trained)| *is_trained);
            sampled.find_map(|((id, logprob), _)| Mark::new(id.0 as u32, logprob.0 as f32))
        };
        (0..self.tokens.len()).filter_map(mark).collect()
    }

    /// For a group that has passed [`Self::check`]. `usual` is the temperature if nothing else says.
    pub(crate) fn to_own(
        &self,
        known: Temperature,
        usual: f32,
        limits: GroupLimits,
    ) -> Result<ValidGroup, String> {
        if !(self.images.is_null()
            || self.images.as_array().is_some_and(|images| images.iter().all(Value::is_null)))
        {
            return Err("`images` cannot be trained on; Rollcage's models take text alone".into());
        }
        let given = self.advantages.as_deref().unwrap_or_default();
        if given.len() < self.tokens.len() && given.iter().any(|row| !row.is_empty()) {
            return Err(
                "`advantages` has fewer entries than `tokens`; give each sequence one, or none"
                    .into(),
            );
        }
        let stated = self.temperature(known.of_earlier_groups.unwrap_or(usual))?;
        for (row, tokens) in self.tokens.iter().enumerate() {
            let GroupLimits { vocab_size, context_length } = limits;
            if let Some(Int(id)) = tokens.iter().find(|id| id.0 >= vocab_size.into()) {
                return Err(format!(
                    "`tokens[{row}]` holds id {id}, but the vocabulary has {vocab_size}; set \
                     --env.tokenizer_name to the model being trained"
                ));
            } else if tokens.len() > context_length as usize {
                let length = tokens.len();
                return Err(format!(
                    "`tokens[{row}]` has {length} tokens, past the model's context of {context_length}"
                ));
            }
        }
        let trained = Vec::from_iter((0..self.tokens.len()).map(|row| self.trained(row)));
        let shared = |(tokens, trained): (&Vec<Int>, &Vec<bool>)| {
            let columns = tokens.iter().zip(&self.tokens[0]).zip(trained);
            columns.take_while(|((id, first), trained)| id == first && !**trained).count()
        };
        let prompt_len = self.tokens.iter().zip(&trained).map(shared).min().unwrap_or(0);
        let ids = |tokens: &[Int]| Vec::from_iter(tokens.iter().map(|id| id.0 as u32));
        let trajectory = |(row, trained): (usize, &Vec<bool>)| {
            let mut mask = trained[prompt_len..].to_vec();
            let known = self.entry(&self.inference_logprobs, row).filter(|values| {
                !values.is_empty()
                    && values.iter().zip(trained).all(|(value, trained)| !trained || value.0 <= 0.0)
            });
            let logprobs = known.map_or(&[][..], |values| &values[prompt_len..]);
            let advantages =
                given.get(row).and_then(|row| row.get(prompt_len..)).unwrap_or_default();
            // With no advantage it has no gradient, and it still counts towards the baseline.
            if self
                .entry(&self.overrides, row)
                .is_some_and(|options| options["set_advantage_to_zero"] == true)
            {
                mask.fill(false);
            }
            let mut trajectory = Trajectory {
                tokens: ids(&self.tokens[row][prompt_len..]),
                logprobs: logprobs
                    .iter()
                    .map(|value| (value.0 as f32).clamp(f32::MIN, 0.0))
                    .collect(),
                mask: if mask.iter().all(|&trained| trained) { Vec::new() } else { mask },
                advantages: advantages.iter().map(|value| value.0 as f32).collect(),
                advantages_are_whole: !advantages.is_empty(),
                ..Default::default()
            };
            trajectory.set_reward(Some(self.scores[row].0));
            trajectory
        };
        let group = ScoredDataGroup {
            prompt: ids(&self.tokens[0][..prompt_len]),
            trajectories: trained.iter().enumerate().map(trajectory).collect(),
            temperature: known.recalled.unwrap_or(stated),
            ..Default::default()
        };
        ValidGroup::new(group, limits).map_err(|error| error.to_string())
    }

    /// Trajectories with no score are left out.
    pub(crate) fn from_own(own: &ScoredDataGroup) -> Self {
        let (mut group, mut logprobs) = (Self::default(), Vec::new());
        for trajectory in own.trajectories.iter() {
            let Some(score) = trajectory.reward() else { continue };
            let tokens = Vec::from_iter(
                own.prompt.iter().chain(&trajectory.tokens).map(|&id| Int(id.into())),
            );
            let trained = |at: usize| {
                at.checked_sub(own.prompt.len()).filter(|&at| trajectory.is_trained(at))
            };
            let label = |at| trained(at).map_or(NO_LOSS, |_| tokens[at]);
            let logprob = |at| {
                let known = trained(at).and_then(|at| trajectory.logprobs.get(at));
                known.map_or(NO_LOGPROB, |&value| Float(value.into()))
            };
            group.masks.push((0..tokens.len()).map(label).collect());
            logprobs.push((0..tokens.len()).map(logprob).collect());
            group.scores.push(Float(score));
            group.tokens.push(tokens);
        }
        let has_logprobs = own.trajectories.iter().all(|t| t.logprobs.len() == t.tokens.len());
        let mut sampling = Map::from_iter([("temperature".into(), json!(own.temperature))]);
        sampling.extend(
            (!own.allowed.is_empty()).then(|| ("allowed_token_ids".into(), json!(own.allowed))),
        );
        Self {
            inference_logprobs: has_logprobs.then_some(logprobs),
            generation_params: Some(sampling),
            ..group
        }
    }

    /// For a group that is [from](Self::from_own) `own`, whose trajectories the `conversations` go with.
    pub(crate) fn with_messages(
        self,
        own: &ScoredDataGroup,
        conversations: Option<&Conversations>,
    ) -> Self {
        let whole = |Conversations { prompt_json, replies_json, .. }: &Conversations| {
            let read = |json: &str| serde_json::from_str::<Vec<Value>>(json).ok();
            let prompt = read(prompt_json)?;
            let scored = own
                .trajectories
                .iter()
                .zip(replies_json)
                .filter(|(trajectory, _)| trajectory.score.is_some());
            scored.map(|(_, reply)| Some([prompt.clone(), read(reply)?].concat().into())).collect()
        };
        Self { messages: conversations.and_then(whole), ..self }
    }

    /// A row for the run's sample log, if the group came with its messages.
    pub(crate) fn samples(&self) -> Vec<String> {
        let row = |messages| json!({"messages": messages, "score": self.scores[0]}).to_string();
        Vec::from_iter(self.entry(&self.messages, 0).map(row))
    }

    /// The first sequence's ids, and texts that they should spell out.
    pub(crate) fn spelling(&self) -> Option<(Vec<u32>, Vec<&str>)> {
        let texts = match self.entry(&self.messages, 0)? {
            Value::Array(chat) => {
                chat.iter().filter_map(|message| message["content"].as_str()).collect()
            }
            text => Vec::from_iter(text.as_str()),
        };
        Some((self.tokens[0].iter().map(|id| id.0 as u32).collect(), texts))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMITS: GroupLimits = GroupLimits { vocab_size: 50, context_length: 6 };

    fn group(changes: Value) -> Group {
        let mut group = json!({
            "tokens": [[5, 6, 7, 8], [5, 6, 9]],
            "masks": [[-100, -100, 7, 8], [-100, -100, 9]],
            "scores": [1, "0.5"],
        });
        group.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        serde_json::from_value(group).unwrap()
    }

    fn own(changes: Value) -> Result<ValidGroup, String> {
        let group = group(changes);
        group.check().and_then(|()| group.to_own(Temperature::default(), 0.7, LIMITS))
    }

    #[test]
    fn each_fault_is_refused_with_its_field() {
        for (changes, field) in [
            (json!({"tokens": []}), "`tokens`"),
            (json!({"tokens": [[5, 6, 7, 8], []]}), "`tokens[1]`"),
            (json!({"tokens": [[5, 6, 7, -8], [5, 6, 9]]}), "`tokens[0]`"),
            (json!({"tokens": [[5, 6, 7, 8], [5, 6, 50]]}), "`tokens[1]` holds id 50"),
            (
                json!({"tokens": [[1, 1, 1, 1, 1, 1, 1]], "masks": [[1, 1, 1, 1, 1, 1, 1]], "scores": [0]}),
                "`tokens[0]` has 7",
            ),
            (json!({"scores": [1]}), "`scores`"),
            (json!({"scores": [1, 1e300]}), "`scores[1]`"),
            (json!({"masks": [[1, 1, 1, 1], []]}), "`masks[1]`"),
            (json!({"inference_logprobs": [[1, 1, -1, -1], [-1]]}), "`inference_logprobs[1]`"),
            (json!({"advantages": [[], [], []]}), "`advantages`"),
            (json!({"advantages": [[0, 0, 1, 1]]}), "`advantages` has fewer"),
            (json!({"messages": [[{"role": "user"}]]}), "`messages[0]`"),
            (json!({"overrides": [{"temperature": 1}, {"temperature": 2}]}), "`overrides`"),
            (json!({"images": ["abc"]}), "`images`"),
        ] {
            let problem = own(changes).unwrap_err();
            assert!(problem.starts_with(field), "{problem}");
        }
    }

    #[test]
    fn the_shared_untrained_start_becomes_the_prompt_and_the_way_back_is_exact() {
        let sent = json!({
            "tokens": [[5, 6, 7, 8, 9], [5, 4, 9]],
            "masks": [[-100, -100, 7, -100, 9], [-100, -100, 9]],
            "inference_logprobs": [[1.0, 1.0, -0.5, 1.0, -2.0], [1.0, 1.0, -0.25]],
        });
        let ours = own(sent.clone()).unwrap();
        assert_eq!(
            (&ours.prompt[..], &ours.trajectories[1].mask[..]),
            (&[5][..], &[false, true][..])
        );
        let served: Value = serde_json::from_slice(&Group::from_own(&ours).to_json()).unwrap();
        assert_eq!(served.as_object().unwrap().len(), 14);
        assert!(sent.as_object().unwrap().iter().all(|(field, value)| served[field] == *value));
    }

    #[test]
    fn what_real_environments_send_is_understood() {
        let collector = json!({"advantages": [], "messages": [], "overrides": [{}], "images": [], "group_overrides": {}});
        let plain = own(collector).unwrap();
        assert_eq!((plain.temperature, plain.trajectories[0].logprobs.len()), (0.7, 0));
        assert_eq!(*own(json!({"masks": [[0, 0, 1, 1], [0, 0, 1]]})).unwrap(), *plain);
        let placeholders = json!({"inference_logprobs": [[1, 1, 1, 1], [1, 1, 1]]});
        assert_eq!(*own(placeholders).unwrap(), *plain);

        let unrelated =
            own(json!({"tokens": [[5, 6], [7, 8]], "masks": [[5, 6], [7, 8]]})).unwrap();
        assert_eq!(
            (unrelated.prompt.len(), &unrelated.trajectories[0].mask[..]),
            (0, &[false, true][..])
        );
        let zeroed = own(json!({"overrides": [{}, {"set_advantage_to_zero": true}]})).unwrap();
        assert_eq!(zeroed.trajectories[1].mask, [false]);
        let stated = json!({"generation_params": {"temperature": 0.5}, "group_overrides": {"temperature": 2}});
        assert_eq!(own(stated).unwrap().temperature, 0.5);
    }
}
