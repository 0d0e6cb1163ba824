//! A leader's death at the worst moment.

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::chaos::proxy::Proxy;
use crate::chaos::rig::Rig;
use crate::harness::{Scenario, World};
use crate::kinds::CLAIM;
use crate::object::Object;
use crate::scenario;

const PATIENCE: Duration = Duration::from_secs(120);

pub fn scenarios() -> Vec<Scenario> {
    vec![scenario!(case_11_a_bind_whose_reply_is_lost_with_its_leader_is_one_booking).alone()]
}

async fn case_11_a_bind_whose_reply_is_lost_with_its_leader_is_one_booking(
    world: &World,
) -> Result<()> {
    let body = async |proxy: &Proxy| lose_the_reply_and_the_leader(world, proxy).await;
    world.local()?.behind_proxy("controller", body).await
}

async fn lose_the_reply_and_the_leader(world: &World, proxy: &Proxy) -> Result<()> {
    let rig = Rig::new(world.local()?, PATIENCE).await?;
    world.offer(&[("n1", 1), ("n2", 1)]).await?;
    let leader = rig.leader().await?;
    let first = world.key(CLAIM, "first");
    let swallowed = proxy.swallow_reply(first.path(), "\"Bound\"");
    world.create(world.claim("first", 1)).await?;
    tokio::time::timeout(PATIENCE, swallowed).await.context("no bind came by the proxy")??;
    rig.kill(&leader).await?;
    let stored = world.claim_is("first", "Bound", "n1").await?;

    // Booked twice, the first would leave no room for the second; forgotten, it would leave some for the third.
    world.hold("second", 1, "n2").await?;
    world.create(world.claim("third", 1)).await?;
    world.claim_waits("third", "Capacity", &[]).await?;
    let now = world.get(&first).await?;
    ensure!(now.at("/status") == stored.at("/status"), "the new leader changed the booking: {now}");
    world.never(&first, "on n2", |claim| claim.node() == world.name("n2")).await
}
