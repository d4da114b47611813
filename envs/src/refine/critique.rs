//! One task's draft, the judge's criticism of it, and the policy's revision.

use rollcage_proto::errand::Pair;
use rollcage_proto::v1::prompt::Kind;

use super::{Basket, Refine, asked};
use crate::data::{Conversation, Purpose};
use crate::error::RolloutError;
use crate::messages::message;
use crate::policy::Policy;
use crate::tasks::{Attempt, Item, Reward, Tasks};

async fn answer(
    prompt: &Conversation,
    tasks: &Tasks,
    policy: &mut Policy,
) -> Result<String, RolloutError> {
    let chat = policy.chat(prompt, tasks.replies.reply_prefix.as_deref());
    let mut response =
        policy.generate(Kind::Chat(chat), &tasks.replies.sampling(Purpose::Training), 1).await?;
    Ok(response.completions.pop().unwrap_or_default().text)
}

impl Refine {
    /// Keeps the better of the two answers, as an answer to the task itself.
    pub(super) async fn critique(
        &self,
        number: u64,
        basket: &mut Basket,
        tasks: &Tasks,
        mut policy: Policy,
    ) -> Result<(), RolloutError> {
        let Item { row, prompt, .. } =
            &tasks.items.training.get(number as usize).ok_or_else(RolloutError::missing_item)?;
        let messages = &prompt.messages;
        let draft = answer(prompt, tasks, &mut policy).await?;
        let criticism = match self.critic.criticise(asked(messages), &draft, &policy).await {
            Ok(criticism) => criticism,
            Err(why) => {
                basket.judge_failed(&why);
                return Ok(());
            }
        };
        let request = format!(
            "A reviewer says: {criticism}\n\nWrite your answer again. Give the answer alone."
        );
        let mut criticised = prompt.clone();
        criticised.messages.extend([message("assistant", &draft), message("user", request)]);
        let revision = answer(&criticised, tasks, &mut policy).await?;

        let [first, second] = [&draft, &revision].map(|reply| Attempt {
            policy: Some(policy.clone()),
            ..Attempt::of_text(row, messages, reply)
        });
        let (before, after) = match tokio::try_join!(self.grade(&first), self.grade(&second)) {
            Ok((before, after)) => (before.reward, after.reward),
            Err(why) => {
                basket.judge_failed(&why);
                return Ok(());
            }
        };
        basket.count("revisions_better", usize::from(after > before));
        let (response, score, origin) =
            if after > before { (revision, after, "revised") } else { (draft, before, "draft") };
        if score >= self.options.own.accept_threshold {
            let pair = Pair {
                prompt: asked(messages).into(),
                response,
                score,
                origin: origin.into(),
                ..Default::default()
            };
            basket.add(pair, prompt.clone(), tasks, &policy).await?;
        }
        Ok(())
    }
}
