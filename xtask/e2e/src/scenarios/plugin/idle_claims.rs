//! The commands for sizes, timers, loans, repacking and earmarks.

use anyhow::Result;

use super::shell::Shell;
use crate::harness::{Build, Scenario, World};
use crate::kinds::CLAIM;
use crate::object::Object;
use crate::scenario;
use crate::scenarios::idle_claims::{IMPATIENT, scatter};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(plugin_resizes_and_extends).local(),
        scenario!(plugin_shows_loans).local(),
        scenario!(plugin_shows_an_earmark_and_a_plan_to_repack).on(&IMPATIENT).alone(),
    ]
}

async fn plugin_resizes_and_extends(w: &World) -> Result<()> {
    w.offer(&[("n1", 4)]).await?;
    w.hold("train", 2, "n1").await?;
    let sh = Shell::admin(w)?.tenant(w).await?;
    sh.run("kubectl gpu resize trian --count 4", 1, &["Did you mean train?"]).await?;
    sh.run("kubectl gpu resize train --count 1 --dry-run", 0, &["count: 1"]).await?;
    sh.run("kubectl gpu resize train --count 4 --wait 2>/dev/null", 0, &["holds 4"]).await?;
    sh.run("kubectl gpu resize train --count 6", 0, &["from 4 to 6"]).await?;
    sh.shows("kubectl gpu list", 0, &["4->6 Bound", "Capacity"]).await?;
    w.free(0).await?;
    sh.shows("kubectl gpu why train", 0, &["keeps 4 units", "@-gpu 6 4 0 0 1 of 1"]).await?;
    sh.run("kubectl gpu resize train --count 1 --wait 2>/dev/null", 0, &["holds 1"]).await?;

    sh.run("kubectl gpu extend train --by 1d", 1, &["has no expiresAt"]).await?;
    sh.run("kubectl gpu extend train --until 2001-01-01T00:00:00Z", 1, &["has passed"]).await?;
    sh.run("kubectl gpu extend train --until 2990-01-01T00:00:00Z --idle 3d", 0, &["idle for 3d"])
        .await?;
    sh.run("kubectl gpu extend train --by 36h", 0, &["2990-01-02T12:00:00Z"]).await?;
    sh.run("kubectl gpu claim brief --class @-gpu --expires-in 1s 2>/dev/null", 0, &["created"])
        .await?;
    w.until(&w.key(CLAIM, "brief"), "Released", |claim| claim.phase() == "Released").await?;
    sh.awaits("kubectl gpu why brief", 0, &["has expired", "extend brief"]).await?;
    sh.run("kubectl gpu extend brief --forever", 0, &["queues again"]).await?;
    w.claim_is("brief", "Bound", "n1").await?;
    sh.matches("resize")
}

async fn plugin_shows_an_earmark_and_a_plan_to_repack(w: &World) -> Result<()> {
    scatter(w).await?;
    let sh = Shell::admin(w)?;
    sh.run("kubectl gpu repack", 1, &["--dry-run"]).await?;
    sh.run("kubectl gpu repack --dry-run", 0, &["Nothing waits"]).await?;
    w.create(w.claim("large", 2)).await?;
    w.claim_waits("large", "Capacity", &["earmarked"]).await?;
    sh.run("kubectl gpu why large | sed 6q", 0, &["node @-n2 is earmarked"]).await?;
    let plan = ["b @-gpu 1 @-n2 @-n1", "large @-gpu 2 - @-n2", "repack.enabled is false"];
    sh.run("kubectl gpu repack --dry-run", 0, &plan).await?;
    w.claim_is("b", "Bound", "n2").await?;
    sh.matches("repack")
}

async fn plugin_shows_loans(w: &World) -> Result<()> {
    w.offer(&[("n1", 2)]).await?;
    let admin = Shell::admin(w)?;
    let sh = admin.tenant(w).await?;
    sh.run("kubectl gpu claim desk --class @-gpu --count 2 --lend 2>/dev/null", 0, &["created"])
        .await?;
    w.lends("desk", 0).await?;
    w.create(w.raw_pod("batch", 1).borrowing()).await?;
    w.pod_runs("batch", "n1").await?;
    w.lends("desk", 1).await?;
    sh.run("kubectl gpu list", 0, &["LOAN"]).await?;
    sh.run("kubectl gpu why desk", 0, &["borrow"]).await?;
    sh.run("kubectl gpu why pod/batch", 0, &["borrow"]).await?;
    admin.run("kubectl gpu top @-gpu", 0, &["LENT"]).await?;
    admin.run("kubectl gpu drain-check @-n1", 1, &["desk", "batch-gpu-0"]).await?;
    sh.matches("loans")
}
