//! Samples for an episode, and keeps the ids. A history is never encoded afresh where its text is
//! what was sampled, so the trainer sees each reply after the very ids that the sampler saw.

use std::collections::HashMap;
use std::sync::Mutex;

use futures::future::try_join_all;
use rollcage_proto::derive_seed;
use rollcage_proto::v1::prompt::Kind;
use rollcage_proto::v1::{Chat, ChatMessage, Completion, Rendered, Sampling, Tokens};
use tokio::sync::watch;
use tonic::Status;

use super::called::{self, Called, substance};
use super::tree::Tree;
use crate::activity::lock;
use crate::messages::message;
use crate::policy::Policy;

/// A group's check allows no more branches.
const MAX_TURNS: usize = 1024;

/// What an agent may choose of a call.
pub(super) struct Wish {
    pub(super) count: u32,
    pub(super) max_tokens: Option<u32>,
    pub(super) stops: Vec<String>,
}

pub(super) struct Sampled {
    pub(super) prompt: Vec<u32>,
    pub(super) completions: Vec<Completion>,
}

#[derive(Default)]
struct Record {
    tree: Tree,
    /// The longest conversation, with its last reply.
    conversation: Chat,
    /// What the calls in flight may add to the tree.
    reserved_tokens: usize,
    reserved_turns: usize,
    /// How often each prompt has been asked, by its digest.
    asked: HashMap<u64, u64>,
    /// Each reply that called tools as the agent got it, and as it was written.
    tool_calls: Vec<(ChatMessage, String)>,
    /// Those of a model whose format is not the usual one.
    called: Vec<Called>,
}

pub(super) struct Recorder {
    pub(super) policy: Policy,
    /// The ticket's. `max_total_tokens` bounds the whole tree.
    sampling: Sampling,
    record: Mutex<Record>,
    released: watch::Sender<()>,
}

/// Room in the tree, until it is dropped.
struct Reservation<'a> {
    recorder: &'a Recorder,
    tokens: usize,
    turns: usize,
    max_new_tokens: u32,
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        let mut record = lock(&self.recorder.record);
        record.reserved_tokens -= self.tokens;
        record.reserved_turns -= self.turns;
        self.recorder.released.send_replace(());
    }
}

impl Recorder {
    pub(super) fn new(policy: Policy, sampling: Sampling) -> Self {
        Self { policy, sampling, record: Mutex::default(), released: watch::Sender::new(()) }
    }

    pub(super) fn take_record(&self) -> (Tree, Chat) {
        let record = &mut *lock(&self.record);
        (std::mem::take(&mut record.tree), std::mem::take(&mut record.conversation))
    }

    /// `reply` is how the agent is told of what was sampled after `chat`.
    pub(super) fn note_reply(&self, chat: &Chat, reply: &ChatMessage) {
        let mut record = lock(&self.record);
        if chat.messages.len() + 1 >= record.conversation.messages.len() {
            record.conversation = chat.clone();
            record.conversation.messages.push(reply.clone());
        }
    }

    /// Keeps the text of a reply in the usual format, if the agent is `told` more than a content.
    pub(super) fn note_text(&self, told: ChatMessage, written: String) {
        if !told.extra_json.is_empty() {
            lock(&self.record).tool_calls.push((told, written));
        }
    }

    pub(super) fn note_calls(&self, called: Called) {
        lock(&self.record).called.push(called);
    }

    /// `chat` with its tool calls as the policy wrote them, which a template may write with other spaces.
    fn as_written(&self, chat: &Chat) -> Option<Chat> {
        let record = lock(&self.record);
        let mut restored = chat.clone();
        for given in restored.messages.iter_mut().filter(|given| given.role == "assistant") {
            let own = substance(given);
            if let Some((_, written)) =
                record.tool_calls.iter().rfind(|(told, _)| substance(told) == own)
            {
                *given = message("assistant", written);
            }
        }
        (restored != *chat).then_some(restored)
    }

    fn matched_bytes(&self, text: &str) -> usize {
        lock(&self.record).tree.longest_match(text).map_or(0, |found| found.bytes)
    }

