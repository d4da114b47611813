//! A worker on its two ports.

use std::sync::Arc;

use rollcage_proto::DESCRIPTORS;
use rollcage_proto::v1::inference_server::InferenceServer;
use rollcage_transport::server::Listeners;
use tokio::task::JoinSet;

use crate::limits::MAX_REQUEST_BYTES;
use crate::{Error, HttpSettings, InferenceWorker, http};

impl InferenceWorker {
    /// Runs until it is dropped; or, once `listeners` are stopped, leaves the server and finishes
    /// its requests. `url` is where environment hosts can reach the gRPC port.
    pub async fn serve(
        self,
        listeners: Listeners,
        url: String,
        http: HttpSettings,
    ) -> Result<(), Error> {
        let worker = Arc::new(Self { model_name: http.model_name.clone(), ..self });
        let service =
            InferenceServer::from_arc(worker.clone()).max_decoding_message_size(MAX_REQUEST_BYTES);
        let stop = listeners.stop_token();
        let routes = http::router(worker.clone(), http);
        let serving = listeners.serve(service, DESCRIPTORS, routes, worker.library.readiness());
        let leaving = async {
            stop.cancelled().await;
            worker.library.leave(&url).await;
            Ok(())
        };
        // A task of its own, since loading a large model would keep this one from saying that it is alive.
        let mut following = JoinSet::new();
        let follower = worker.clone();
        following.spawn(async move { follower.library.follow().await });
        tokio::select! {
            result = futures::future::try_join(serving, leaving) => Ok(result.map(drop)?),
            Some(Ok(status)) = following.join_next() => Err(Error::TurnedAway(status)),
            Some(status) = stop.run_until_cancelled(worker.library.offer(&url)) => Err(Error::TurnedAway(status)),
            () = worker.engine.died() => Err(Error::EngineDied),
        }
    }
}
