//! Lets equal values share their memory. That cannot be observed, since they compare by content.

use std::borrow::Borrow;
use std::hash::Hash;
use std::sync::{LazyLock, Mutex, PoisonError};

const LEAST_SIZE: usize = 1024;

/// Of reference-counted values.
pub(super) struct Pool<T> {
    state: LazyLock<Mutex<State<T>>>,
    /// Whether anyone but the pool has it.
    is_held: fn(&T) -> bool,
}

struct State<T> {
    #[expect(clippy::disallowed_types, reason = "nothing depends on its order")]
    values: std::collections::HashSet<T>,
    /// The size at which those that are not held are dropped.
    sweep_at: usize,
}

impl<T: Clone + Eq + Hash> Pool<T> {
    pub const fn new(is_held: fn(&T) -> bool) -> Self {
        let empty = || Mutex::new(State { values: Default::default(), sweep_at: LEAST_SIZE });
        Self { state: LazyLock::new(empty), is_held }
    }

    pub fn share<C: Eq + Hash + ?Sized>(&self, content: &C) -> T
    where
        T: Borrow<C> + for<'a> From<&'a C>,
    {
        self.get_or_insert(content, || T::from(content))
    }

    pub fn share_value(&self, value: T) -> T {
        self.get_or_insert::<T>(&value, || value.clone())
    }

    fn get_or_insert<C: Eq + Hash + ?Sized>(&self, content: &C, make: impl FnOnce() -> T) -> T
    where
        T: Borrow<C>,
    {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = state.values.get(content) {
            return known.clone();
        }
        if state.values.len() >= state.sweep_at {
            state.values.retain(self.is_held);
            state.sweep_at = LEAST_SIZE.max(state.values.len() * 5 / 4);
        }
        let value = make();
        state.values.insert(value.clone());
        value
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    #[test]
    fn it_shares_what_is_held_and_forgets_the_rest() {
        let pool = Pool::<Arc<str>>::new(|text| Arc::strong_count(text) > 1);
        let held = pool.share("held");
        for index in 0..10 * LEAST_SIZE {
            pool.share(index.to_string().as_str());
        }
        assert!(pool.state.lock().unwrap().values.len() <= LEAST_SIZE);
        assert!(Arc::ptr_eq(&held, &pool.share("held")));
    }
}
