//! A copy of one kind's objects as slim values, which reports only the changes that alter a value.

use std::collections::BTreeMap;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};

use futures::stream::BoxStream;
use futures::{Stream, StreamExt};
use gpuclaim_service::watch::{Identity, Source, Update, watch};
use kube::core::ObjectMeta;
use serde::de::DeserializeOwned;

/// An object's slim value, or `None` if the object is of no interest.
pub type Entry<T> = (Identity, Option<T>);

/// Watches `source`, whose objects are `K`s.
pub fn entries<K: kube::Resource + DeserializeOwned, T: Send + 'static>(
    client: &kube::Client,
    source: Source,
    slim: impl Fn(K) -> Option<T> + Send + Sync + 'static,
) -> BoxStream<'static, Update<Entry<T>>> {
    let parse = move |json: &str| {
        let mut object: K = serde_json::from_str(json).map_err(|error| error.to_string())?;
        object.meta_mut().managed_fields = None;
        Ok((identity(object.meta()), slim(object)))
    };
    watch(client.clone(), source, parse).boxed()
}

pub(super) fn identity(metadata: &ObjectMeta) -> Identity {
    Identity {
        namespace: metadata.namespace.clone(),
        name: metadata.name.clone().unwrap_or_default(),
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Change<T> {
    /// The view was replaced.
    All,
    /// `values` are the object's before and after, as far as it had them.
    One { identity: Identity, values: Vec<T> },
}

#[derive(Clone)]
pub struct Mirror<T>(Arc<RwLock<View<T>>>);

pub struct View<T> {
    /// False before the first list, and while the kind is not served.
    pub is_listed: bool,
    by_namespace: BTreeMap<String, BTreeMap<String, T>>,
    nothing: BTreeMap<String, T>,
}

impl<T> Default for Mirror<T> {
    fn default() -> Self {
        Self(Arc::new(RwLock::new(View {
            is_listed: false,
            by_namespace: BTreeMap::new(),
            nothing: BTreeMap::new(),
        })))
    }
}

impl<T> Mirror<T> {
    pub fn view(&self) -> RwLockReadGuard<'_, View<T>> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<T: Clone + PartialEq + Send + Sync + 'static> Mirror<T> {
    /// Applies `updates` as the returned stream is polled.
    pub fn follow(
        &self,
        updates: BoxStream<'static, Update<Entry<T>>>,
    ) -> impl Stream<Item = Change<T>> + Send + use<T> {
        let view = Arc::clone(&self.0);
        updates.filter_map(move |update| {
            std::future::ready(view.write().unwrap_or_else(PoisonError::into_inner).apply(update))
        })
    }
}

impl<T> View<T> {
    pub fn get(&self, identity: &Identity) -> Option<&T> {
        self.within(identity.namespace.as_deref()).get(&identity.name)
    }

    /// By name. `None` gives the objects of a kind that has no namespaces.
    pub fn within(&self, namespace: Option<&str>) -> &BTreeMap<String, T> {
        self.by_namespace.get(namespace.unwrap_or_default()).unwrap_or(&self.nothing)
    }

    pub fn identities(&self) -> impl Iterator<Item = Identity> {
        self.by_namespace.iter().flat_map(|(namespace, objects)| {
            let namespace = Some(namespace).filter(|namespace| !namespace.is_empty());
            objects
                .keys()
                .map(move |name| Identity { namespace: namespace.cloned(), name: name.clone() })
        })
    }
}

impl<T: Clone + PartialEq> View<T> {
    fn apply(&mut self, update: Update<Entry<T>>) -> Option<Change<T>> {
        let (identity, new) = match update {
            Update::Applied(entry) => entry,
            Update::Deleted(identity) => (identity, None),
            Update::Listed { objects, .. } => return Some(self.replace(Some(objects))),
            Update::Unserved => return Some(self.replace(None)),
            // A stale view does no harm: writes are conditional, and what is lost for good is confirmed first.
            Update::Failing(_) | Update::Recovered => return None,
        };
        let old = self.set(&identity, new.clone());
        (old != new).then(|| Change::One { identity, values: old.into_iter().chain(new).collect() })
    }

    fn replace(&mut self, entries: Option<Vec<Entry<T>>>) -> Change<T> {
        self.is_listed = entries.is_some();
        self.by_namespace.clear();
        for (identity, value) in entries.into_iter().flatten() {
            self.set(&identity, value);
        }
        Change::All
    }

    fn set(&mut self, identity: &Identity, value: Option<T>) -> Option<T> {
        let namespace = identity.namespace.clone().unwrap_or_default();
        if let Some(value) = value {
            return self
                .by_namespace
                .entry(namespace)
                .or_default()
                .insert(identity.name.clone(), value);
        }
        let objects = self.by_namespace.get_mut(&namespace)?;
        let old = objects.remove(&identity.name);
        if objects.is_empty() {
            self.by_namespace.remove(&namespace);
        }
        old
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_changes_of_value_are_reported_and_a_list_replaces_the_view() {
        let named = |name: &str| Identity { namespace: Some("shop".into()), name: name.into() };
        let listed =
            |name| Update::Listed { objects: vec![(named(name), Some(1))], unreadable: Vec::new() };
        let one =
            |name, values: &[u8]| Change::One { identity: named(name), values: values.into() };
        let mirror = Mirror::default();
        let follow = |updates: Vec<_>| {
            mirror.follow(futures::stream::iter(updates).boxed()).collect::<Vec<_>>()
        };

        let changes = follow(vec![
            listed("a"),
            Update::Applied((named("a"), Some(1))),
            Update::Applied((named("a"), Some(2))),
            Update::Applied((named("b"), None)),
            Update::Applied((named("a"), None)),
            Update::Deleted(named("a")),
            Update::Applied((named("c"), Some(3))),
            listed("d"),
        ]);
        assert_eq!(
            changes.await,
            [Change::All, one("a", &[1, 2]), one("a", &[2]), one("c", &[3]), Change::All]
        );
        assert_eq!(mirror.view().identities().collect::<Vec<_>>(), [named("d")]);
        assert!(mirror.view().is_listed);

        assert_eq!(follow(vec![Update::Unserved]).await, [Change::All]);
        assert!(!mirror.view().is_listed && mirror.view().get(&named("d")).is_none());
    }
}
