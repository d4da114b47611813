//! A worker on its two ports.

use std::sync::Arc;

use rollcage_proto::DESCRIPTORS;
use rollcage_proto::v1::inference_server::InferenceServer;
use rollcage_transport::server::Listeners;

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
        tokio::select! {
            result = futures::future::try_join(serving, leaving) => Ok(result.map(drop)?),
            status = worker.library.follow(&url, &stop) => Err(Error::TurnedAway(status)),
            () = worker.engine.died() => Err(Error::EngineDied),
        }
    }
}
