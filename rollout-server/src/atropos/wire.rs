//! Bodies as Python clients write them, perhaps gzipped, and refusals as they expect them.

use std::io::Read;

use axum::body::{Body, Bytes};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use flate2::read::MultiGzDecoder;
use rollcage_proto::{MAX_MESSAGE_BYTES, weights};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::Error;

#[derive(Debug)]
pub(super) struct Refusal {
    status: StatusCode,
    pub(super) message: String,
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let status = match error {
            Error::Invalid(_) => StatusCode::UNPROCESSABLE_ENTITY,
            Error::Unworkable(_) => StatusCode::CONFLICT,
            _ => StatusCode::SERVICE_UNAVAILABLE,
        };
        Self { status, message: error.to_string() }
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (self.status, reply(json!({"detail": [{"msg": self.message}]}))).into_response()
    }
}

pub(super) fn reply(value: Value) -> Response {
    reply_bytes(value.to_string().into())
}

pub(super) fn reply_bytes(json: Vec<u8>) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], json).into_response()
}

fn too_large(how: &str) -> Refusal {
    let message =
        format!("the body is over {} MiB{how}; send fewer groups at once", MAX_MESSAGE_BYTES >> 20);
    Refusal { status: StatusCode::PAYLOAD_TOO_LARGE, message }
}

/// A request's body, as it arrived.
pub(super) struct Received {
    bytes: Bytes,
    gzipped: bool,
}

impl Received {
    pub(super) async fn read(headers: &HeaderMap, body: Body) -> Result<Self, Refusal> {
        let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
        let length = text(header::CONTENT_LENGTH).and_then(|length| length.parse::<u64>().ok());
        if length.is_some_and(|length| length > MAX_MESSAGE_BYTES as u64) {
            return Err(too_large(""));
        }
        let gzipped =
            text(header::CONTENT_ENCODING).is_some_and(|name| name.eq_ignore_ascii_case("gzip"));
        let bytes = axum::body::to_bytes(body, MAX_MESSAGE_BYTES).await;
        Ok(Self { bytes: bytes.map_err(|_| too_large(", or was cut short"))?, gzipped })
    }

    /// Whether parsing is quick enough to be done on the runtime's own threads.
    pub(super) fn is_small(&self) -> bool {
        self.bytes.len() < if self.gzipped { 1 << 10 } else { 1 << 15 }
    }

    pub(super) fn parse<T: DeserializeOwned>(&self) -> Result<T, Refusal> {
        from_json(&self.json()?)
    }

    /// With a digest of its text. Two gzip files of one text may differ.
    pub(super) fn parse_with_digest<T: DeserializeOwned>(&self) -> Result<(T, String), Refusal> {
        let json = self.json()?;
        Ok((from_json(&json)?, weights::digest(&json)))
    }

    fn json(&self) -> Result<Bytes, Refusal> {
        let mut inflated = Vec::new();
        if self.gzipped {
            let mut limited =
                MultiGzDecoder::new(&self.bytes[..]).take(MAX_MESSAGE_BYTES as u64 + 1);
            limited.read_to_end(&mut inflated).map_err(|_| Refusal {
                status: StatusCode::BAD_REQUEST,
                message: "Invalid gzip payload".into(),
            })?;
            if inflated.len() > MAX_MESSAGE_BYTES {
                return Err(too_large(" once it is decompressed"));
            }
        }
        Ok(if self.gzipped { inflated.into() } else { self.bytes.clone() })
    }
}

fn from_json<T: DeserializeOwned>(json: &[u8]) -> Result<T, Refusal> {
    // Tracking the path costs time, so it is done only for a body that fails.
    serde_json::from_slice(json).map_err(|error| {
        let tracked = serde_path_to_error::deserialize::<_, T>(
            &mut serde_json::Deserializer::from_slice(json),
        );
        let path =
            tracked.err().map(|error| error.path().to_string()).filter(|path| path.len() > 1);
        let hint = match error.is_syntax() {
            true => "; JSON has no NaN, Infinity or lone surrogates",
            false => "",
        };
        Error::Invalid(format!("`{}`: {error}{hint}", path.as_deref().unwrap_or("body"))).into()
    })
}
