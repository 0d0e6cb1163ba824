//! What gpuclaim's services share: settings, telemetry, probes, shutdown and watches.
//!
//! Nothing here decides anything about GPUs. A binary flattens [`Args`] into its own flags, calls
//! [`Service::start`], works until [`Service::shutdown`] is cancelled, and calls [`Service::stop`].

pub mod crypto;
pub mod feed;
pub mod flags;
pub mod lenient;
pub mod metrics;
mod probes;
pub mod retry;
pub mod scheduler;
pub mod settings;
mod start;
mod telemetry;
pub mod watch;

pub use lenient::Lenient;
pub use probes::{Check, Readiness};
pub use settings::Settings;
pub use start::{Args, Service, StartError, cancelled_by_signals};
pub use telemetry::{LogFormat, printable};
pub use tokio_util::sync::CancellationToken;
