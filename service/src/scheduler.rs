//! Whether our scheduler is running, going by its Lease.

use std::time::Duration;

use futures::StreamExt;
use gpuclaim_api::names::SCHEDULER_LEASE;
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use tokio::sync::watch::{Receiver, Sender};
use tokio::time::{Instant, sleep_until, timeout};

use crate::watch::{Source, Update, watch};

/// Long enough for a change of its leader, or a restart of the API server.
const PATIENCE: Duration = Duration::from_mins(1);
/// A service that cannot read the Lease starts all the same.
const FIRST_LOOK: Duration = Duration::from_secs(5);

/// For how much longer a Lease that is read now shows a running scheduler.
pub fn time_left(lease: &Lease, now: Timestamp) -> Duration {
    let renewed = lease.spec.as_ref().and_then(|spec| spec.renew_time.as_ref());
    let age = |time: Timestamp| now.duration_since(time).try_into().unwrap_or_default();
    renewed.map_or(Duration::ZERO, |time| PATIENCE.saturating_sub(age(time.0)))
}

/// Follows the Lease for as long as there is a receiver. It returns after the first look.
pub async fn follow(client: &kube::Client, namespace: &str) -> Receiver<bool> {
    let source = Source {
        group: "coordination.k8s.io",
        version: "v1",
        plural: "leases",
        // The role allows a list or a watch only with this selector.
        field_selector: Some(format!("metadata.name={SCHEDULER_LEASE}")),
        namespace: Some(namespace.into()),
        ..Source::default()
    };
    let parse = |json: &str| serde_json::from_str::<Lease>(json).map_err(|error| error.to_string());
    let mut updates = watch(client.clone(), source, parse);
    let first = timeout(FIRST_LOOK, updates.next()).await.ok().flatten();
    let mut until = first.and_then(deadline).unwrap_or_else(Instant::now);
    let sender = Sender::new(until > Instant::now());
    let receiver = sender.subscribe();
    tokio::spawn(async move {
        loop {
            tokio::select! {
                () = sender.closed() => return,
                Some(update) = updates.next() => until = deadline(update).unwrap_or(until),
                () = sleep_until(until), if *sender.borrow() => {}
            }
            let is_up = until > Instant::now();
            if sender.send_if_modified(|known| std::mem::replace(known, is_up) != is_up) {
                tracing::info!(is_up, "the scheduler's state has changed");
            }
        }
    });
    receiver
}

/// `None` if the update says nothing of the Lease.
fn deadline(update: Update<Lease>) -> Option<Instant> {
    let lease = match update {
        Update::Listed { mut objects, .. } => objects.pop(),
        Update::Applied(lease) => Some(lease),
        Update::Deleted(_) | Update::Unserved => None,
        Update::Failing(_) | Update::Recovered => return None,
    };
    Some(Instant::now() + lease.map_or(Duration::ZERO, |lease| time_left(&lease, Timestamp::now())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_renewal_counts_for_a_minute_even_if_it_is_dated_ahead() {
        let now: Timestamp = "2030-01-01T12:00:00Z".parse().unwrap();
        let left = |spec| {
            let lease = serde_json::from_value(serde_json::json!({"spec": spec})).unwrap();
            time_left(&lease, now).as_secs()
        };
        let renewed =
            |time| left(serde_json::json!({"renewTime": format!("2030-01-01T{time}.000000Z")}));
        assert_eq!(["11:58:00", "11:59:45", "13:00:00"].map(renewed), [0, 45, 60]);
        assert_eq!(left(serde_json::json!({})), 0);
    }
}
