//! `rollcage chat`: the base model and the trained one answer the same messages.

use std::io::{self, IsTerminal};
use std::num::NonZeroU32;

use anyhow::{Context, Result, anyhow, ensure};
use rollcage_inference_worker::{InferenceWorker, WorkerSettings};
use rollcage_model::Device;
use rollcage_proto::v1::inference_server::Inference;
use rollcage_proto::v1::prompt::Kind;
use rollcage_proto::v1::{Chat, ChatMessage, Completion, GenerateRequest, Prompt, Sampling};
use serde_json::json;

use super::trained;
use crate::devices::{Model, Work};
use crate::input;
use crate::recipe::Recipe;
use crate::roles::WorkerParts;
use crate::terminal::Terminal;

const NEW_CONVERSATION: &str = "/new";

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    trained: trained::Choice,
    /// Ask this and end; each one opens a new conversation [default: read standard input]
    #[arg(long, value_name = "TEXT")]
    prompt: Vec<String>,
    /// The system message; empty for none [default: the run's custom_system_prompt]
    #[arg(long, value_name = "TEXT", env = "ROLLCAGE_SYSTEM")]
    system: Option<String>,
    /// 0 is greedy
    #[arg(long, env = "ROLLCAGE_TEMPERATURE", default_value_t = 0.0)]
    temperature: f32,
    /// The longest that a reply may be
    #[arg(long, env = "ROLLCAGE_MAX_TOKENS", default_value = "256")]
    max_tokens: NonZeroU32,
    /// auto, cpu, cuda, cuda:N or wgpu
    #[arg(long, env = "ROLLCAGE_DEVICE", default_value = "auto")]
    device: Device,
}

/// One of the two models, with the conversation as it has gone for it.
struct Side {
    worker: InferenceWorker,
    chat: Chat,
}

fn message(role: &str, content: &str) -> ChatMessage {
    ChatMessage { role: role.into(), content: content.into(), ..Default::default() }
}

impl Side {
    async fn answer(&self, question: &str, sampling: &Sampling, seed: u64) -> Result<Completion> {
        let mut chat = self.chat.clone();
        chat.messages.push(message("user", question));
        let request = GenerateRequest {
            prompt: Some(Prompt { kind: Some(Kind::Chat(chat)) }),
            sampling: Some(sampling.clone()),
            completions: 1,
            seed,
            ..Default::default()
        };
        let response = self.worker.generate(tonic::Request::new(request)).await;
        let response = response.map_err(|status| anyhow!("{}", status.message()))?;
        response.into_inner().completions.pop().context("the model gave no reply")
    }
}

struct Comparison {
    /// The base model's, then the trained one's.
    sides: [Side; 2],
    opening: Vec<ChatMessage>,
    sampling: Sampling,
}

impl Comparison {
    fn start_again(&mut self) {
        self.sides.iter_mut().for_each(|side| side.chat.messages = self.opening.clone());
    }

    async fn ask(&mut self, question: &str, terminal: &Terminal) -> Result<()> {
        // One seed for both, so that they differ by their weights and not by chance.
        let seed = rand::random();
        let [base, trained] =
            self.sides.each_ref().map(|side| side.answer(question, &self.sampling, seed));
        let replies: [Completion; 2] = tokio::try_join!(base, trained)?.into();
        let [base, trained] = replies.each_ref().map(|reply| {
            let is_cut = reply.trajectory.as_ref().is_some_and(|tokens| tokens.is_truncated());
            let cut = if is_cut { " [cut off]" } else { "" };
            reply.text.trim().replace('\n', "\n         ") + cut
        });
        terminal.say(
            format!("base     {base}\ntrained  {trained}\n"),
            json!({"prompt": question, "base": replies[0].text, "trained": replies[1].text}),
        );
        for (side, reply) in self.sides.iter_mut().zip(replies) {
            let turn = [message("user", question), message("assistant", &reply.text)];
            side.chat.messages.extend(turn);
        }
        Ok(())
    }

    /// A person is told of a message that fails, and may go on. A script is stopped.
    async fn converse(&mut self, terminal: &Terminal) -> Result<()> {
        let is_person = io::stdin().is_terminal();
        if is_person {
            eprintln!("Type a message, {NEW_CONVERSATION} to start again, or Ctrl-D to end.");
        }
        loop {
            if is_person {
                eprint!("you      ");
            }
            let Some(line) = input::next_line().await? else { return Ok(()) };
            match line.trim() {
                "" => {}
                NEW_CONVERSATION => self.start_again(),
                question => match self.ask(question, terminal).await {
                    Err(error) if is_person => {
                        terminal.error(&anyhow!("{error}; {NEW_CONVERSATION} starts again"));
                    }
                    outcome => outcome?,
                },
            }
        }
    }
}

pub(super) async fn chat(args: Args, terminal: &Terminal) -> Result<()> {
    ensure!(
        args.temperature.is_finite() && args.temperature >= 0.0,
        "--temperature must be 0 or more"
    );
    let trained = args.trained.find()?;
    let recipe = trained.run.as_ref().map(|run| &run.recipe);
    let served = trained.served();
    let base_files =
        served.without_adapter().fetch(terminal).context("the base model (see --model)")?;
    let files = served.prepare(base_files.clone())?;
    let settings = WorkerSettings { device: Some(args.device), ..Default::default() };
    let base = WorkerParts::new(&base_files, &served.without_adapter())?;
    let adapted = WorkerParts::new(&files, &served)?;
    let models = Model::for_roles(&[Work::sampling(vec![&base_files, &files], settings)?])?;

    let system = args.system.as_deref().or(recipe.and_then(Recipe::system_prompt));
    let opening = system.filter(|text| !text.is_empty()).map(|text| message("system", text));
    let kwargs = recipe.map(|recipe| json!(recipe.model.chat_template_kwargs).to_string());
    let chat = Chat { template_kwargs_json: kwargs.unwrap_or_default(), ..Default::default() };
    let side = |parts: WorkerParts, model: &Model| {
        parts.build(model.clone(), None).map(|worker| Side { worker, chat: chat.clone() })
    };
    let mut comparison = Comparison {
        sides: [side(base, &models[0])?, side(adapted, &models[1])?],
        opening: opening.into_iter().collect(),
        sampling: Sampling {
            temperature: args.temperature,
            max_new_tokens: args.max_tokens.get(),
            stop_strings: recipe.map(Recipe::stop_strings).unwrap_or_default(),
            keeps_stop_string: true,
            ..Default::default()
        },
    };
    if args.prompt.is_empty() {
        comparison.start_again();
        return comparison.converse(terminal).await;
    }
    for question in &args.prompt {
        comparison.start_again();
        comparison.ask(question, terminal).await?;
    }
    Ok(())
}
