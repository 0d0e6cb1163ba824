//! Takes away what shows idle claims to Kubernetes: placeholders, and the annotations against scale-down.

use anyhow::Result;
use gpuclaim_api::names::PLACEHOLDER_LABEL;
use gpuclaim_model::objects::{Kind, Node, Pod};
use gpuclaim_service::feed;
use serde_json::{Value, json};

use super::{Change, Step};
use crate::cluster::{Cluster, object_path};

/// The chart may be gone, and with it the record of our namespace. So placeholders are known by their owner.
pub(super) async fn steps(cluster: &Cluster) -> Result<Vec<Step>> {
    let (path, read) = (feed::path(Kind::Pod, ""), |json: &str| serde_json::from_str::<Pod>(json));
    let pods =
        cluster.list_at(&path, "Pod", Some(PLACEHOLDER_LABEL), read).await?.unwrap_or_default();
    let is_ours = |pod: &&Pod| {
        !pod.meta.is_deleting
            && pod.controller.as_ref().is_some_and(|it| it.kind == Kind::Class.endpoint().kind)
    };
    let deletion = |pod: &Pod| Step {
        title: format!("delete the placeholder {}", pod.meta.key),
        path: object_path(Kind::Pod, pod.meta.namespace(), pod.meta.name()),
        change: Change::Delete(json!({"uid": pod.meta.uid})),
    };
    let nodes = cluster.list(Kind::Node, "", |json| serde_json::from_str::<Node>(json)).await?;
    Ok(pods
        .iter()
        .filter(is_ours)
        .map(deletion)
        .chain(nodes.iter().filter_map(unprotection))
        .collect())
}

fn unprotection(node: &Node) -> Option<Step> {
    let annotations = node.protection.change(false)?;
    let removal = |key: &String| json!({"op": "remove", "path": format!("/metadata/annotations/{}", key.replace('/', "~1"))});
    Some(Step {
        title: format!("let autoscalers remove Node {} again", node.meta.name()),
        path: object_path(Kind::Node, "", node.meta.name()),
        change: Change::Patch(Value::from_iter(annotations.as_object()?.keys().map(removal))),
    })
}
