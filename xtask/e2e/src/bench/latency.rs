//! The time from an order to Bound on a quiet cluster, beside a create and a status write.

use std::time::{Duration, Instant};

use anyhow::Result;
use gpuclaim_e2e::kinds::CLAIM;
use tokio::time::{MissedTickBehavior, interval};

use crate::row::{Row, quantile};
use crate::site::{self, BASELINE, OURS, Site};
use crate::{Options, side_by_side};

const WARM_UP: usize = 20;
/// With fewer, one pause of the API server decides the p99. Both sides' orders must fit the nodes.
const ORDERS: usize = 1500;
/// Long enough for one order to be over before the next.
const PACE: Duration = Duration::from_millis(20);

pub async fn measure(options: &Options) -> Result<Vec<Row>> {
    let mut runs = Vec::new();
    for run in 0..options.runs {
        let both = async |site: &Site| {
            side_by_side(run, async || ours(site).await, async || orders(site, BASELINE).await)
                .await
        };
        let (ours, bare) = Site::with(options, both).await?;
        let [p50, p99] =
            [0.5, 0.99].map(|share| (quantile(ours.clone(), share), quantile(bare.clone(), share)));
        eprintln!("latency, ours and bare: p50 {p50:.2?} ms, p99 {p99:.2?} ms");
        runs.push([p50, p99]);
    }
    let row = |measure, index: usize| {
        let runs = runs.iter().map(|run| run[index]);
        Row::compared(measure, "ms", "a create and a status write", runs).at_most(1.5)
    };
    Ok(vec![row("Order to Bound, p50", 0), row("Order to Bound, p99", 1)])
}

async fn ours(site: &Site) -> Result<Vec<f64>> {
    site.start_controller().await?;
    let times = orders(site, OURS).await?;
    site.rig.local.stop("controller").await?;
    Ok(times)
}

/// Milliseconds from sending each order until a watch shows it bound.
async fn orders(site: &Site, namespace: &str) -> Result<Vec<f64>> {
    let mut bound = site.watch(CLAIM, namespace).await?;
    let mut pace = interval(PACE);
    pace.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut times = Vec::new();
    for index in 0..WARM_UP + ORDERS {
        let claim = site::claim(namespace, &format!("order-{index}"));
        let order = async {
            let claim = site.rig.admin.create(&claim).await?;
            if namespace == BASELINE {
                site.bind_by_hand(&claim, index).await?;
            }
            Ok(())
        };
        pace.tick().await;
        let sent = Instant::now();
        let ((), seen) = tokio::try_join!(order, bound.next())?;
        times.push((seen - sent).as_secs_f64() * 1e3);
    }
    Ok(times.split_off(WARM_UP))
}
