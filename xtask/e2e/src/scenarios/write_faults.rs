//! The controller's writes fail, for one tenant or for all.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::json;

use crate::chaos::proxy::{Call, Fault, Proxy, writes_in};
use crate::chaos::rig::Rig;
use crate::harness::{Scenario, World};
use crate::kinds::{CLAIM, LEASE};
use crate::object::Object;
use crate::{SYSTEM_NAMESPACE, scenario};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(writes_that_fail_for_one_tenant_hold_up_no_other).alone(),
        scenario!(writes_that_time_out_become_fewer_and_the_lease_is_kept).alone(),
    ]
}

/// When the calls came that met one fault.
#[derive(Clone, Default)]
struct Arrivals(Arc<Mutex<Vec<Instant>>>);

impl Arrivals {
    fn times(&self) -> MutexGuard<'_, Vec<Instant>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn note(&self, fault: Fault) -> Option<Fault> {
        self.times().push(Instant::now());
        Some(fault)
    }

    async fn at_least(&self, w: &World, count: usize) -> Result<()> {
        w.eventually(&format!("{count} failed writes"), async || {
            let seen = self.times().len();
            ensure!(seen >= count, "there were {seen}");
            Ok(())
        })
        .await
    }

    /// The controller waits 5 s for an answer, so the unanswered calls of the last 4 s were all in flight.
    fn in_flight_at(&self, time: Instant) -> usize {
        let is_open = |sent: &&Instant| **sent <= time && time - **sent < Duration::from_secs(4);
        self.times().iter().filter(is_open).count()
    }
}

/// A tenant whose writes fail and a neighbour, with nodes and a class of their own.
struct Neighbours {
    failing: World,
    other: World,
    failures: Arrivals,
}

impl Neighbours {
    async fn new(w: &World, name: &str, nodes: &[(&str, u32)]) -> Result<Self> {
        let mut other = w.within(&w.name(name), json!({})).await?;
        other.id = w.name(name);
        other.offer(nodes).await?;
        let failing = other.within(&other.name("failing"), json!({})).await?;
        Ok(Self { failing, other, failures: Arrivals::default() })
    }

    /// `code` gets a write in the failing namespace and the number of failures so far.
    fn rule(
        &self,
        code: fn(&Call, usize) -> Option<u16>,
    ) -> impl Fn(&Call) -> Option<Fault> + use<> {
        let (namespace, failures) = (self.failing.namespace.clone(), self.failures.clone());
        move |call| {
            let so_far = failures.times().len();
            let code = code(call, so_far).filter(|_| writes_in(call, &namespace))?;
            failures.note(Fault::Refuse(code))
        }
    }
}

