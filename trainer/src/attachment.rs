//! Taking the trainer's place on a rollout server, and keeping it.

use std::time::Duration;

use futures::stream;
use rollcage_proto::client::Server;
use rollcage_proto::rpc;
use rollcage_proto::v1::{Checkpoint, Plan, TrainerToken};
use rollcage_transport::client::Backoff;
use tokio::time::sleep;
use tonic::Status;

const BEAT: Duration = Duration::from_secs(1);

/// Waits until the last trainer has gone, and gives the committed checkpoint. Fails if that trainer is alive.
pub(crate) async fn await_vacancy(
    server: &Server,
    plan: &Plan,
) -> Result<Option<Checkpoint>, Status> {
    let (mut first_seen, mut backoff) = (None, Backoff::default());
    loop {
        let vacancy = rpc!(server, inquire, plan.clone()).await?;
        match (vacancy.trainer_seen, first_seen) {
            (None, _) => return Ok(vacancy.committed),
            (seen, None) => {
                tracing::info!(
                    "the run has had a trainer lately; waiting to see whether it is alive"
                );
                first_seen = seen;
            }
            (seen, _) if seen == first_seen => {}
            _ => {
                return Err(Status::failed_precondition(
                    "another trainer is running on this rollout server; stop it first, or start this run on a server or a --namespace of its own",
                ));
            }
        }
        backoff.pause().await;
    }
}

/// Says that this trainer is alive, for as long as it is awaited.
pub(crate) async fn attend(server: Server, token: TrainerToken) {
    let beats = |token: TrainerToken| {
        stream::unfold(Duration::ZERO, move |pause| {
            let token = token.clone();
            async move {
                sleep(pause).await;
                Some((token, BEAT))
            }
        })
    };
    loop {
        // A trainer that has been replaced hears of it at its next call.
        server.client().attend(beats(token.clone())).await.ok();
        sleep(BEAT).await;
    }
}
