//! Runs scenarios: one or more clusters per [`Setup`], and many scenarios at a time on each.
//!
//! A scenario is an `async fn(&World) -> Result<()>`. Its [`World`] gives it a namespace, and names for nodes,
//! classes and resources that no other scenario has. It waits on conditions and never sleeps: that something does
//! *not* happen is shown by a reason for the wait, or by a later event and [`World::never`].

mod claim_sets;
mod cluster;
mod dra;
mod history;
mod hook;
mod idle;
mod machines;
mod objects;
mod proxied;
mod report;
mod runner;
mod usage;
mod waits;
mod world;

use futures::future::LocalBoxFuture;

pub use self::cluster::{Cluster, Local, Place};
pub use self::dra::{DRIVER, allocation, devices_of};
pub use self::hook::Hook;
pub use self::idle::{is_protected, lending};
pub use self::objects::{Build, HOSTNAME, apart, mounting, template};
pub use self::runner::{Options, run};
pub use self::waits::{CLAIMS_READY, is_gated, is_of, is_routed, is_unschedulable, mentions};
pub use self::world::{EXAMPLES, World};

/// What a cluster is installed with. Each costs the start of a cluster, so scenarios share them where they can.
#[derive(Debug, PartialEq, serde::Serialize)]
pub struct Setup {
    pub name: &'static str,
    /// Values of the umbrella chart, as for `helm --set`.
    pub values: &'static [&'static str],
    pub kubevirt: bool,
    /// As for `cargo xtask up --dra`.
    pub dra: &'static str,
}

pub const STANDARD: Setup = Setup {
    name: "standard",
    values: &["global.lostCapacityGrace=3s", "global.ignoredResourceNames={nvidia.com/nic}"],
    kubevirt: true,
    dra: "stock",
};

pub const STRICT: Setup = Setup {
    name: "strict",
    values: &["global.rawResourceNames=forbidden", "global.whenNotReady=deny"],
    kubevirt: true,
    dra: "stock",
};

/// Without our scheduler, so that every pod is booked at the gate and pinned.
pub const PINNED: Setup = Setup {
    name: "pinned",
    values: &["global.lostCapacityGrace=3s", "scheduler.enabled=false"],
    kubevirt: true,
    dra: "stock",
};

/// With neither KubeVirt nor DRA.
pub const BARE: Setup = Setup {
    name: "bare",
    values: &["global.rawResourceNames=allowed"],
    kubevirt: false,
    dra: "off",
};

type Body = for<'a> fn(&'a World) -> LocalBoxFuture<'a, anyhow::Result<()>>;

pub struct Scenario {
    name: &'static str,
    body: Body,
    setup: &'static Setup,
    local: bool,
    alone: bool,
    restarts_api_server: bool,
    needs_browser: bool,
    is_heavy: bool,
}

impl Scenario {
    pub fn new(name: &'static str, body: Body) -> Self {
        Self {
            name,
            body,
            setup: &STANDARD,
            local: false,
            alone: false,
            restarts_api_server: false,
            needs_browser: false,
            is_heavy: false,
        }
    }

    pub fn on(self, setup: &'static Setup) -> Self {
        Self { setup, ..self }
    }

    /// It needs the local cluster's processes or files, and is skipped elsewhere.
    pub fn local(self) -> Self {
        Self { local: true, ..self }
    }

    /// It stops services or changes what all scenarios share, so no other runs on its cluster meanwhile.
    /// The harness starts the services again.
    pub fn alone(self) -> Self {
        Self { local: true, alone: true, ..self }
    }

    /// It keeps two cores busy, so no other cluster runs beside its own.
    pub fn heavy(self) -> Self {
        Self { is_heavy: true, ..self }
    }

    /// It is skipped where there is no browser.
    pub fn in_a_browser(self) -> Self {
        Self { needs_browser: true, ..self.alone() }
    }

    /// An API server that is starting refuses calls until it has read the roles, so the logs of this scenario's
    /// cluster cannot show that a chart lacks a right. Give it a setup of its own.
    pub fn restarting_the_api_server(self) -> Self {
        Self { restarts_api_server: true, ..self.alone() }
    }
}

/// The setups of `scenarios`, in the order of their first use.
pub fn setups<'a>(scenarios: impl IntoIterator<Item = &'a Scenario>) -> Vec<&'static Setup> {
    let mut setups = Vec::new();
    for scenario in scenarios {
        if !setups.contains(&scenario.setup) {
            setups.push(scenario.setup);
        }
    }
    setups
}

/// The [`Scenario`] that runs a function, and is named after it.
#[macro_export]
macro_rules! scenario {
    ($function:ident) => {
        $crate::harness::Scenario::new(stringify!($function), |world| Box::pin($function(world)))
    };
}
