//! What a claim, a placeholder or a borrower adds to a VM's start. The simulator plays KubeVirt and the kubelets.

use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::Result;
use gpuclaim_e2e::harness::{Build, Cluster, STANDARD, World, lending};
use gpuclaim_e2e::kinds::{CLASS, POD};
use serde_json::json;

use crate::Options;
use crate::placements::Placements;
use crate::row::{Row, quantile};

const NO_GPU: &str = "no-gpu";
const STARTS: usize = 20;
/// Each takes the grace, and the pause before a claim lends again.
const RECLAIMS: usize = 3;
const GRACE_SECONDS: f64 = 3.0;

pub async fn measure(options: &Options) -> Result<Vec<Row>> {
    let local = options.place.local("bench");
    let work = async {
        local.up(&STANDARD, &["--release"]).await?;
        let cluster = Rc::new(Cluster::of(&options.place, &local).await?);
        let patience = Duration::from_secs(options.place.patience);
        let [plain, backed, lent] = [
            site(&cluster, "plain").await?,
            site(&cluster, "backed").await?,
            site(&cluster, "lent").await?,
        ];
        backed.back_with("1Gi").await?;
        lent.patch(
            &lent.key(CLASS, "gpu"),
            json!({"spec": {"reclaimGrace": format!("{GRACE_SECONDS}s")}}),
        )
        .await?;
        for (w, claim) in [
            (&plain, plain.claim("a", 1)),
            (&backed, backed.claim("a", 1)),
            (&lent, lending(lent.claim("a", 1))),
        ] {
            w.create(claim).await?;
            w.create(w.vm("owner").using("a").spec(json!({"runStrategy": "Halted"}))).await?;
        }
        plain.create(plain.vm(NO_GPU).spec(json!({"runStrategy": "Halted"}))).await?;
        let (mut runs, mut claim_runs, mut reclaims) = (Vec::new(), Vec::new(), Vec::new());
        for _ in 0..options.runs {
            let (mut with, mut without, mut no_gpu) = (Vec::new(), Vec::new(), Vec::new());
            for _ in 0..STARTS {
                backed.placeholder_runs("a", "n1").await?;
                with.push(start(&backed, "owner", patience).await? * 1e3);
                without.push(start(&plain, "owner", patience).await? * 1e3);
                no_gpu.push(start(&plain, NO_GPU, patience).await? * 1e3);
            }
            let [with, without, no_gpu] = [with, without, no_gpu].map(|it| quantile(it, 0.5));
            runs.push((with, without));
            claim_runs.push((without, no_gpu));
            for _ in 0..RECLAIMS {
                lent.create(lent.raw_pod("borrower", 1).borrowing().slow_to_stop(3600)).await?;
                lent.pod_runs("borrower", "n1").await?;
                reclaims.push(start(&lent, "owner", patience).await? - GRACE_SECONDS);
            }
        }
        eprintln!(
            "starts, with a placeholder and without: {runs:.0?} ms; beyond the grace: {reclaims:.2?} s"
        );
        Ok(vec![
            Row::compared("A VM's start on a ready claim, p50", "ms", "with no GPU", claim_runs)
                .at_most(1.3),
            Row::compared(
                "A VM's start on a claim with a placeholder, p50",
                "ms",
                "without one",
                runs,
            ),
            Row::alone(
                "A lender's start, beyond reclaimGrace, longest",
                "s",
                [quantile(reclaims, 1.0)],
            )
            .at_most(5.0),
        ])
    };
    local.ended_after(work).await
}

async fn site(cluster: &Rc<Cluster>, name: &str) -> Result<World> {
    let w = World::new(cluster, name).await?;
    w.offer(&[("n1", 1)]).await.map(|()| w)
}

/// The seconds from the order to start until a watch shows the launcher bound. Stops the VM again.
async fn start(w: &World, vm: &str, patience: Duration) -> Result<f64> {
    w.claim_is("a", "Bound", "n1").await?;
    let mut bound = Placements::start(&w.client, POD, &w.namespace, patience).await?;
    bound.ignore("borrower");
    let sent = Instant::now();
    let (_, seen) = tokio::try_join!(w.set_run_strategy(vm, "Always"), bound.next())?;
    w.vm_runs(vm, "n1").await?;
    w.stop_vm(vm).await?;
    Ok((seen - sent).as_secs_f64())
}
