//! Log lines. An event is always one line, whatever text a user put into its message or fields.

use std::borrow::Cow;
use std::fmt::{self, Write};

use opentelemetry::trace::TraceContextExt;
use serde_json::{Map, Value};
use tracing::field::{Field, Visit};
use tracing::{Event, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::fmt::format::{JsonFields, Writer};
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormattedFields, MakeWriter};
use tracing_subscriber::registry::LookupSpan;

/// The form of log lines.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum LogFormat {
    /// One JSON object a line, with trace ids
    Json,
    /// For people
    Text,
}

/// Escapes whatever could end a line, steer a terminal or reorder text, in a way that JSON allows too.
pub fn printable(text: &str) -> Cow<'_, str> {
    let is_unsafe =
        |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    if !text.contains(is_unsafe) {
        return text.into();
    }
    let escape = |c: char| match c {
        '\n' => r"\n".into(),
        c if is_unsafe(c) => format!(r"\u{:04x}", u32::from(c)),
        c => c.to_string(),
    };
    text.chars().map(escape).collect::<String>().into()
}

pub(super) fn layer<S, W>(format: LogFormat, writer: W) -> impl Layer<S>
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    W: for<'a> MakeWriter<'a> + 'static,
{
    tracing_subscriber::fmt::layer()
        .fmt_fields(JsonFields::new())
        .event_format(format)
        .with_writer(writer)
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> FormatEvent<S, JsonFields> for LogFormat {
    fn format_event(
        &self,
        context: &FmtContext<'_, S, JsonFields>,
        mut out: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let mut fields = Fields::default();
        for span in context.event_scope().into_iter().flat_map(|scope| scope.from_root()) {
            if let Some(recorded) = span.extensions().get::<FormattedFields<JsonFields>>() {
                fields.0.extend(
                    serde_json::from_str::<Map<String, Value>>(recorded).unwrap_or_default(),
                );
            }
        }
        event.record(&mut fields);
        let Fields(mut fields) = fields;
        // These steer the tracing and log bridges, and mean nothing to a reader.
        fields.retain(|name, _| !name.starts_with("otel.") && !name.starts_with("log."));
        let message = fields.remove("message").unwrap_or_else(|| "".into());
        let (time, metadata) = (jiff::Timestamp::now(), event.metadata());
        let (level, target) = (metadata.level(), metadata.target());

        let mut line = String::new();
        match self {
            Self::Text => {
                write!(line, "{time:.3} {level:>5} {}", message.as_str().unwrap_or_default())?;
                fields.iter().try_for_each(|(name, value)| write!(line, " {name}={value}"))?;
            }
            Self::Json => {
                let trace = opentelemetry::Context::map_current(|current| {
                    current.span().span_context().clone()
                });
                if trace.is_valid() {
                    fields.insert("trace_id".into(), trace.trace_id().to_string().into());
                    fields.insert("span_id".into(), trace.span_id().to_string().into());
                }
                write!(
                    line,
                    r#"{{"time":"{time:.3}","level":"{level}","message":{message},"logger":"{target}""#
                )?;
                fields.iter().try_for_each(|(name, value)| write!(line, r#","{name}":{value}"#))?;
                line.push('}');
            }
        }
        writeln!(out, "{}", printable(&line))
    }
}

#[derive(Default)]
struct Fields(Map<String, Value>);

impl Fields {
    fn put(&mut self, field: &Field, value: impl Into<Value>) {
        self.0.insert(field.name().into(), value.into());
    }
}

impl Visit for Fields {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.put(field, format!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.put(field, value);
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.put(field, value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.put(field, value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.put(field, value);
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.put(field, value);
    }
}

#[cfg(test)]
mod tests {
    use opentelemetry::trace::TracerProvider;
    use opentelemetry_sdk::trace::{Sampler, SdkTracerProvider};
    use tracing_subscriber::prelude::*;

    use super::*;

    const HOSTILE: &str = "a\n{\"level\":\"ERROR\"}\r\u{1b}[2J\u{9b}\u{202e}";

    fn logged(format: LogFormat) -> String {
        let file = tempfile::NamedTempFile::new().unwrap();
        let tracer =
            SdkTracerProvider::builder().with_sampler(Sampler::AlwaysOff).build().tracer("test");
        let subscriber = tracing_subscriber::registry()
            .with(tracing_opentelemetry::layer().with_tracer(tracer))
            .with(layer(format, file.reopen().unwrap()));
        tracing::subscriber::with_default(subscriber, || {
            let _span = tracing::info_span!("admit", hook = HOSTILE).entered();
            tracing::warn!(claim = %HOSTILE, count = 2, "refused {HOSTILE}");
        });
        let text = std::fs::read_to_string(file).unwrap();
        let line = text.strip_suffix('\n').unwrap();
        assert!(line.chars().all(|c| c.is_ascii() && !c.is_control()), "{line:?}");
        line.into()
    }

    #[test]
    fn a_json_line_keeps_users_text_and_carries_the_trace_id() {
        let line: Value = serde_json::from_str(&logged(LogFormat::Json)).unwrap();
        assert_eq!(line["message"], format!("refused {HOSTILE}"));
        assert_eq!((&line["claim"], &line["hook"]), (&HOSTILE.into(), &HOSTILE.into()));
        assert_eq!((&line["level"], &line["count"]), (&"WARN".into(), &2.into()));
        assert_eq!(line["trace_id"].as_str().map(str::len), Some(32));
    }

    #[test]
    fn a_text_line_escapes_users_text() {
        assert!(
            logged(LogFormat::Text)
                .contains(r#" WARN refused a\n{"level":"ERROR"}\u000d\u001b[2J"#)
        );
    }
}