    /// The prompt's text, and ids that go on from those of the longest turn that it starts with.
    async fn render(&self, prompt: &Kind) -> Result<Rendered, Status> {
        let mut rendered = self.policy.render(prompt.clone()).await?;
        let next_turn = match prompt {
            Kind::Chat(chat) => called::next_turn(&lock(&self.record).called, chat),
            _ => None,
        };
        if let Some(turn) = next_turn {
            rendered.ids = self.policy.render(Kind::NextTurn(turn)).await?.ids;
            return Ok(rendered);
        }
        if let Kind::Chat(chat) = prompt
            && let Some(restored) = self.as_written(chat)
            && let Ok(other) = self.policy.render(Kind::Chat(restored)).await
            && self.matched_bytes(&other.text) > self.matched_bytes(&rendered.text)
        {
            rendered = other;
        }
        let found = {
            let tree = &lock(&self.record).tree;
            tree.longest_match(&rendered.text).map(|found| (tree.ids(found), found.bytes))
        };
        if let Some((sampled, bytes)) = found {
            rendered.ids = [sampled, self.policy.encode(&rendered.text[bytes..]).await?].concat();
        }
        Ok(rendered)
    }

    /// `None` while calls in flight hold room that this one could use.
    fn try_reserve(&self, prompt: &[u32], wish: &Wish) -> Result<Option<Reservation<'_>>, Status> {
        let mut record = lock(&self.record);
        let budget = self.sampling.max_total_tokens as usize;
        let turns = wish.count as usize;
        let given = prompt.len() - record.tree.known(prompt).0;
        let room = budget.saturating_sub(record.tree.len() + given) / turns;
        if room == 0 {
            return Err(Status::out_of_range(format!(
                "this episode has used {} of its {budget} tokens, and this prompt adds {given}; end it sooner, or raise max_token_length",
                record.tree.len()
            )));
        }
        if record.tree.turns() + record.reserved_turns + turns > MAX_TURNS {
            return Err(Status::out_of_range(format!(
                "an episode may have at most {MAX_TURNS} replies"
            )));
        }
        let limits =
            [Some(self.sampling.max_new_tokens).filter(|&limit| limit > 0), wish.max_tokens];
        let max_new_tokens = limits.into_iter().flatten().fold(room as u32, u32::min);
        let tokens = given + turns * max_new_tokens as usize;
        if record.tree.len() + record.reserved_tokens + tokens > budget {
            return Ok(None);
        }
        record.reserved_tokens += tokens;
        record.reserved_turns += turns;
        Ok(Some(Reservation { recorder: self, tokens, turns, max_new_tokens }))
    }

    /// Keyed by the prompt, so that calls side by side get the same replies in whatever order they come.
    fn policy_for(&self, prompt: &[u32]) -> Policy {
        let digest = derive_seed("prompt", &Vec::from_iter(prompt.iter().map(|&id| id.into())));
        let mut record = lock(&self.record);
        let times = record.asked.entry(digest).or_default();
        *times += 1;
        self.policy.fork(derive_seed("turn", &[digest, *times]) as usize)
    }

    /// How many of a reply's tokens come before its end token, and just what they spell.
    async fn spell(
        &self,
        completion: &Completion,
        has_ids: bool,
    ) -> Result<(usize, String), Status> {
        let tokens = completion.trajectory.as_ref().map_or(&[][..], |reply| &reply.tokens);
        match tokens.len() - usize::from(completion.has_stop_token) {
            spelt if spelt > 0 && has_ids => {
                Ok((spelt, self.policy.decode(&tokens[..spelt]).await?))
            }
            _ => Ok((0, String::new())),
        }
    }

    /// Each completion's texts are without the reply's prefix.
    pub(super) async fn sample(&self, prompt: Kind, wish: &Wish) -> Result<Sampled, Status> {
        let Rendered { text, ids } = self.render(&prompt).await?;
        let mut released = self.released.subscribe();
        let room = loop {
            match self.try_reserve(&ids, wish)? {
                Some(room) => break room,
                None => released.changed().await.expect("the recorder holds the sender"),
            }
        };
        let mut sampling =
            Sampling { max_new_tokens: room.max_new_tokens, ..self.sampling.clone() };
        sampling.stop_strings.extend(wish.stops.iter().cloned());
        let mut policy = self.policy_for(&ids);
        // A hosted model has no ids to go on from.
        let has_ids = !ids.is_empty();
        let prompt = if has_ids { Kind::Tokens(Tokens { ids }) } else { prompt };
        let response = policy.generate_bare(prompt, &sampling, wish.count).await?;

        let spellings =
            response.completions.iter().map(|completion| self.spell(completion, has_ids));
        let spellings = try_join_all(spellings).await?;
        let mut record = lock(&self.record);
        for (completion, (spelt, reply)) in response.completions.iter().zip(spellings) {
            let sampled = completion.trajectory.clone().unwrap_or_default();
            record.tree.add(&response.prompt, sampled, spelt, &format!("{text}{reply}"));
        }
        drop(record);
        Ok(Sampled { prompt: response.prompt, completions: response.completions })
    }
}
