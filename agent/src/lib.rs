//! gpuclaim's node agent: one node's GPUs and their health, kept in its GPUNode.
//!
//! [`hardware`] and [`kubelet`] read, [`inventory`] decides with no I/O, and [`sync`] writes.

pub mod device_id;
pub mod hardware;
pub mod inspect;
pub mod inventory;
pub mod kubelet;
pub mod sync;

use std::path::PathBuf;

/// Where the agent reads the node's facts.
#[derive(Clone, Debug, clap::Args)]
#[group(id = "sources")]
pub struct Sources {
    /// Where the node's /sys is mounted
    #[arg(long, value_name = "DIR", default_value = "/sys")]
    pub sysfs: PathBuf,

    /// Where the node's /proc is mounted; only driver/nvidia/gpus is read
    #[arg(long, value_name = "DIR", default_value = "/proc")]
    pub procfs: PathBuf,

    /// Kubelet's pod-resources socket
    #[arg(
        long,
        value_name = "FILE",
        default_value = "/var/lib/kubelet/pod-resources/kubelet.sock"
    )]
    pub pod_resources_socket: PathBuf,
}
