//! Claims bound per second from a backlog, beside the same status writes with no controller.

use anyhow::{Result, ensure};
use gpuclaim_e2e::harness::Build;
use gpuclaim_e2e::kinds::CLAIM;
use gpuclaim_e2e::object::Object;
use serde_json::{Value, json};

use crate::placements::Placements;
use crate::row::Row;
use crate::site::{self, BACKLOG, BASELINE, CLASS_NAME, OURS, Site, each};
use crate::{Options, side_by_side};

pub async fn measure(options: &Options) -> Result<Vec<Row>> {
    let mut runs = Vec::new();
    for run in 0..options.runs {
        let both = async |site: &Site| {
            side_by_side(run, async || ours(site, CLASS_NAME).await, async || bare(site).await)
                .await
        };
        let (ours, bare) = Site::with(options, both).await?;
        eprintln!("claims: {ours:.0} bound a second, {bare:.0} bare writes");
        runs.push((ours, bare));
    }
    let measure = "Claims bound, backlog of 2,000";
    Ok(vec![Row::compared(measure, "/s", "bare status writes", runs).at_least(0.9)])
}

pub async fn ours(site: &Site, class: &str) -> Result<f64> {
    backlog(site, OURS, class).await?;
    let bound = site.watch(CLAIM, OURS).await?;
    let both = async { tokio::try_join!(rate(bound), site.rig.local.start("controller")) };
    let (rate, ()) = site.profiled("ours", both).await?;
    site.rig.local.stop("controller").await?;
    let claims = site.rig.admin.list(CLAIM, OURS).await?;
    ensure!(
        claims.iter().all(|claim| claim.phase() == "Bound"),
        "a claim with a node is not Bound"
    );
    Ok(rate)
}

async fn bare(site: &Site) -> Result<f64> {
    let claims = backlog(site, BASELINE, CLASS_NAME).await?;
    let bound = site.watch(CLAIM, BASELINE).await?;
    let writes = each(BACKLOG, async |index| site.bind_by_hand(&claims[index], index).await);
    Ok(site.profiled("bare", async { tokio::try_join!(rate(bound), writes) }).await?.0)
}

pub async fn backlog(site: &Site, namespace: &str, class: &str) -> Result<Vec<Value>> {
    let order = async |index| {
        site.rig
            .admin
            .create(
                &site::claim(namespace, &format!("order-{index}"))
                    .spec(json!({"className": class})),
            )
            .await
    };
    each(BACKLOG, order).await
}

/// From the first to the last, which leaves out the controller's start.
pub async fn rate(mut bound: Placements) -> Result<f64> {
    let (first, last) = bound.span(BACKLOG).await?;
    Ok((BACKLOG - 1) as f64 / (last - first).as_secs_f64())
}
