//! `cargo xtask e2e upgrade --from REV`: upgrades a cluster from another revision, and rolls it back.
//!
//! After each step a new [`Tenant`] moves in, so every mix of versions books, starts and refuses something. All
//! earlier tenants must then still have what they had. [`interface`] and [`stored`] keep what the scenarios need to
//! compare this checkout with a release, without that release's source.

mod helm;
pub mod interface;
mod revision;
pub mod stored;
mod tenant;

use std::fs;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use serde_json::json;

pub use self::revision::Revision;
pub use self::tenant::Tenant;
use crate::harness::{Build, Cluster, Local, Place, Setup, World, lending};
use crate::kinds::{CLAIM, CLAIM_SET, CLASS, POD};
use crate::object::Object;

pub const SETUP: Setup = Setup {
    name: "upgrade",
    values: &["global.lostCapacityGrace=3s"],
    kubevirt: true,
    dra: "stock",
};
/// In the order of docs/upgrading.md.
const COMPONENTS: [&str; 5] = ["crds", "controller", "webhook", "scheduler", "agent"];
/// What `--record` has kept of the last release.
const RELEASED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/released");

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    place: Place,
    /// The revision to start from
    #[arg(long)]
    commit: String,
    /// Its source, with its debug build in `target`
    #[arg(long)]
    checkout: PathBuf,
    /// Keep its objects and its interface for the scenarios
    #[arg(long)]
    record: bool,
}

pub async fn run(options: &Options) -> Result<()> {
    let (place, started) = (&options.place, Instant::now());
    let (old, new) = (Revision::at(&options.checkout), Revision::ours()?);
    let offered = interface::of(&old).await?;
    if options.record {
        interface::record(&options.commit, &offered)?;
    }
    interface::check_kept(&offered, &interface::of(&new).await?)?;
    println!("ok      all {} entries of its interface are still there", offered.len());

    let local = place.local(SETUP.name);
    let work = async {
        local.up(&SETUP, &[&format!("--checkout={}", old.root.display())]).await?;
        let cluster = Rc::new(Cluster::of(place, &local).await?);
        let mut run = Run { cluster, local: &local, tenants: Vec::new() };
        run.upgrade_and_roll_back(&old, &new, options.record).await
    };
    local.ended_after(work).await?;

    helm::upgrade_and_roll_back(place, &old, &new).await?;
    println!("ok      Helm upgrades the umbrella with its values, and rolls it back");
    println!("the upgrade and the rollback passed, in {:.0?}", started.elapsed());
    Ok(())
}

struct Run<'a> {
    cluster: Rc<Cluster>,
    local: &'a Local,
    tenants: Vec<Tenant>,
}

