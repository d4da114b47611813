//! The gRPC shell.

use std::sync::{Arc, Mutex};

use rollcage_kernels::Kernels;
use rollcage_model::whole::Handover;
use rollcage_model::{Adapter, Tokenizer, Transformer};
use rollcage_proto::client::Server;
use rollcage_proto::judge::Card;
use rollcage_proto::v1::inference_server::Inference;
use rollcage_proto::v1::*;
use rollcage_proto::{MAX_ROUTES_BYTES, fit_routes};
use rollcage_transport::server::ServeError;
use tokio::task::block_in_place;
use tonic::{Request, Response, Status};

use crate::capacity::Capacity;
use crate::decoder::{DeviceDecoder, SharedDecoder};
use crate::ending::TextOptions;
use crate::engine::Engine;
use crate::judging::Showing;
use crate::limits::{self, MAX_DECODED_TOKENS};
use crate::recall::Temperatures;
use crate::request::{Reader, Sampled, completion, invalid, require};
use crate::weights::Library;
use crate::whole::Whole;
use crate::{WorkerSizes, reply_format};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Serve(#[from] ServeError),
    #[error(transparent)]
    Tokenizer(#[from] rollcage_model::Error),
    #[error("{}", .0.message())]
    TurnedAway(Status),
    #[error("cannot start the sampling thread: {0}")]
    Thread(#[from] std::io::Error),
    #[error("the sampling thread stopped unexpectedly")]
    EngineDied,
}

/// Needs tokio's multi-threaded runtime.
pub struct InferenceWorker {
    pub(crate) reader: Reader,
    pub(crate) engine: Engine,
    pub(crate) library: Library,
    pub(crate) temperatures: Arc<Temperatures>,
    pub(crate) model_name: String,
}

impl InferenceWorker {
    /// Serves `adapter`, or the base model, until `server` has weights to follow.
    pub fn new<K: Kernels>(
        model: Transformer<K>,
        mut tokenizer: Tokenizer,
        adapter: Option<Adapter>,
        server: Option<Server>,
        sizes: WorkerSizes,
    ) -> Result<Self, Error> {
        let architecture = model.architecture().clone();
        let bytes = sizes.kv_cache_mib << 20;
        let capacity = Capacity::new(&architecture, bytes, K::stored_bytes(), sizes.batch_tokens);
        let format = reply_format::adopt(&mut tokenizer)?;
        let chat_template = tokenizer.chosen_template_digest();
        let fingerprint = model.fingerprint().clone();
        let table = model.table().clone();
        let decoder = SharedDecoder(Arc::new(Mutex::new(DeviceDecoder::new(model, capacity))));
        let whole = Whole::new(decoder.clone(), table, fingerprint.to_string());
        let library =
            Library::new(architecture.clone(), fingerprint, chat_template, adapter, server, whole);
        let engine = Engine::start(decoder, capacity, sizes.batch_tokens)?;
        Ok(Self {
            reader: Reader { tokenizer: Arc::new(tokenizer), architecture, format },
            engine,
            library,
            temperatures: Arc::default(),
            model_name: String::new(),
        })
    }

    /// Says how the weights that it starts with are asked as a judge, if they are one.
    pub fn judging_by(self, card: Option<Card>) -> Self {
        self.library.name_judge(card);
        self
    }

    /// Whether the untrained weights stay when a trainer sends a version of every weight.
    pub fn keeping_untrained(mut self, keeps_untrained: bool) -> Self {
        self.library.whole.keeps_untrained = keeps_untrained;
        self
    }

    /// Such versions come from a trainer in this process, if there is a `handover`.
    pub fn taking_from(mut self, handover: Option<Handover>) -> Self {
        self.library.whole.handover = handover;
        self
    }

    /// Makes it a worker of `pool`, which keeps its own weights whatever the trainer publishes.
    pub fn frozen(mut self, pool: String) -> Self {
        self.library.freeze(pool);
        self
    }
}

#[tonic::async_trait]
impl Inference for InferenceWorker {
    async fn generate(
        &self,
        request: Request<GenerateRequest>,
    ) -> Result<Response<GenerateResponse>, Status> {
        let request = request.into_inner();
        let Sampled { job, prompt_text, ending } =
            block_in_place(|| self.reader.generation(&request, TextOptions::default()))?;
        limits::check_tokens(&job)?;
        let weights = self.library.get(request.weights.as_ref()).await?;
        let (prompt, weights_digest) = (job.prompt.clone(), weights.digest.clone());
        let weights_step = weights.whole.as_ref().map(|version| version.step);
        let allowed = job.distribution.allowed.as_deref().unwrap_or_default().to_vec();
        let mut trajectories = self.engine.submit(vec![job], weights)?.await?;
        fit_routes(&mut trajectories, MAX_ROUTES_BYTES);
        let completions = trajectories.into_iter().map(|sampled| completion(sampled, &ending));
        let completions = block_in_place(|| completions.collect::<Result<_, _>>())?;
        Ok(Response::new(GenerateResponse {
            prompt,
            prompt_text,
            completions,
            allowed,
            weights_digest,
            weights_step,
            format_json: self.reader.format.to_json(),
        }))
    }

    async fn decode(&self, request: Request<Tokens>) -> Result<Response<Text>, Status> {
        let ids = &request.get_ref().ids;
        require(
            ids.len() <= MAX_DECODED_TOKENS,
            format!("`ids` takes up to {MAX_DECODED_TOKENS} tokens"),
        )?;
        let text = block_in_place(|| self.reader.tokenizer.decode_verbatim(ids));
        Ok(Response::new(Text { text: text.map_err(invalid)? }))
    }

    async fn encode(&self, request: Request<Text>) -> Result<Response<Tokens>, Status> {
        let ids = block_in_place(|| self.reader.encode(&request.get_ref().text))?;
        Ok(Response::new(Tokens { ids }))
    }

    async fn render(&self, request: Request<Prompt>) -> Result<Response<Rendered>, Status> {
        block_in_place(|| self.reader.rendered(request.get_ref())).map(Response::new)
    }

    async fn compare(
        &self,
        request: Request<CompareRequest>,
    ) -> Result<Response<Comparison>, Status> {
        let request = request.into_inner();
        let card = Card::parse(&request.judge_json)
            .map_err(|why| invalid(format!("`judge_json`: {why}")))?;
        let showing = Showing {
            card: &card,
            question: &request.question,
            answers: &Vec::from_iter(request.answers.iter().map(String::as_str)),
            weights: &self.library.get(request.weights.as_ref()).await?,
        };
        self.ask_judge(&showing, request.temperature, request.seed).await.map(Response::new)
    }

    async fn transcribe(
        &self,
        request: Request<TranscribeRequest>,
    ) -> Result<Response<Transcript>, Status> {
        block_in_place(|| self.reader.transcript(request.get_ref())).map(Response::new)
    }

    async fn describe(
        &self,
        request: Request<DescribeRequest>,
    ) -> Result<Response<Description>, Status> {
        let Reader { tokenizer, architecture, format } = &self.reader;
        let vocabulary = request
            .get_ref()
            .with_vocabulary
            .then(|| block_in_place(|| tokenizer.vocabulary().collect()));
        Ok(Response::new(Description {
            model_name: self.model_name.clone(),
            context_length: architecture.context_length as u32,
            has_chat_template: tokenizer.has_template(),
            vocabulary: vocabulary.unwrap_or_default(),
            stop_tokens: tokenizer.stop_tokens().to_vec(),
            judge_json: self.library.judge().map(|card| card.to_json()).unwrap_or_default(),
            format_json: format.to_json(),
        }))
    }

    async fn recall(&self, request: Request<RecallRequest>) -> Result<Response<Recalled>, Status> {
        Ok(Response::new(Recalled {
            temperature: self.temperatures.recall(&request.get_ref().replies),
        }))
    }

    async fn score(
        &self,
        request: Request<ScoreRequest>,
    ) -> Result<Response<ScoreResponse>, Status> {
        let request = request.into_inner();
        let job = block_in_place(|| self.reader.scoring(&request))?;
        let weights = self.library.get(request.weights.as_ref()).await?;
        let (prompt, weights_digest) = (job.prompt.clone(), weights.digest.clone());
        let trajectories = self.engine.submit(vec![job], weights)?.await?.into_iter();
        let continuations =
            trajectories.map(|trajectory| Logprobs { values: trajectory.logprobs }).collect();
        Ok(Response::new(ScoreResponse { prompt, continuations, weights_digest }))
    }
}
