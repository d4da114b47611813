//! A frozen teacher, which rates every token that the policy sampled by how likely it finds it.

use std::path::PathBuf;
use std::time::Instant;

use rollcage_proto::FrozenModel;
use rollcage_proto::v1::{Chat, Description, Scored, TeacherReport, Trajectory};
use tonic::{Code, Status};

use crate::LoadError;
use crate::data::Purpose;
use crate::environment::Blueprint;
use crate::error::RolloutError;
use crate::messages::message;
use crate::options::{OptionsError, Reader, section};
use crate::policy::Policy;

/// Two tokenizers with one vocabulary can still split text differently.
const PROBE: &str = "It's a plain Sentence.\n\ndef f(x):\n    return x**2  # 1234567.89\n\t   naïve Привет 日本語 🙂";

section! {
    struct Options {
        /// A frozen model, by hub name or folder, whose log-probabilities the policy is drawn towards
        teacher: Option<String> = None,
        /// A PEFT adapter for the teacher
        teacher_adapter: Option<PathBuf> = None,
        /// What a token pays for each nat that the policy likes it better than the teacher does
        kl_penalty_coef: f32 = 1.0,
        /// Above 0, a token also pays this share of what the next one pays
        kl_discount_factor: f32 = 0.0,
        /// With a teacher, multiplies this environment's advantages
        loss_weight: f32 = 1.0,
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Teacher {
    pub(crate) model: FrozenModel,
    options: Options,
}

impl Teacher {
    pub(crate) fn read(
        reader: &mut Reader,
        blueprint: &dyn Blueprint,
        is_needed: bool,
    ) -> Result<Option<Self>, OptionsError> {
        let Some(replies) = blueprint.replies().filter(|_| blueprint.takes_teacher()) else {
            return Ok(None);
        };
        let (options, sampling) = (reader.read::<Options>()?, replies.sampling(Purpose::Training));
        let (is_set, is_cut) =
            (options.teacher.is_some(), sampling.top_k.is_some() || sampling.top_p.is_some());
        for (option, holds, rule) in [
            ("teacher", is_set || !is_needed, "be set to a model's hub name or folder"),
            ("teacher", is_set || options.teacher_adapter.is_none(), "be set with teacher_adapter"),
            (
                "teacher",
                !(is_set && is_cut),
                "be used without rollout_top_k and rollout_top_p, which bias the estimate",
            ),
            (
                "teacher",
                !(is_set && blueprint.objective().is_some()),
                "be left out of supervised training",
            ),
            (
                "kl_penalty_coef",
                options.kl_penalty_coef.is_finite() && options.kl_penalty_coef >= 0.0,
                "be 0 or more",
            ),
            (
                "kl_discount_factor",
                (0.0..=1.0).contains(&options.kl_discount_factor),
                "be from 0 to 1",
            ),
            (
                "loss_weight",
                options.loss_weight.is_finite() && options.loss_weight >= 0.0,
                "be 0 or more",
            ),
        ] {
            reader.require(option, holds, rule);
        }
        let model = options
            .teacher
            .clone()
            .map(|name| FrozenModel { name, adapter: options.teacher_adapter.clone() });
        Ok(model.map(|model| Self { model, options }))
    }

    /// Ids must mean the same to both models, and the teacher must be able to read `longest` of them.
    pub(crate) async fn check(&self, policy: &Policy, longest: u32) -> Result<(), LoadError> {
        let (student, teacher) =
            (Traits::of(policy).await?, Traits::of(&policy.frozen(&self.model)).await?);
        let (name, context) = (&self.model.name, teacher.description.context_length);
        if let Some(difference) = student.difference(&teacher) {
            return Err(LoadError(format!(
                "the teacher {name} and the student {} have different tokenizers: {difference}; choose a teacher of the \
                 student's family",
                student.description.model_name
            )));
        }
        if context < longest {
            return Err(LoadError(format!(
                "the teacher {name} has a context of {context} tokens, but a prompt and its reply can have {longest}; \
                 set max_token_length = {context}"
            )));
        }
        match (&student.turn, &teacher.turn) {
            (_, Turn::Ended { end, .. }) if !student.description.stop_tokens.contains(end) => {
                return Err(LoadError(format!(
                    "the teacher {name} ends its turn with the token {}, at which the student does not stop, so \
                     it would learn never to; add {end} to eos_token_id in the student's generation_config.json",
                    teacher.token(*end)
                )));
            }
            (Turn::Ended { end, .. }, Turn::Endless) => tracing::warn!(
                "the student ends its turn with the token {}, which is not an end token of the teacher {name}; \
                 the student may be taught not to stop",
                student.token(*end)
            ),
            (ours, theirs) if ours != theirs => tracing::warn!(
                "the teacher {name} has another chat template; it is shown the student's rendering"
            ),
            _ => {}
        }
        Ok(())
    }

    /// Gives each token of the group its advantage, and reports the divergence.
    pub(crate) async fn mark(
        &self,
        scored: &mut Scored,
        policy: &Policy,
    ) -> Result<(), RolloutError> {
        let Scored { group: Some(group), report: Some(report) } = scored else { return Ok(()) };
        let start = Instant::now();
        let failed = |status: Status| {
            RolloutError::Failed(format!("the teacher failed: {}", status.message()))
        };
        let all = policy.frozen(&self.model).score(group).await.map_err(failed)?;
        let mut summary =
            TeacherReport { seconds: start.elapsed().as_secs_f64(), ..Default::default() };
        for (trajectory, theirs) in group.trajectories.iter_mut().zip(all) {
            let (divergence, tokens) = self.mark_one(trajectory, &theirs);
            summary.divergences.push(divergence);
            summary.tokens.push(tokens);
        }
        report.teacher = Some(summary);
        Ok(())
    }

    /// Returns the summed divergence, and the tokens that it is over.
    fn mark_one(&self, trajectory: &mut Trajectory, theirs: &[f32]) -> (f64, u32) {
        let Options { kl_penalty_coef, kl_discount_factor, loss_weight, .. } = self.options;
        let (mut advantages, mut later, mut sum, mut count) =
            (vec![0.0; theirs.len()], 0.0, 0.0, 0);
        for (at, (ours, theirs)) in trajectory.logprobs.iter().zip(theirs).enumerate().rev() {
            later *= kl_discount_factor;
            if trajectory.is_trained(at) {
                later -= kl_penalty_coef * (ours - theirs);
                (advantages[at], sum, count) =
                    (loss_weight * later, sum + f64::from(ours - theirs), count + 1);
            }
        }
        // The trainer only centres such a group's scores, so scaling them scales their advantages.
        trajectory.advantages = advantages;
        trajectory.set_reward(trajectory.reward().map(|reward| f64::from(loss_weight) * reward));
        (sum, count)
    }
}

/// How a model reads text.
struct Traits {
    description: Description,
    probe: Vec<u32>,
    turn: Turn,
}

/// How a model writes one exchange.
#[derive(PartialEq)]
enum Turn {
    /// It has none, or one that fails.
    NoTemplate,
    /// Its template ends the reply with none of its end tokens, as is common in base models.
    Endless,
    Ended {
        prompt: Vec<u32>,
        end: u32,
    },
}

impl Traits {
    async fn of(model: &Policy) -> Result<Self, LoadError> {
        model.arrival().await;
        let failed = |status: Status| {
            LoadError(format!("the tokenizers cannot be compared: {}", status.message()))
        };
        let chat = Chat {
            messages: vec![message("user", "a"), message("assistant", "b")],
            ..Default::default()
        };
        let description = model.describe(true).await.map_err(failed)?;
        let turn = match model.transcribe(chat, Vec::new()).await {
            _ if !description.has_chat_template => Turn::NoTemplate,
            Ok(group) => match group.trajectories.first().and_then(|reply| reply.tokens.last()) {
                Some(&end) => Turn::Ended { prompt: group.prompt, end },
                None => Turn::Endless,
            },
            Err(status) if status.message().contains("stop token") => Turn::Endless,
            Err(status) if status.code() == Code::InvalidArgument => Turn::NoTemplate,
            Err(status) => return Err(failed(status)),
        };
        Ok(Self { description, probe: model.encode(PROBE).await.map_err(failed)?, turn })
    }

    fn token(&self, id: u32) -> String {
        let found = self.description.vocabulary.iter().find(|(_, known)| **known == id);
        found.map_or(id.to_string(), |(token, _)| format!("{token:?}"))
    }

    fn difference(&self, teacher: &Self) -> Option<String> {
        let (ours, theirs) = (&self.description.vocabulary, &teacher.description.vocabulary);
        let differing =
            ours.iter().chain(theirs).filter(|(token, _)| ours.get(*token) != theirs.get(*token));
        let shown = |id: Option<&u32>| id.map_or("no id".into(), |id| format!("id {id}"));
        match differing.min_by_key(|(_, id)| **id) {
            Some((token, _)) => Some(format!(
                "the token {token:?} has {} for the student and {} for the teacher",
                shown(ours.get(token)),
                shown(theirs.get(token))
            )),
            None if self.probe == teacher.probe => None,
            None => {
                let at = self.probe.iter().zip(&teacher.probe).take_while(|(a, b)| a == b).count();
                Some(format!(
                    "token {at} of the same text is {} for the student and {} for the teacher",
                    shown(self.probe.get(at)),
                    shown(teacher.probe.get(at))
                ))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn marked(options: Options, mask: Vec<bool>) -> (Vec<f32>, Option<f32>, f64) {
        let teacher =
            Teacher { model: FrozenModel { name: String::new(), adapter: None }, options };
        let mut trajectory = Trajectory {
            logprobs: vec![-1.0, -0.5, -2.0],
            mask,
            score: Some(3.0),
            ..Default::default()
        };
        let (sum, tokens) = teacher.mark_one(&mut trajectory, &[-1.5, -0.5, -1.0]);
        (trajectory.advantages, trajectory.score, sum / f64::from(tokens))
    }

    #[test]
    fn advantages_are_the_discounted_divergence_on_sampled_tokens_alone() {
        let discounted = Options { kl_discount_factor: 0.5, ..Default::default() };
        assert_eq!(
            marked(Options::default(), vec![]),
            (vec![-0.5, 0.0, 1.0], Some(3.0), -1.0 / 6.0)
        );
        assert_eq!(
            marked(discounted.clone(), vec![]),
            (vec![-0.25, 0.5, 1.0], Some(3.0), -1.0 / 6.0)
        );
        let weighted = Options { loss_weight: 2.0, kl_penalty_coef: 2.0, ..discounted };
        assert_eq!(
            marked(weighted, vec![true, false, true]),
            (vec![-1.0, 0.0, 4.0], Some(6.0), -0.25)
        );
    }
}