impl Run<'_> {
    async fn upgrade_and_roll_back(
        &mut self,
        old: &Revision,
        new: &Revision,
        record: bool,
    ) -> Result<()> {
        // The first one's pods wait until after the upgrade, and all others' until after the rollback.
        self.add_tenant(stored::TENANT).await?;
        if record {
            stored::record(&self.tenants[0].world).await?;
        }
        self.add_tenant("before").await?;
        COMPONENTS.iter().try_for_each(|component| self.check_program(component, old))?;
        self.passed("the old revision has claims in every phase").await?;

        for component in COMPONENTS {
            self.switch(component, old, new, &[]).await?;
            self.add_tenant(&format!("new-{component}")).await?;
            self.passed(&format!("upgraded the {component}")).await?;
        }
        self.tenants[0].start_what_waits().await?;
        self.passed("what waited before the upgrade has started").await?;

        self.use_a_claim_set().await?;
        self.passed("a claim set has served a pod, and is deleted for the rollback").await?;

        self.lend_and_keep().await?;
        self.passed("a loan and a placeholder have come, and are ended for the rollback").await?;

        if !old.has_chart("scheduler") {
            self.leave_the_scheduler(new).await?;
            self.passed("no pod waits for the scheduler any more").await?;
        }
        for component in COMPONENTS.into_iter().rev() {
            self.switch(component, new, old, &[]).await?;
            self.add_tenant(&format!("old-{component}")).await?;
            self.passed(&format!("rolled back the {component}")).await?;
        }
        try_join_all(self.tenants[1..].iter_mut().map(Tenant::start_what_waits)).await?;
        self.passed("what waited before the rollback has started").await
    }

    async fn use_a_claim_set(&self) -> Result<()> {
        let w = World::new(&self.cluster, "sets").await?;
        w.offer(&[("n1", 2)]).await?;
        let set = w.create(w.claim_set("s", 2, 1)).await?;
        w.create(w.pod("p").on_set("s")).await?;
        w.set_has("s", 2, 1).await?;
        w.delete(&w.key(POD, "p")).await?;
        w.delete(&set.key(CLAIM_SET)).await?;
        w.free(2).await
    }

    /// Ends both as docs/upgrading.md says.
    async fn lend_and_keep(&self) -> Result<()> {
        let w = World::new(&self.cluster, "loans").await?;
        w.offer(&[("n1", 2)]).await?;
        w.back_with("1Gi").await?;
        w.create(w.claim("kept", 1)).await?;
        w.placeholder_runs("kept", "n1").await?;
        let lender = w.create(lending(w.claim("lent", 1))).await?;
        w.create(w.raw_pod("borrower", 1).borrowing()).await?;
        w.pod_runs("borrower", "n1").await?;
        w.patch(&lender.key(CLAIM), json!({"spec": {"whenIdle": "Keep"}})).await?;
        w.gone(&w.key(POD, "borrower")).await?;
        w.patch(&w.key(CLASS, "gpu"), json!({"spec": {"placeholder": null}})).await?;
        w.no_placeholder("kept").await?;
        w.no_placeholder("lent").await
    }

    /// What docs/upgrading.md asks for before a rollback to a release that has no scheduler.
    async fn leave_the_scheduler(&mut self, new: &Revision) -> Result<()> {
        for component in ["controller", "webhook"] {
            self.switch(component, new, new, &["global.routeTo=none"]).await?;
        }
        let counts =
            try_join_all(self.tenants.iter_mut().map(Tenant::recreate_routed_pods)).await?;
        ensure!(counts.iter().any(|count| *count > 0), "no pod was waiting for the scheduler");
        Ok(())
    }

    async fn switch(
        &self,
        component: &str,
        from: &Revision,
        to: &Revision,
        more_values: &[&str],
    ) -> Result<()> {
        let mut args = vec!["switch".to_owned(), component.to_owned()];
        for (flag, revision) in [("from", from), ("to", to)] {
            args.extend(
                (!revision.is_ours).then(|| format!("--{flag}={}", revision.root.display())),
            );
        }
        args.extend(SETUP.values.iter().chain(more_values).map(|value| format!("--set={value}")));
        self.local.xtask(&args.iter().map(String::as_str).collect::<Vec<_>>()).await?;
        self.check_program(component, to)
    }

    /// A step that left the other revision running would pass all other checks.
    fn check_program(&self, component: &str, revision: &Revision) -> Result<()> {
        let process = match component {
            "crds" => return Ok(()),
            "scheduler" => {
                let runs = self.local.path("scheduler-0.pid").exists();
                ensure!(runs == revision.has_chart(component), "the scheduler runs: {runs}");
                return Ok(());
            }
            "agent" => format!("agent-{}", self.tenants[0].world.name("n1")),
            // The replica that is replaced last.
            _ => format!("{component}-1"),
        };
        let pid = fs::read_to_string(self.local.path(&format!("{process}.pid")))
            .with_context(|| format!("{process} does not run"))?;
        let program = fs::read_link(format!("/proc/{}/exe", pid.trim()))?;
        let expected = revision.binaries.canonicalize()?;
        ensure!(program.starts_with(expected), "{process} is {}", program.display());
        Ok(())
    }

    async fn add_tenant(&mut self, name: &str) -> Result<()> {
        let world = World::new(&self.cluster, name).await?;
        self.tenants.push(Tenant::move_in(world).await?);
        Ok(())
    }

    /// Checks every tenant and the logs, and reports the step.
    async fn passed(&self, step: &str) -> Result<()> {
        let checks = try_join_all(self.tenants.iter().map(Tenant::check));
        checks.await.with_context(|| format!("after the step \"{step}\""))?;
        for (name, log) in self.local.logs() {
            // The second replica would hide a crash of the first.
            let crash = log.lines().find(|line| line.contains("panicked at"));
            ensure!(crash.is_none(), "{name} crashed: {}", crash.unwrap_or_default());
        }
        println!("ok      {step}");
        Ok(())
    }
}
