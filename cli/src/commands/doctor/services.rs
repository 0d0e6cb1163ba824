//! Whether the services and their policies are in place.

use anyhow::Result;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use gpuclaim_model::objects::{Key, Kind};
use gpuclaim_service::feed;
use jiff::{SignedDuration, Timestamp};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde_json::Value;
use x509_cert::der::Decode;

use super::Level::{self, Fault, Warning};
use super::Report;
use crate::cluster::{Cluster, Write};
use crate::commands::claim::manifest;
use crate::flags::DryRun;
use crate::install::{self, ADMISSION, HOOK_CONFIGURATIONS};
use crate::text::age;

const POLICIES: [&str; 11] = [
    "gpuclaim-claims",
    "gpuclaim-claim-sets",
    "gpuclaim-classes",
    "gpuclaim-pods",
    "gpuclaim-vms",
    "gpuclaim-node-annotations",
    "gpuclaim-placeholders",
    "gpuclaim-budget-notices",
    "gpuclaim-frozen-annotation",
    "gpuclaim-typos",
    "gpuclaim-no-start-without-gpus",
];
const LONGEST_NOTICE: SignedDuration = SignedDuration::from_hours(30 * 24);
/// A class that does not exist, so that no budget or limit can refuse the trial order.
const TRIAL: &str = "kubectl-gpu-doctor";

type Troubles = Result<Vec<(Level, String)>>;

/// Fails if the user is no administrator, or the server is out of reach.
pub(super) async fn check(cluster: &Cluster, report: &mut Report) -> Result<()> {
    let home = install::home(cluster).await?;
    report.add("controller", "A replica leads", controller(cluster, home.as_deref()).await);
    let mut hooks = Vec::new();
    for path in HOOK_CONFIGURATIONS {
        hooks.extend(cluster.get::<Value>(&format!("{ADMISSION}/{path}")).await?);
    }
    let is_whole = hooks.len() == HOOK_CONFIGURATIONS.len();
    report.add("webhook", "It answers the API server", webhook(cluster, is_whole).await);
    if is_whole {
        let hooks = hooks.iter().filter_map(|it| it["webhooks"].as_array()).flatten();
        let bundles =
            hooks.map(|hook| hook["clientConfig"]["caBundle"].as_str().unwrap_or_default());
        let mut troubles: Vec<_> = bundles.filter_map(|it| authority(it, cluster.now())).collect();
        troubles.dedup();
        report.add("certificates", "No webhook's CA certificate is close to expiry", Ok(troubles));
    }
    report.add("policies", "All are bound", policies(cluster).await);
    Ok(())
}

async fn controller(cluster: &Cluster, home: Option<&str>) -> Troubles {
    let trouble = match home {
        None => "It is not installed, so no claim binds. Install the chart gpuclaim".into(),
        Some(home) if install::leader(cluster, home).await?.is_none() => format!(
            "No replica leads, so no claim binds and GPU pods wait at their gate. See `kubectl logs -n {home} deployment/gpuclaim-controller`"
        ),
        Some(_) => return Ok(Vec::new()),
    };
    Ok(vec![(Fault, trouble)])
}

/// A dry run takes the API server's own way to the webhook, with its TLS.
async fn webhook(cluster: &Cluster, is_configured: bool) -> Troubles {
    if !is_configured {
        let trouble = "A configuration called cozystack-gpu is missing, so any pod can take a claim's GPUs. Install or upgrade the chart with webhook.enabled=true";
        return Ok(vec![(Fault, trouble.into())]);
    }
    // The hooks are not called for an exempt namespace, which the user's may be.
    let rules = install::settings(cluster).await.unwrap_or_default();
    let candidates = ["default", "kube-public", "kube-node-lease"];
    let namespace =
        candidates.into_iter().find(|it| !rules.exempts(it)).unwrap_or(&cluster.namespace);
    let order = manifest(&Key::new(namespace, TRIAL), TRIAL, 1, None);
    let path = feed::path(Kind::Claim, namespace);
    let trouble = match cluster.write_quietly(&path, Write::Create(&order), DryRun::Server).await {
        Ok((_, warnings)) if warnings.iter().any(|it| it.contains(TRIAL)) => return Ok(Vec::new()),
        Ok(_) => format!(
            "The API server did not ask it about a trial order in namespace {namespace}. Upgrade the chart, to restore the hooks"
        ),
        Err(failure) if failure.message.contains("failed calling webhook") => format!(
            "It does not answer, so new claims and GPU workloads are refused. See the log of deployment/gpuclaim-webhook. The API server says: {failure}"
        ),
        Err(failure) => return Err(failure.into()),
    };
    Ok(vec![(Fault, trouble)])
}

/// Certificates are renewed with a third of their life left, so a quarter means that this has failed.
fn authority(bundle: &str, now: Timestamp) -> Option<(Level, String)> {
    const MEND: &str = "See the log of the webhook, or of whatever issues its certificate";
    let pem = BASE64_STANDARD.decode(bundle).unwrap_or_default();
    let time = |time: x509_cert::time::Time| {
        Timestamp::UNIX_EPOCH.checked_add(time.to_unix_duration()).unwrap_or(Timestamp::MAX)
    };
    let lives = CertificateDer::pem_slice_iter(&pem).filter_map(|der| {
        let life = x509_cert::Certificate::from_der(&der.ok()?).ok()?.tbs_certificate.validity;
        Some((time(life.not_after), time(life.not_before)))
    });
    let Some((end, start)) = lives.max() else {
        return Some((Fault, format!("A hook has no certificate in its caBundle. {MEND}")));
    };
    if end <= now {
        return Some((Fault, format!("The hooks' CA expired {} ago. {MEND}", age(end, now))));
    }
    let notice = LONGEST_NOTICE.min(end.duration_since(start) / 4);
    (end.duration_since(now) < notice)
        .then(|| (Warning, format!("The hooks' CA expires in {}. {MEND}", age(now, end))))
}

async fn policies(cluster: &Cluster) -> Troubles {
    let mut missing = Vec::new();
    for name in POLICIES {
        for kind in ["validatingadmissionpolicies", "validatingadmissionpolicybindings"] {
            let found = cluster.get::<Value>(&format!("{ADMISSION}/{kind}/{name}")).await?;
            missing.extend(found.is_none().then_some(name));
        }
    }
    missing.dedup();
    let trouble = |name| {
        (
            Fault,
            format!(
                "The policy {name} or its binding is missing, so it guards nothing. Upgrade the chart to restore it"
            ),
        )
    };
    Ok(missing.into_iter().map(trouble).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lasting(from: i32, until: i32) -> String {
        let mut params = rcgen::CertificateParams::default();
        (params.not_before, params.not_after) =
            (rcgen::date_time_ymd(from, 1, 1), rcgen::date_time_ymd(until, 1, 1));
        params.self_signed(&rcgen::KeyPair::generate().unwrap()).unwrap().pem()
    }

    #[test]
    fn the_longest_lived_authority_of_a_bundle_counts() {
        let level = |pem: &str, now: &str| {
            let now = format!("{now}T00:00:00Z").parse().unwrap();
            authority(&BASE64_STANDARD.encode(pem), now).map(|(level, _)| level)
        };
        let (old, new) = (lasting(2030, 2031), lasting(2030, 2040));
        assert_eq!(level(&old, "2030-11-01"), None);
        assert_eq!(level(&old, "2030-12-20"), Some(Warning));
        assert_eq!(level(&old, "2031-01-02"), Some(Fault));
        assert_eq!(level(&(old + &new), "2039-01-02"), None);
        assert_eq!(level("", "2030-11-01"), Some(Fault));
    }
}
