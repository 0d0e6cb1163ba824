//! Reviews that no API server would send, to the running webhook.

use std::fs;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::certificates::OPERATIONS;
use crate::client::Client;
use crate::harness::{Build, Scenario, World};
use crate::kinds::{MUTATING_WEBHOOKS, VALIDATING_WEBHOOKS};
use crate::object::Object;
use crate::scenario;

pub fn scenarios() -> Vec<Scenario> {
    vec![scenario!(every_hook_answers_malformed_and_huge_reviews).on(&OPERATIONS).local()]
}

async fn every_hook_answers_malformed_and_huge_reviews(w: &World) -> Result<()> {
    let webhook = first_webhook(w).await?;
    let review = |object: Value| {
        let request =
            json!({"uid": "u1", "operation": "CREATE", "namespace": w.namespace, "object": object});
        json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request})
    };
    for kind in [MUTATING_WEBHOOKS, VALIDATING_WEBHOOKS] {
        for hook in w.get(&kind.key("", "cozystack-gpu")).await?.items("/webhooks") {
            let route = hook.text("/clientConfig/service/path");
            for body in [json!(["no review"]), review(json!(7))] {
                let failure = webhook.post(route, &body).await.err();
                let failure = failure.with_context(|| format!("{route} answers {body}"))?;
                w.note(format!("{route}: {failure}"));
                ensure!(failure.code == 400, "{route} answers {body} with {failure}");
            }
        }
    }

    w.offer(&[("n1", 1)]).await?;
    let pod = w.pod("huge").using(&w.templates(&[1]));
    w.admitted(pod.clone(), &[]).await?;
    let huge = review(pod.annotated(json!({"padding": "x".repeat(7 << 20)})));
    w.eventually("a small patch for a review of 7 MiB", async || {
        let answer = webhook.post("/mutate/pod", &huge).await?;
        let patch = answer.text("/response/patch");
        ensure!((1..2000).contains(&patch.len()), "the answer is {:.500}", answer.to_string());
        Ok(())
    })
    .await
}

async fn first_webhook(w: &World) -> Result<Client> {
    let local = w.local()?;
    let server = fs::read_to_string(local.path("webhook-0.url"))?;
    let cluster = json!({"server": server, "certificate-authority": local.path("ca.crt")});
    let kubeconfig = json!({
        "current-context": "webhook",
        "contexts": [{"name": "webhook", "context": {"cluster": "webhook"}}],
        "clusters": [{"name": "webhook", "cluster": cluster}],
    });
    let file = local.path(&format!("{}.kubeconfig", w.id));
    fs::write(&file, kubeconfig.to_string())?;
    Client::from_kubeconfig(&file).await
}
