//! Questions that a rollout puts to a person, and the replies.

use rollcage_proto::v1::{AnswerRequest, Question, Round};

use super::Ledger;
use super::records::{OpenQuestion, key};
use crate::Error;

const MAX_QUESTION_BYTES: usize = 1 << 20;
const MAX_REPLY_CHARS: usize = 64;

impl Ledger<'_> {
    /// `None` while the question is open.
    pub(crate) fn ask(&mut self, question: &Question) -> Result<Option<String>, Error> {
        if question.context.len() + question.step.len() > MAX_QUESTION_BYTES {
            return Err(Error::Invalid("a question is at most 1 MiB".into()));
        }
        if let Some(reply) = self.get(&key::feedback(key::REPLIES, question))? {
            return Ok(Some(reply));
        }
        if !self.has(&key::ticket(&question.ticket.clone().unwrap_or_default()))? {
            return Err(Error::NotFound("`ticket` is not open, so nobody is asked".into()));
        }
        let (open, now) = (key::feedback(key::QUESTIONS, question), self.records.now());
        let deadline = match self.get::<OpenQuestion>(&open)? {
            Some(known) => known.deadline,
            None => now + 1000 * u64::from(question.timeout_seconds),
        };
        if now >= deadline || !self.has(key::LISTENERS)? {
            return self.close(question, "").map(|()| Some(String::new()));
        }
        if !self.has(&open)? {
            self.put(&open, &OpenQuestion { question: question.clone(), deadline })?;
        }
        Ok(None)
    }

    pub(crate) fn listen(&mut self) -> Result<Option<Question>, Error> {
        self.mark_alive(key::LISTENERS, ())?;
        let mut open = self.all::<OpenQuestion>(key::QUESTIONS)?.into_iter();
        Ok(open.find(|open| self.records.now() < open.deadline).map(|open| open.question))
    }

    /// False when it has a reply already, or its ticket is gone. A question that a restart has
    /// withdrawn can still be answered, since it will be asked again.
    pub(crate) fn answer(&mut self, request: &AnswerRequest) -> Result<bool, Error> {
        let question = request.question.clone().unwrap_or_default();
        let is_settled = self.has(&key::feedback(key::REPLIES, &question))?;
        if is_settled || !self.has(&key::ticket(&question.ticket.clone().unwrap_or_default()))? {
            return Ok(false);
        }
        let reply = String::from_iter(request.reply.trim().chars().take(MAX_REPLY_CHARS));
        self.close(&question, &reply).map(|()| true)
    }

    fn close(&mut self, question: &Question, reply: &str) -> Result<(), Error> {
        self.records.delete(&key::feedback(key::QUESTIONS, question))?;
        self.put(&key::feedback(key::REPLIES, question), &reply)
    }

    pub(super) fn forget_feedback(&mut self, round: &Round) -> Result<(), Error> {
        self.delete_all(&key::feedback_of(key::QUESTIONS, round))?;
        self.delete_all(&key::feedback_of(key::REPLIES, round))
    }
}
