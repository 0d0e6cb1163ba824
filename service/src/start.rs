//! The start and the end of a service's process.

use std::io::Write;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use kube::config::{KubeConfigOptions, Kubeconfig};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::probes::{ProbeServer, Readiness};
use crate::settings::{Settings, SettingsError};
use crate::telemetry::{LogFormat, Telemetry, TelemetryError};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// `EX_SOFTWARE` of sysexits.h.
const PANIC_EXIT_CODE: i32 = 70;

/// The flags that every service takes.
#[derive(Clone, Debug, clap::Args)]
#[group(id = "service")]
pub struct Args {
    /// YAML file with settings
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,

    /// One setting, which wins over the file and over GPUCLAIM_* variables; may be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    pub set: Vec<String>,

    /// Print the settings that result from all layers as JSON, and exit; needs no cluster
    #[arg(long)]
    pub print_settings: bool,

    /// How to reach the cluster [default: KUBECONFIG, else the pod's service account]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,

    /// The namespace that gpuclaim runs in [default: that of the service account or kubeconfig]
    #[arg(long, env = "POD_NAMESPACE", value_name = "NAMESPACE", value_parser = crate::flags::object_name)]
    pub namespace: Option<String>,

    /// Where /healthz, /readyz and /metrics are served, over plain HTTP
    #[arg(long, value_name = "ADDRESS", default_value = "0.0.0.0:8080")]
    pub probe_address: SocketAddr,

    /// The form of log lines; RUST_LOG filters them
    #[arg(long, value_name = "FORMAT", value_enum, default_value_t = LogFormat::Json)]
    pub log_format: LogFormat,
}

impl Args {
    /// Does what `--print-settings` asks for.
    pub fn print_settings(&self) -> Result<(), StartError> {
        let mut settings = self.load_settings()?;
        if let Some(namespace) = &self.namespace {
            settings.exempt(namespace);
        }
        writeln!(std::io::stdout(), "{:#}", settings.to_json()).map_err(StartError::Print)
    }

    fn load_settings(&self) -> Result<Settings, SettingsError> {
        Settings::load(self.config.as_deref(), std::env::vars_os(), &self.set)
    }
}

/// Why a service could not start.
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(transparent)]
    Settings(#[from] SettingsError),
    #[error("cannot print the settings")]
    Print(#[source] std::io::Error),
    #[error(transparent)]
    Telemetry(#[from] TelemetryError),
    #[error("cannot use the kubeconfig")]
    Kubeconfig(#[from] kube::config::KubeconfigError),
    #[error(
        "no cluster to talk to: pass --kubeconfig, set KUBECONFIG, or run in a pod with a service account"
    )]
    NoCluster(#[from] kube::config::InClusterError),
    #[error("cannot set up a client for the API server")]
    Client(#[source] Box<kube::Error>),
    #[error("cannot serve probes on {address}; choose another --probe-address")]
    Probes { address: SocketAddr, source: std::io::Error },
    #[error("cannot listen for signals")]
    Signals(#[source] std::io::Error),
}

/// A started service.
pub struct Service {
    pub settings: Settings,
    /// The namespace that gpuclaim runs in.
    pub namespace: String,
    /// Retries nothing and has no read timeout: wrap calls in [`crate::retry::within`].
    pub client: kube::Client,
    pub readiness: Readiness,
    /// Cancelled by SIGTERM or SIGINT. A service may also cancel it itself.
    pub shutdown: CancellationToken,
    probes: ProbeServer,
    telemetry: Telemetry,
}

impl Service {
    /// Starts the process-wide parts, so it is called once. `name` is the binary's.
    ///
    /// Create metric instruments only after this: earlier ones record nothing.
    pub async fn start(name: &'static str, args: &Args) -> Result<Self, StartError> {
        exit_on_panic();
        let mut settings = args.load_settings()?;
        let telemetry = Telemetry::install(name, args.log_format)?;
        let client = connect(args.kubeconfig.as_deref()).await?;
        let namespace =
            args.namespace.clone().unwrap_or_else(|| client.default_namespace().to_owned());
        settings.exempt(&namespace);

        let shutdown = cancelled_by_signals().map_err(StartError::Signals)?;
        let readiness = Readiness::new(shutdown.clone());
        let probes =
            ProbeServer::start(args.probe_address, readiness.clone(), telemetry.registry())
                .map_err(|source| StartError::Probes { address: args.probe_address, source })?;
        tracing::info!(version = env!("CARGO_PKG_VERSION"), namespace, probes = %probes.address, "{name} started");
        Ok(Self { settings, namespace, client, readiness, shutdown, probes, telemetry })
    }

    /// Where the probes are served, which tells the port when 0 was asked for.
    pub fn probe_address(&self) -> SocketAddr {
        self.probes.address
    }

    /// Stops the probes and sends what telemetry is still buffered.
    pub async fn stop(self) {
        self.shutdown.cancel();
        self.probes.stop().await;
        self.telemetry.flush().await;
        tracing::info!("stopped");
    }
}

/// Tokio and actix catch a task's panic, and the service would go on without that task and look healthy.
/// All state is in API objects, so a restart loses nothing.
fn exit_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::exit(PANIC_EXIT_CODE);
    }));
}

/// Never falls back to `~/.kube/config`: a service must not act on a cluster that nobody named.
async fn connect(kubeconfig: Option<&Path>) -> Result<kube::Client, StartError> {
    let file = match kubeconfig {
        Some(path) => Some(Kubeconfig::read_from(path)?),
        None => Kubeconfig::from_env()?,
    };
    let mut config = match file {
        Some(file) => {
            kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?
        }
        None => kube::Config::incluster()?,
    };
    // A retry hidden in the client could outlive a lease or an admission deadline.
    config.default_retry = false;
    config.connect_timeout = Some(CONNECT_TIMEOUT);
    kube::Client::try_from(config).map_err(|error| StartError::Client(Box::new(error)))
}

/// By SIGTERM or SIGINT.
pub fn cancelled_by_signals() -> std::io::Result<CancellationToken> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let shutdown = CancellationToken::new();
    let token = shutdown.clone();
    tokio::spawn(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        tracing::info!("shutting down");
        token.cancel();
        interrupt.recv().await;
        tracing::warn!("interrupted while shutting down; exiting at once");
        std::process::exit(130);
    });
    Ok(shutdown)
}
