//! The pod hook's time to answer at 1,000 reviews a second, beside a handler that does nothing.
//!
//! The webhook holds the ledger of the largest cluster. The pod has a launcher's size, and a
//! `claimTemplate`, which is the one way to have a pod gated and patched with no live read.

use std::fs;

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use gpuclaim_e2e::harness::{Build, template};
use gpuclaim_e2e::object::Object;
use serde_json::{Value, json};

use crate::generator::Generator;
use crate::load::Load;
use crate::population::{Guests, Population, fill};
use crate::row::{Row, quantile};
use crate::service::{Service, certificate};
use crate::site::CLASS_NAME;
use crate::{Options, memory, process, shapes, side_by_side};

const REQUESTS: u32 = 5_000;

pub async fn measure(options: &Options) -> Result<Vec<Row>> {
    let generator = Generator::start(Population::new(memory::NODES, Guests::Vms)?).await?;
    let (webhook, empty) =
        (Service::webhook(options, &generator).await?, Service::empty_hook(options).await?);
    webhook.until_asleep().await?;
    let (authority, body) = (fs::read(certificate(options)?.join("tls.crt"))?, review()?);
    let load = |hook: &Service| {
        Load {
            url: format!("https://{}/mutate/pod", hook.address),
            authority: &authority,
            body: &body,
        }
        .run(REQUESTS)
    };
    let before = process::processor_seconds(webhook.pid)?;
    let mut runs = Vec::new();
    for run in 0..options.runs {
        let ((answer, ours), (_, bare)) =
            side_by_side(run, async || load(&webhook), async || load(&empty)).await?;
        ensure_gated(&answer)?;
        let [p50, p99] =
            [0.5, 0.99].map(|share| (quantile(ours.clone(), share), quantile(bare.clone(), share)));
        eprintln!("admission, ours and empty: p50 {p50:.3?} ms, p99 {p99:.3?} ms");
        runs.push([p50, p99]);
    }
    generator.ensure_only_watched()?;
    let seconds = process::processor_seconds(webhook.pid)? - before;
    let each = 1e3 * seconds / f64::from(REQUESTS) / options.runs as f64;
    let row = |measure, index: usize| {
        Row::compared(measure, "ms", "an empty handler", runs.iter().map(|run| run[index]))
    };
    Ok(vec![
        row("Admission at 1,000 a second, p50", 0),
        row("Admission at 1,000 a second, p99", 1).at_most(3.0),
        Row::alone("Webhook processor time for a review", "ms", [each]),
    ])
}

fn review() -> Result<String> {
    let claims = json!([template(CLASS_NAME, shapes::GPUS_PER_VM.try_into()?)]);
    let pod = shapes::without_vmi(shapes::new_launcher()?).using(&claims.to_string());
    let request = json!({
        "uid": "$OWN_UID", "operation": "CREATE", "namespace": "$NAMESPACE", "userInfo": {"username": "ann"}, "object": pod,
    });
    let review =
        json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request});
    Ok(fill(&review.to_string(), 0))
}

/// A refusal or a plain pass would be cheaper than the work that is to be measured.
fn ensure_gated(answer: &str) -> Result<()> {
    let review: Value = serde_json::from_str(answer)?;
    let patch = String::from_utf8(BASE64_STANDARD.decode(review.text("/response/patch"))?)?;
    ensure!(patch.contains("schedulingGates"), "the pod was not gated: {answer}");
    Ok(())
}