/// The three stories share one restart of the controller, and wait side by side.
async fn writes_that_fail_for_one_tenant_hold_up_no_other(w: &World) -> Result<()> {
    let body = async |proxy: &Proxy| {
        let moving = Neighbours::new(w, "move", &[("n1", 2)]).await?;
        moving.failing.hold("idle", 1, "n1").await?;
        moving.other.add_node(moving.other.node("n2", 1)).await?;
        moving.other.free(2).await?;
        let missing = Neighbours::new(w, "missing", &[("n1", 1)]).await?;
        let refused = Neighbours::new(w, "refused", &[("n1", 1)]).await?;

        let every_write_gets_500 = moving.rule(|_, _| Some(500));
        let every_write_gets_404 = missing.rule(|_, _| Some(404));
        let the_bind_gets_429_then_403 = refused.rule(|call, so_far| {
            let is_bind = String::from_utf8_lossy(call.body()).contains(r#""phase":"Bound""#);
            is_bind.then_some(if so_far == 0 { 429 } else { 403 })
        });
        proxy.set_rule(move |call| {
            every_write_gets_500(call)
                .or_else(|| every_write_gets_404(call))
                .or_else(|| the_bind_gets_429_then_403(call))
        });
        let reported = async {
            refused.failing.create(refused.failing.claim("older", 1)).await?;
            refused.failing.claim_waits("older", "WriteRefused", &["403"]).await?;
            the_unit_goes_to_the_neighbour(&refused).await
        };
        let resent = async {
            missing.failing.create(missing.failing.claim("older", 1)).await?;
            the_unit_goes_to_the_neighbour(&missing).await
        };
        tokio::try_join!(a_move_that_fails_frees_its_order(&moving), reported, resent)?;

        proxy.set_rule(|_| None);
        for Neighbours { failing, other, .. } in [&missing, &refused] {
            other.delete(&other.key(CLAIM, "newer")).await?;
            failing.claim_is("older", "Bound", "n1").await?;
        }
        Ok(())
    };
    w.local()?.behind_proxy("controller", body).await
}

async fn a_move_that_fails_frees_its_order(pair: &Neighbours) -> Result<()> {
    let Neighbours { failing, other, failures } = pair;
    other.create(other.claim("order", 2)).await?;
    failures.at_least(other, 1).await?;
    other.add_node(other.node("n3", 2)).await?;
    other.claim_is("order", "Bound", "n3").await?;
    failing.claim_is("idle", "Bound", "n1").await.map(drop)
}

async fn the_unit_goes_to_the_neighbour(pair: &Neighbours) -> Result<()> {
    pair.failures.at_least(&pair.other, 2).await?;
    pair.other.hold("newer", 1, "n1").await.map(drop)
}

/// An overloaded API server: no write to a claim is answered, and with more than `SEATS` of them open, a
/// renewal of the Lease is turned away.
async fn writes_that_time_out_become_fewer_and_the_lease_is_kept(w: &World) -> Result<()> {
    const SEATS: usize = 16;
    /// Longer than a leader's term.
    const OVERLOAD: Duration = Duration::from_secs(12);
    let local = w.local()?;
    let tenants = [w.clone(), w.within(&w.name("second"), json!({})).await?];
    w.offer(&[("n1", 200)]).await?;
    w.hold("before", 1, "n1").await?;
    let body = async |proxy: &Proxy| {
        // The orders are there before the leader is, so that it has them all to write at once.
        local.stop("controller").await?;
        for (index, tenant) in tenants.iter().cycle().take(150).enumerate() {
            tenant.create(tenant.claim(&format!("order-{index}"), 1)).await?;
        }
        let writes = Arrivals::default();
        let (seen, namespaces) =
            (writes.clone(), tenants.each_ref().map(|it| it.namespace.clone()));
        proxy.set_rule(move |call| {
            let path = call.uri().path();
            if path.contains("/gpuclaims/") && namespaces.iter().any(|it| writes_in(call, it)) {
                return seen.note(Fault::Hang);
            }
            let is_crowded_out = path.contains("/leases/")
                && writes_in(call, SYSTEM_NAMESPACE)
                && seen.in_flight_at(Instant::now()) > SEATS;
            is_crowded_out.then_some(Fault::Refuse(429))
        });
        local.start("controller").await?;
        writes.at_least(w, SEATS + 1).await?;
        let (began, lease) = (Instant::now(), LEASE.key(SYSTEM_NAMESPACE, "gpuclaim-controller"));
        let acquired = w.get(&lease).await?.at("/spec/acquireTime").clone();

        w.eventually("few writes in flight", async || {
            let open = writes.in_flight_at(Instant::now());
            ensure!(began.elapsed() > OVERLOAD && (1..=SEATS).contains(&open), "there are {open}");
            Ok(())
        })
        .await?;
        let times = writes.times().clone();
        let most = times.into_iter().map(|time| writes.in_flight_at(time)).max();
        ensure!(most <= Some(64), "{most:?} writes were in flight at once");
        Rig::new(local, Duration::from_secs(60)).await?.leader().await?;
        ensure!(*w.get(&lease).await?.at("/spec/acquireTime") == acquired, "the Lease was lost");

        proxy.set_rule(|_| None);
        w.hold("after", 1, "n1").await.map(drop)
    };
    local.behind_proxy("controller", body).await
}
