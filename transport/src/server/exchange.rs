//! Tells a connection's [`Link`] when a request begins, waits for its body, and has been answered.

use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::middleware::Next;
use axum::response::Response;
use futures::{StreamExt, stream};

use super::activity::Link;
use super::gate::Protocol;

/// Runs the request. Its connection is busy until the answer starts, or to the end of an HTTP stream.
pub(super) async fn answer(
    protocol: Protocol,
    link: Link,
    request: Request,
    next: Next,
) -> Response {
    let busy = Busy::new(link);
    let response = next.run(request).await;
    if matches!(protocol, Protocol::Grpc) || response.body().size_hint().exact().is_some() {
        return response;
    }
    response.map(|body| {
        Body::from_stream(body.into_data_stream().inspect(move |_| {
            let _until_the_stream_is_dropped = &busy;
        }))
    })
}

/// The same request, whose connection is silent while its body is held back.
pub(super) fn watch_body(link: Link, request: Request) -> Request {
    if request.body().is_end_stream() {
        return request;
    }
    let mut upload = Upload { link, is_awaited: false };
    request.map(|body| {
        let mut parts = body.into_data_stream();
        Body::from_stream(stream::poll_fn(move |context| {
            let part = parts.poll_next_unpin(context);
            upload.set_awaited(part.is_pending());
            part
        }))
    })
}

struct Busy(Link);

impl Busy {
    fn new(link: Link) -> Self {
        link.activity().requests += 1;
        Self(link)
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        let mut activity = self.0.activity();
        activity.requests -= 1;
        activity.silent_ticks = 0;
    }
}

struct Upload {
    link: Link,
    is_awaited: bool,
}

impl Upload {
    fn set_awaited(&mut self, is_awaited: bool) {
        if is_awaited != self.is_awaited {
            self.is_awaited = is_awaited;
            let mut activity = self.link.activity();
            activity.silent_ticks = 0;
            if is_awaited {
                activity.awaited_bodies += 1;
            } else {
                activity.awaited_bodies -= 1;
            }
        }
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        self.set_awaited(false);
    }
}
