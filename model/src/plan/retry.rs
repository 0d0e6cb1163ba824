//! Wakes a VM whose VMI was refused, or a VMI whose launcher was.
//!
//! KubeVirt doubles its wait after each refusal, but tries again at once when an annotation changes. Ours
//! holds a digest of all that admission looks at, so it changes whenever the cause may have ended.

use std::time::Duration;

use gpuclaim_api::names::RETRY_ANNOTATION;
use jiff::Timestamp;
use serde_json::json;

use super::Planner;
use crate::objects::{
    Claim, ClaimSet, Class, Key, Kind, Name, Namespace, Object, digest, named_claims,
};
use crate::{Guard, Purpose, Write};

/// KubeVirt's one attempt after a wake-up can fail by chance, as when it reaches a webhook replica that is
/// going away, and its condition does not show that. So a wake-up is repeated after each of these pauses.
const REPEATS: [Duration; 3] =
    [Duration::from_secs(5), Duration::from_secs(15), Duration::from_secs(45)];

/// From a mark about these circumstances: how often it has been repeated, and when it was written.
fn read_mark(mark: &str, circumstances: &str) -> Option<(usize, Timestamp)> {
    let (repeats, time) = mark.strip_prefix(circumstances)?.trim_start().split_once(' ')?;
    Some((repeats.parse().ok()?, time.parse().ok()?))
}

impl<'a> Planner<'a> {
    pub(super) fn retry(&mut self, kind: Kind, key: &Key) {
        let Some(object) = self.ledger.store.object(kind, key) else { return };
        let Some(retry) = object.retry().filter(|_| !object.meta().is_deleting) else { return };
        let mut mark = None;
        if let Some(since) = &retry.refused_since {
            let circumstances = self.circumstances(object, since);
            let repeats = match retry.mark.as_ref().and_then(|it| read_mark(it, &circumstances)) {
                None => 0,
                Some((done, time)) => match REPEATS.get(done) {
                    Some(pause) if self.has_passed(time, *pause) => done + 1,
                    _ => return,
                },
            };
            mark = Some(format!("{circumstances} {repeats} {}", self.stamp()));
        }
        let patch = json!({"metadata": {"annotations": {RETRY_ANNOTATION: mark}}});
        let guard = mark.map(|_| Guard::WebhookAnswers(key.namespace.clone()));
        self.plan.is_bookkeeping = true;
        self.write(Write::patch(kind, object.meta(), Purpose::WakeVm, patch).guarded(guard));
    }

    fn circumstances(&mut self, object: &'a Object, refused_since: &Name) -> Name {
        let (ledger, namespace) = (self.ledger, object.meta().namespace());
        let mut claims = Vec::new();
        for claim in self.claims_that_matter(object) {
            let user = claim.status.attached.as_deref();
            let user = user.map(|user| (&user.uid, ledger.is_leaving(user)));
            let (meta, status) = (&claim.meta, &claim.status);
            let booking = (
                status.phase,
                status.held,
                &status.node,
                status.idle_since,
                status.is_changing_hands(),
            );
            claims.push((
                &meta.uid,
                meta.generation,
                meta.is_deleting,
                claim.is_expired(),
                booking,
                user,
            ));
        }
        let class = |it: &'a Class| (&it.meta.uid, &it.spec, it.meta.is_deleting);
        let classes: Vec<_> = ledger.class_specs().map(class).collect();
        let is_entitled = ledger.store.named(namespace).map(Namespace::is_entitled_to_vgpu);
        let sets =
            ledger.store.in_namespace::<ClaimSet>(namespace).filter(|set| !set.is_for_gang());
        let sets: Vec<_> =
            sets.map(|set| (&set.meta.uid, set.meta.generation, set.meta.is_deleting)).collect();
        digest(&format!(
            "{:?}",
            (refused_since, claims, sets, classes, is_entitled, ledger.permitted())
        ))
    }

    fn claims_that_matter(&self, object: &'a Object) -> Vec<&'a Claim> {
        let (ledger, key) = (self.ledger, &object.meta().key);
        let (annotation, vmi) = match object {
            Object::Vm(vm) => (&vm.annotation, None),
            Object::Vmi(vmi) => (&vmi.annotation, Some(vmi.id())),
            _ => return Vec::new(),
        };
        let own = vmi.iter().flat_map(|id| ledger.claims_of(id));
        if annotation.is_none() {
            // Its instancetype may name claims, and any may be `for` it or need its quota.
            let all = ledger.store.in_namespace::<Claim>(&key.namespace);
            return all.filter(|claim| !claim.is_template).chain(own).collect();
        }
        let named =
            named_claims(annotation.as_ref()).filter_map(|name| ledger.get(&key.sibling(name)));
        named.chain(own).collect()
    }
}
