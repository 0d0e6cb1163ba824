//! The OTLP export, which all services share, from the agent's binary to a collector on loopback.

#![allow(clippy::unwrap_used, reason = "helpers of tests")]

mod node;

use std::sync::{Arc, Mutex};

use node::Node;
use node::agent::{Agent, wait_until};
use node::kubelet::{Kubelet, State};
use opentelemetry_proto::tonic::collector::metrics::v1::{
    ExportMetricsServiceRequest, ExportMetricsServiceResponse, metrics_service_server,
};
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTraceServiceRequest, ExportTraceServiceResponse, trace_service_server,
};
use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::resource::v1::Resource;
use tokio::runtime::Runtime;
use tonic::transport::server::{Server, TcpIncoming};
use tonic::{Request, Response, Status};

/// One line for each thing received: the service, then a span's name and trace id, or a metric's name.
#[derive(Clone, Default)]
struct Collector(Arc<Mutex<Vec<String>>>);

impl Collector {
    /// Serves for as long as the runtime lives, at the URL returned.
    fn start(&self, runtime: &Runtime) -> String {
        let _context = runtime.enter();
        let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
        let url = format!("http://{}", incoming.local_addr().unwrap());
        let server = Server::builder()
            .add_service(trace_service_server::TraceServiceServer::new(self.clone()))
            .add_service(metrics_service_server::MetricsServiceServer::new(self.clone()));
        runtime.spawn(server.serve_with_incoming(incoming));
        url
    }

    fn note(&self, resource: Option<&Resource>, what: &str) {
        let attributes = &resource.unwrap().attributes;
        let name = attributes.iter().find(|attribute| attribute.key == "service.name").unwrap();
        if let Some(Value::StringValue(service)) = &name.value.as_ref().unwrap().value {
            self.0.lock().unwrap().push(format!("{service} {what}"));
        }
    }

    fn has(&self, line: &str) -> bool {
        self.0.lock().unwrap().iter().any(|received| received == line)
    }
}

#[tonic::async_trait]
impl trace_service_server::TraceService for Collector {
    async fn export(
        &self,
        request: Request<ExportTraceServiceRequest>,
    ) -> Result<Response<ExportTraceServiceResponse>, Status> {
        for sent in request.into_inner().resource_spans {
            for span in sent.scope_spans.iter().flat_map(|scope| &scope.spans) {
                let id = u128::from_be_bytes(span.trace_id[..].try_into().unwrap());
                self.note(sent.resource.as_ref(), &format!("{} {id:032x}", span.name));
            }
        }
        Ok(Response::new(ExportTraceServiceResponse::default()))
    }
}

#[tonic::async_trait]
impl metrics_service_server::MetricsService for Collector {
    async fn export(
        &self,
        request: Request<ExportMetricsServiceRequest>,
    ) -> Result<Response<ExportMetricsServiceResponse>, Status> {
        for sent in request.into_inner().resource_metrics {
            for metric in sent.scope_metrics.iter().flat_map(|scope| &scope.metrics) {
                self.note(sent.resource.as_ref(), &metric.name);
            }
        }
        Ok(Response::new(ExportMetricsServiceResponse::default()))
    }
}

fn start(variables: &[(&str, &str)]) -> (Agent, Node, Kubelet) {
    let node = Node::new();
    node.card("01:00.0", 1);
    let kubelet = Kubelet::start(&node.socket(), State::default().offer("nvidia.com/gpu", [1]));
    node::cluster::start(&node);
    let agent = Agent::start(&node, variables);
    agent.await_syncs("unchanged", 1.0);
    (agent, node, kubelet)
}

fn trace_of_the_write(agent: &Agent) -> String {
    agent.logged("wrote the GPUNode")["trace_id"].as_str().unwrap().into()
}

#[test]
fn traces_and_metrics_arrive_and_a_log_line_names_its_trace() {
    let (runtime, collector) = (Runtime::new().unwrap(), Collector::default());
    let (agent, _node, _kubelet) = start(&[
        ("OTEL_EXPORTER_OTLP_ENDPOINT", &collector.start(&runtime)),
        ("OTEL_BSP_SCHEDULE_DELAY", "100"),
        ("OTEL_METRIC_EXPORT_INTERVAL", "100"),
    ]);
    let span = format!("gpuclaim-agent sync {}", trace_of_the_write(&agent));
    wait_until(|| collector.has(&span));
    wait_until(|| collector.has("gpuclaim-agent cozystack_gpu_agent_syncs"));
    wait_until(|| collector.has("gpuclaim-agent cozystack_gpu_agent_sync_duration_seconds"));
}

#[test]
fn what_is_buffered_is_sent_at_shutdown() {
    let (runtime, collector) = (Runtime::new().unwrap(), Collector::default());
    let (mut agent, _node, _kubelet) = start(&[
        ("OTEL_EXPORTER_OTLP_ENDPOINT", &collector.start(&runtime)),
        ("OTEL_SERVICE_NAME", "renamed"),
        ("OTEL_BSP_SCHEDULE_DELAY", "3600000"),
        ("OTEL_METRIC_EXPORT_INTERVAL", "3600000"),
    ]);
    let span = format!("renamed sync {}", trace_of_the_write(&agent));
    assert!(!collector.has(&span));
    agent.terminate();
    assert!(collector.has(&span) && collector.has("renamed cozystack_gpu_agent_devices"));
}

#[test]
fn a_collector_that_never_answers_holds_up_neither_work_nor_shutdown() {
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let (mut agent, _node, _kubelet) = start(&[
        ("OTEL_EXPORTER_OTLP_ENDPOINT", &format!("http://{}", silent.local_addr().unwrap())),
        ("OTEL_BSP_SCHEDULE_DELAY", "100"),
        ("OTEL_METRIC_EXPORT_INTERVAL", "100"),
    ]);
    agent.await_syncs("unchanged", 5.0);
    agent.terminate();
}
