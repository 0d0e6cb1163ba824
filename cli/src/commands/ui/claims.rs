//! The page's claims and claim sets, each with what `why` says of it.

use gpuclaim_api::conditions::WAITING;
use gpuclaim_model::explain::{Why, reference};
use gpuclaim_model::objects::{Claim, ClaimSet, Class, Key, Kind};
use serde_json::{Value, json};

use super::source::Source;
use super::views::Question;

/// Of claims, and of sets. Each that waits costs a search over all nodes.
const MOST_SHOWN: usize = 50;
const MOST_NODE_NAMES: usize = 5;

pub(super) fn view(source: &Source<'_>, question: &Question) -> Value {
    let (ledger, budgets, now) = (source.ledger(), source.budgets(), source.cluster.now());
    let is_wanted = |key: &Key| {
        (question.namespace.is_empty() || key.namespace == *question.namespace)
            && (question.search.is_empty() || key.to_string().contains(&question.search))
    };
    let is_there = |claim: &Claim| {
        let mut nodes =
            claim.status.node.iter().filter(|_| claim.is_charged()).chain(claim.earmark());
        question.node.is_empty() || nodes.any(|node| *node == *question.node)
    };
    let why = |kind, key: &Key| {
        ledger
            .why(kind, key, &budgets.containing(&key.namespace).unwrap_or_default(), now)
            .map(shortened)
    };

    let mut claims =
        Vec::from_iter(ledger.all::<Claim>().filter(|it| is_wanted(&it.meta.key) && is_there(it)));
    claims.sort_by_key(|it| it.status.conditions.get(WAITING).is_none());
    let claim = |it: &&Claim| {
        json!({
            "namespace": it.meta.namespace(), "name": it.name(), "class": it.class, "count": it.count,
            "phase": it.status.phase, "isReleasing": it.meta.is_deleting,
            "isOwn": !it.is_template && it.membership.is_none(),
            "set": it.membership.as_ref().map(|it| &it.set.name),
            "usedBy": it.consumer().map(reference), "lent": it.status.lent, "borrowed": it.status.borrowed,
            "idleSince": it.status.idle_since, "expiresAt": it.expires_at, "idleSeconds": ledger.idle_span(it).map(|span| span.as_secs()),
            "why": why(Kind::Claim, &it.meta.key),
        })
    };
    let mut sets = Vec::from_iter(
        ledger.all::<ClaimSet>().filter(|it| question.node.is_empty() && is_wanted(&it.meta.key)),
    );
    sets.sort_by_key(|it| it.status.conditions.get(WAITING).is_none());
    let set = |it: &&ClaimSet| {
        json!({
            "namespace": it.meta.namespace(), "name": it.name(), "replicas": it.replicas, "isOwn": !it.is_for_gang(),
            "expiresAt": it.template.expires_at, "why": why(Kind::ClaimSet, &it.meta.key),
        })
    };
    let class = |it: &Class| json!({"name": it.name(), "free": it.free, "maxFreePerNode": it.max_free_per_node});
    json!({
        "claims": Value::from_iter(claims.iter().take(MOST_SHOWN).map(claim)), "claimCount": claims.len(),
        "sets": Value::from_iter(sets.iter().take(MOST_SHOWN).map(set)), "setCount": sets.len(),
        "classes": Value::from_iter(ledger.all::<Class>().map(class)),
    })
}

/// With a count and a few names for each group of nodes.
fn shortened(mut why: Why) -> Value {
    let groups = std::mem::take(&mut why.nodes).into_iter().map(|group| {
        json!({"verdict": group.verdict, "count": group.nodes.len(), "names": Vec::from_iter(group.nodes.iter().take(MOST_NODE_NAMES))})
    });
    let mut all = json!(why);
    all["nodes"] = groups.collect();
    all
}
