//! Logs, traces and metrics.
//!
//! Logs go to standard error and metrics to `/metrics`. Traces and metrics also leave over OTLP once the
//! standard `OTEL_*` variables ask for it.

mod logs;

use opentelemetry::KeyValue;
use opentelemetry::trace::TracerProvider;
use opentelemetry_otlp::{ExporterBuildError, MetricExporter, SpanExporter};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::metrics::{Instrument, MeterProviderBuilder, SdkMeterProvider, Stream};
use opentelemetry_sdk::trace::{Sampler, SdkTracerProvider};
use prometheus::Registry;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{EnvFilter, filter};

pub use logs::{LogFormat, printable};

use crate::metrics::{BUDGET_LIMIT, BUDGET_USED, UNIT_SECONDS};

/// kube's client logs each failed call as an error, which its caller reports with the cause.
const DEFAULT_LOG_FILTER: &str =
    "info,actix_server=warn,opentelemetry=warn,kube_client::client::builder=off";
/// Past its limit the SDK folds new series into one, and its own limit of 2000 would spoil bills.
const MOST_TENANT_SERIES: usize = 100_000;

#[derive(Debug, thiserror::Error)]
pub enum TelemetryError {
    #[error("RUST_LOG is not a log filter such as `info,gpuclaim_controller=debug`")]
    LogFilter(#[from] filter::ParseError),
    #[error("{variable} is {value:?}, but only {supported} is supported")]
    Unsupported { variable: String, value: String, supported: &'static str },
    #[error("cannot set up the OTLP export; check the OTEL_* variables")]
    Exporter(#[from] ExporterBuildError),
    #[error("cannot set up the Prometheus export")]
    Prometheus(#[from] opentelemetry_sdk::error::OTelSdkError),
    #[error("cannot set up logging")]
    Subscriber(#[from] tracing_subscriber::util::TryInitError),
}

pub(crate) struct Telemetry {
    tracers: SdkTracerProvider,
    meters: SdkMeterProvider,
    registry: Registry,
}

impl Telemetry {
    pub(crate) fn install(
        service: &'static str,
        format: LogFormat,
    ) -> Result<Self, TelemetryError> {
        let resource = resource(service);
        let tracers = SdkTracerProvider::builder().with_resource(resource.clone());
        let tracers = if exports("TRACES", variable)? {
            tracers.with_batch_exporter(SpanExporter::builder().with_tonic().build()?).build()
        } else {
            // Spans that record nothing still have the ids that tie log lines together.
            tracers.with_sampler(Sampler::AlwaysOff).build()
        };

        let registry = Registry::new();
        let mut meters = scraped_meters(&registry)?.with_resource(resource);
        if exports("METRICS", variable)? {
            meters = meters.with_periodic_exporter(MetricExporter::builder().with_tonic().build()?);
        }
        let meters = meters.build();
        opentelemetry::global::set_meter_provider(meters.clone());

        let log_filter =
            EnvFilter::try_new(variable("RUST_LOG").as_deref().unwrap_or(DEFAULT_LOG_FILTER))?;
        // Only our own spans: tracing the exporter's gRPC calls would feed on itself.
        let ours = Targets::new().with_target("gpuclaim", Level::INFO);
        let traces = tracing_opentelemetry::layer()
            .with_tracer(tracers.tracer("gpuclaim"))
            .with_filter(ours);
        let logs = logs::layer(format, std::io::stderr).with_filter(log_filter);
        tracing_subscriber::registry().with(traces).with(logs).try_init()?;
        Ok(Self { tracers, meters, registry })
    }

    pub(crate) fn registry(&self) -> Registry {
        self.registry.clone()
    }

    pub(crate) async fn flush(self) {
        // The providers block until the exporters, which need the runtime, are done.
        let Self { tracers, meters, .. } = self;
        let traces = tokio::task::spawn_blocking(move || tracers.shutdown());
        let metrics = tokio::task::spawn_blocking(move || meters.shutdown());
        for (signal, flush) in [("traces", traces), ("metrics", metrics)] {
            if let Ok(Err(error)) = flush.await {
                tracing::warn!(%error, "could not send the last {signal}");
            }
        }
    }
}

fn scraped_meters(registry: &Registry) -> Result<MeterProviderBuilder, TelemetryError> {
    let scraped = opentelemetry_prometheus::exporter()
        .with_registry(registry.clone())
        .scope_info_enabled(false);
    let per_tenant = |instrument: &Instrument| {
        [UNIT_SECONDS, BUDGET_USED, BUDGET_LIMIT]
            .iter()
            .find(|metric| metric.instrument_name() == instrument.name())?;
        Stream::builder().with_cardinality_limit(MOST_TENANT_SERIES).build().ok()
    };
    Ok(SdkMeterProvider::builder().with_reader(scraped.build()?).with_view(per_tenant))
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.trim().is_empty())
}

fn resource(service: &'static str) -> Resource {
    let named = variable("OTEL_SERVICE_NAME").is_some()
        || variable("OTEL_RESOURCE_ATTRIBUTES")
            .is_some_and(|attributes| attributes.contains("service.name="));
    let resource = Resource::builder()
        .with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")));
    if named { resource.build() } else { resource.with_service_name(service).build() }
}

/// Whether the variables ask for an OTLP export of `signal`. Unlike the specification's default, silence means no.
fn exports(
    signal: &str,
    variable: impl Fn(&str) -> Option<String>,
) -> Result<bool, TelemetryError> {
    let for_signal = |option: &str| {
        [format!("OTEL_EXPORTER_OTLP_{signal}_{option}"), format!("OTEL_EXPORTER_OTLP_{option}")]
            .into_iter()
            .find_map(|name| variable(&name).map(|value| (name, value)))
    };
    if variable("OTEL_SDK_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true")) {
        return Ok(false);
    }
    let exporter = format!("OTEL_{signal}_EXPORTER");
    match variable(&exporter) {
        Some(value) if value.eq_ignore_ascii_case("otlp") => {}
        Some(value) if value.eq_ignore_ascii_case("none") => return Ok(false),
        Some(value) if signal == "METRICS" && value.eq_ignore_ascii_case("prometheus") => {
            return Ok(false);
        }
        Some(value) => {
            return Err(TelemetryError::Unsupported {
                variable: exporter,
                value,
                supported: "`otlp` or `none`",
            });
        }
        None if for_signal("ENDPOINT").is_none() => return Ok(false),
        None => {}
    }
    if let Some((variable, value)) = for_signal("PROTOCOL").filter(|(_, value)| value != "grpc") {
        return Err(TelemetryError::Unsupported { variable, value, supported: "`grpc`" });
    }
    if let Some((variable, value)) =
        for_signal("ENDPOINT").filter(|(_, value)| value.starts_with("https:"))
    {
        return Err(TelemetryError::Unsupported {
            variable,
            value,
            supported: "an http:// endpoint",
        });
    }
    Ok(true)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn traces(variables: &[(&str, &str)]) -> Result<bool, String> {
        let variable = |name: &str| {
            variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.to_string())
        };
        exports("TRACES", variable).map_err(|error| error.to_string())
    }

    #[test]
    fn thousands_of_tenants_keep_a_series_each() {
        let registry = Registry::new();
        let meters = scraped_meters(&registry).unwrap().build();
        let meter = opentelemetry::metrics::MeterProvider::meter(&meters, "test");
        let seconds =
            meter.f64_counter(UNIT_SECONDS.instrument_name()).with_description("kept").build();
        for tenant in 0..5000 {
            seconds.add(1.0, &[KeyValue::new("namespace", format!("tenant-{tenant}"))]);
        }
        let families = registry.gather();
        let billed = families.iter().find(|family| family.name() == UNIT_SECONDS.name).unwrap();
        assert_eq!((billed.get_metric().len(), billed.help()), (5000, "kept"));
    }

    #[test]
    fn the_export_is_off_until_a_variable_asks_for_it() {
        let endpoint = ("OTEL_EXPORTER_OTLP_ENDPOINT", "http://collector:4317");
        assert_eq!(traces(&[]), Ok(false));
        assert_eq!(traces(&[("OTEL_EXPORTER_OTLP_METRICS_ENDPOINT", endpoint.1)]), Ok(false));
        assert_eq!(traces(&[endpoint]), Ok(true));
        assert_eq!(traces(&[("OTEL_TRACES_EXPORTER", "otlp")]), Ok(true));
        assert_eq!(traces(&[endpoint, ("OTEL_TRACES_EXPORTER", "none")]), Ok(false));
        assert_eq!(traces(&[endpoint, ("OTEL_SDK_DISABLED", "TRUE")]), Ok(false));
        assert_eq!(
            traces(&[endpoint, ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json")]),
            Err(r#"OTEL_EXPORTER_OTLP_PROTOCOL is "http/json", but only `grpc` is supported"#
                .into())
        );
    }
}
