//! Finds out whether the API server can reach our webhook, by the dry run of an order.

use std::time::Duration;

use gpuclaim_api::{GPUClaim, GPUClaimSpec};
use gpuclaim_service::retry::within;
use kube::api::{Api, PostParams};
use tokio::sync::Mutex;
use tokio::time::Instant;

const DEADLINE: Duration = Duration::from_secs(2);
/// Many VMs are refused at once when the webhook is down, and one answer serves them all.
const SHARED_FOR: Duration = Duration::from_secs(1);
/// The API server names the hook that it could not call.
const HOOK: &str = "claim.gpu.cozystack.io";

pub(super) async fn answers(client: &kube::Client, namespace: &str) -> bool {
    static LAST: Mutex<Option<(Instant, bool)>> = Mutex::const_new(None);
    // Whoever waited for another's probe would hold a place among the writes in flight.
    let Ok(mut last) = LAST.try_lock() else { return false };
    if let Some((_, answer)) = last.filter(|(time, _)| time.elapsed() < SHARED_FOR) {
        return answer;
    }
    let spec = GPUClaimSpec { class_name: "probe".into(), ..GPUClaimSpec::default() };
    let (order, api) =
        (GPUClaim::new("gpuclaim-probe", spec), Api::namespaced(client.clone(), namespace));
    let dry_run = PostParams { dry_run: true, ..PostParams::default() };
    let answer = match within(DEADLINE, api.create(&dry_run, &order)).await {
        Ok(_) => true,
        Err(error) => error.code().is_some_and(|code| is_an_answer(code, &error.to_string())),
    };
    *last = Some((Instant::now(), answer));
    answer
}

/// A refusal is an answer too, and another party's broken hook says nothing against ours.
fn is_an_answer(code: u16, message: &str) -> bool {
    match code {
        401 | 408 | 429 => false,
        ..500 => true,
        _ => message.contains("failed calling webhook") && !message.contains(HOOK),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_overloaded_api_server_is_not_taken_for_a_working_webhook() {
        assert!(!is_an_answer(429, "Too many requests, please try again later"));
        assert!(!is_an_answer(504, "Timeout: request did not complete"));
        assert!(!is_an_answer(500, r#"failed calling webhook "claim.gpu.cozystack.io": EOF"#));
        assert!(is_an_answer(500, r#"failed calling webhook "policy.example.com": EOF"#));
        assert!(is_an_answer(403, "exceeded quota"));
    }
}
