//! The moves that we choose, to repack or to leave a cordoned node. An idle claim makes one only to a node
//! on which its owner is known to be able to start.

use super::{Planner, Wait};
use crate::objects::{Claim, Name, RejectedNode};
use crate::policy;
use crate::schedule::Request;

impl<'a> Planner<'a> {
    /// What the claim and its group need of another node, or why they stay where they are.
    pub(super) fn move_request(&mut self, claim: &'a Claim) -> Result<Request<'a>, Wait> {
        let request = self.group_request(claim)?;
        for member in request.claims() {
            if let Some(obstacle) =
                policy::obstacle_to_move(self.ledger, member, |it| request.has(it))
            {
                return Err(Wait::immovable(
                    claim.home().map_or("", |node| node),
                    member.name(),
                    obstacle,
                ));
            }
        }
        // The last pod has shown what is only expected of a VM that has not run.
        let mut request = Request { expected: None, ..self.with_owners_load(request) };
        if request.has_owner() {
            request.avoided_labels = self.ledger.repelling_labels(claim);
        }
        request.rejected = self.still_rejected(&claim.status.rejected);
        Ok(request)
    }

    /// The request, with the CPU and memory that its owner's next start will ask for.
    pub(super) fn with_owners_load(&self, mut request: Request<'a>) -> Request<'a> {
        let owning_vm = request.claims().next().and_then(|claim| self.ledger.owning_vm(claim));
        request.load = owning_vm.map(|vm| vm.generous_load()).unwrap_or_default();
        for last_use in &request.remembered {
            request.load.merge(&last_use.requests, u64::max);
        }
        request
    }

    /// The nodes that are still skipped because the scheduler refused a pod there.
    pub(super) fn still_rejected<'b>(
        &mut self,
        all: impl IntoIterator<Item = &'b RejectedNode>,
    ) -> Vec<Name> {
        let mut nodes = Vec::new();
        for rejected in all.into_iter().filter(|it| self.ledger.is_in_force(it, self.now)) {
            nodes.push(rejected.node_name.clone());
            self.plan.wakes.at(rejected.until);
        }
        nodes
    }
}
