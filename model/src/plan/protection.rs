//! Keeps autoscalers from removing a node on which a claim holds units.

use serde_json::json;

use super::Planner;
use crate::ledger::Link;
use crate::objects::{Claim, Kind, Name, Node};
use crate::purpose::Purpose;
use crate::write::Write;

impl Planner<'_> {
    pub(super) fn protect_node(&mut self, name: &Name) {
        let ledger = self.ledger;
        let Some(node) = ledger.store.named::<Node>(name).filter(|_| !ledger.is_forecast) else {
            return;
        };
        let is_wanted = ledger.rules.protects_nodes
            && ledger.store.linked::<Claim>(Link::HeldOn(name.clone())).next().is_some();
        let write = |annotations| {
            Write::patch(
                Kind::Node,
                &node.meta,
                Purpose::ProtectNode,
                json!({"metadata": {"annotations": annotations}}),
            )
        };
        self.plan.is_bookkeeping = true;
        self.write(node.protection.change(is_wanted).map(write).map(Write::on_any_version));
    }
}
