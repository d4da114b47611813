//! Spans, sent over OTLP as the standard `OTEL_*` variables say, and their context between processes.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use opentelemetry::Context;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{TraceContextExt, TracerProvider};
use opentelemetry_otlp::WithTonicConfig;
use opentelemetry_otlp::tonic_types::transport::ClientTlsConfig;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{SdkTracerProvider, SpanData, SpanExporter};
use tracing::{Span, Subscriber};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::Layer;
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::registry::LookupSpan;

/// The W3C header that names a span.
pub const HEADER: &str = "traceparent";
/// How long a process that is ending waits for the collector.
const LAST_EXPORT: Duration = Duration::from_secs(3);

#[derive(Debug, thiserror::Error)]
#[error("cannot send traces: {0}; check the OTEL_* variables")]
pub struct SetupError(String);

/// Sends the last spans when it is dropped.
pub struct Exporter(SdkTracerProvider);

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.trim().is_empty())
}

fn otlp_setting(name: &str) -> Option<String> {
    variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}"))
        .or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
}

impl Exporter {
    /// `None` unless an endpoint is set. It needs a tokio runtime that outlives it.
    pub fn from_environment(service: &str) -> Result<Option<Self>, SetupError> {
        let is = |name, value| variable(name).is_some_and(|set| set.eq_ignore_ascii_case(value));
        let is_off = is("OTEL_SDK_DISABLED", "true") || is("OTEL_TRACES_EXPORTER", "none");
        let Some(endpoint) = otlp_setting("ENDPOINT").filter(|_| !is_off) else { return Ok(None) };
        let builder = opentelemetry_otlp::SpanExporter::builder();
        let otlp = match otlp_setting("PROTOCOL").as_deref() {
            None | Some("http/protobuf") => builder.with_http().build(),
            Some("grpc") if endpoint.starts_with("https://") => {
                let roots = ClientTlsConfig::new().with_native_roots();
                builder.with_tonic().with_tls_config(roots).build()
            }
            Some("grpc") => builder.with_tonic().build(),
            Some(other) => {
                return Err(SetupError(format!(
                    "the protocol is http/protobuf or grpc, not {other}"
                )));
            }
        };
        let otlp = otlp.map_err(|error| SetupError(error.to_string()))?;
        let is_named = variable("OTEL_SERVICE_NAME").is_some()
            || variable("OTEL_RESOURCE_ATTRIBUTES")
                .is_some_and(|all| all.contains("service.name="));
        let resource = match is_named {
            true => Resource::builder(),
            false => Resource::builder().with_service_name(service.to_owned()),
        };
        let provider = SdkTracerProvider::builder()
            .with_batch_exporter(Warning { otlp, is_failing: AtomicBool::new(false) })
            .with_resource(resource.build());
        Ok(Some(Self(provider.build())))
    }

    /// Our own spans alone. Log lines stay out, since they may quote prompts and replies.
    pub(crate) fn layer<S: Subscriber + for<'a> LookupSpan<'a>>(&self) -> impl Layer<S> + use<S> {
        tracing_opentelemetry::layer()
            .with_tracer(self.0.tracer("rollcage"))
            .with_location(false)
            .with_threads(false)
            .with_tracked_inactivity(false)
            .with_filter(filter_fn(|site| site.is_span() && site.target().starts_with("rollcage")))
    }
}

impl Drop for Exporter {
    fn drop(&mut self) {
        self.0.shutdown_with_timeout(LAST_EXPORT).ok();
    }
}

/// Says once in each outage that spans are being lost.
#[derive(Debug)]
struct Warning {
    otlp: opentelemetry_otlp::SpanExporter,
    is_failing: AtomicBool,
}

impl SpanExporter for Warning {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let outcome = self.otlp.export(batch).await;
        let was_failing = self.is_failing.swap(outcome.is_err(), Ordering::Relaxed);
        if let (Err(error), false) = (&outcome, was_failing) {
            tracing::warn!("traces are being lost ({error}); check OTEL_EXPORTER_OTLP_ENDPOINT");
        }
        outcome
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.otlp.set_resource(resource);
    }
}

/// The value of [`HEADER`] for the current span, if there is one and traces are on.
pub fn current() -> Option<String> {
    let mut headers = HashMap::new();
    TraceContextPropagator::new().inject_context(&Span::current().context(), &mut headers);
    headers.remove(HEADER)
}

fn context_of(traceparent: &str) -> Context {
    let headers = HashMap::from([(HEADER.to_owned(), traceparent.to_owned())]);
    TraceContextPropagator::new().extract_with_context(&Context::new(), &headers)
}

/// Makes `span`, which has not been entered, a child of a span in another process.
pub fn continue_from(span: &Span, traceparent: &str) {
    // It fails only when traces are off.
    span.set_parent(context_of(traceparent)).ok();
}

/// Links two spans of different traces, each to the other.
pub fn link(a: &Span, b: &Span) {
    let identity = |span: &Span| span.context().span().span_context().clone();
    let (of_a, of_b) = (identity(a), identity(b));
    a.add_link(of_b);
    b.add_link(of_a);
}
