//! The extender's port, and what happens while the scheduler or the controller is away.

use std::fs;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::SYSTEM_NAMESPACE;
use crate::harness::{Build, Local, Scenario, Setup, World, apart, is_gated, is_routed, mentions};
use crate::kinds::{CLAIM, LEASE, POD};
use crate::object::Object;
use crate::scenario;

const OWN_SCHEDULER: Setup = Setup {
    name: "own-scheduler",
    values: &["global.routeTo=default-scheduler", "scheduler.enabled=false"],
    kubevirt: false,
    dra: "stock",
};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(the_extender_takes_only_sound_calls_of_the_scheduler).local(),
        scenario!(a_repeated_bind_is_accepted_for_its_node_alone).local(),
        scenario!(pods_are_pinned_while_the_scheduler_is_down).alone(),
        scenario!(the_clusters_own_scheduler_can_ask_the_extender).on(&OWN_SCHEDULER).alone(),
    ]
}

/// The whole answer of one replica, head and body. `client` is a certificate and its key, as PEM.
async fn post(
    local: &Local,
    replica: u8,
    client: Option<&[String; 2]>,
    verb: &str,
    body: &[u8],
) -> Result<String> {
    let member = fs::read_to_string(local.path(&format!("run/controller-{replica}.json")))?;
    let address = member.split('"').find_map(|arg| arg.strip_prefix("--extender-address="));
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(local.path("extender/ca.crt"))?)?;
    let config = ClientConfig::builder_with_provider(crate::provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots);
    let config = match client {
        Some([certificate, key]) => config.with_client_auth_cert(
            vec![CertificateDer::from_pem_slice(certificate.as_bytes())?],
            PrivateKeyDer::from_pem_slice(key.as_bytes())?,
        )?,
        None => config.with_no_client_auth(),
    };
    let call = async {
        let plain = TcpStream::connect(address.context("it serves no extender")?).await?;
        let connector = tokio_rustls::TlsConnector::from(Arc::new(config));
        let stream = connector.connect("gpuclaim-extender".try_into()?, plain).await?;
        let (mut reader, mut writer) = tokio::io::split(stream);
        let head = format!(
            "POST /{verb} HTTP/1.1\r\nhost: extender\r\nconnection: close\r\ncontent-length: {}\r\n\r\n",
            body.len()
        );
        let send = async {
            writer.write_all(&[head.as_bytes(), body].concat()).await?;
            writer.flush().await
        };
        // A server that refuses a body answers, and hangs up, before all of it is sent.
        let mut answer = Vec::new();
        let (_, read) = tokio::join!(send, reader.read_to_end(&mut answer));
        ensure!(!answer.is_empty(), "no answer: {read:?}");
        Ok(String::from_utf8(answer)?)
    };
    tokio::time::timeout(Duration::from_mins(1), call).await?
}

fn schedulers_pair(local: &Local) -> Result<[String; 2]> {
    let read = |name| fs::read_to_string(local.path("extender").join(name));
    Ok([read("client.crt")?, read("client.key")?])
}

async fn the_extender_takes_only_sound_calls_of_the_scheduler(w: &World) -> Result<()> {
    let (local, stranger) =
        (w.local()?, rcgen::generate_simple_self_signed(["gpuclaim-scheduler".to_owned()])?);
    let (pair, stranger) =
        (schedulers_pair(local)?, [stranger.cert.pem(), stranger.signing_key.serialize_pem()]);
    let huge = vec![b' '; (8 << 20) + 1];
    for replica in 0..2 {
        for (verb, body, words) in [
            ("filter", &b"{"[..], ["400", "no filter call"]),
            ("bind", b"{}", ["400", "namespace"]),
            ("preempt", &huge, ["413", "8 MiB"]),
            ("score", b"{}", ["404", "prioritize"]),
        ] {
            let answer = post(local, replica, Some(&pair), verb, body).await?;
            ensure!(mentions(&answer, &words), "{verb} is answered with: {answer}");
        }
        for client in [None, Some(&stranger)] {
            let answer = post(local, replica, client, "filter", b"{").await;
            let is_refused =
                answer.as_ref().is_err_and(|error| error.to_string().contains("no answer"));
            ensure!(is_refused, "a call without the scheduler's certificate gets {answer:?}");
        }
    }
    Ok(())
}

async fn a_repeated_bind_is_accepted_for_its_node_alone(w: &World) -> Result<()> {
    let local = w.local()?;
    w.offer(&[("n1", 1), ("n2", 2)]).await?;
    w.create(w.raw_pod("pod", 1)).await?;
    let pod = w.pod_runs("pod", "n1").await?;
    // One of the two stands by, and forwards.
    for replica in 0..2 {
        for (node, words) in [("n1", r#""Error":"""#), ("n2", "already")] {
            let call = json!({"PodName": "pod", "PodNamespace": w.namespace, "PodUID": pod.uid(), "Node": w.name(node)});
            let answer = post(
                local,
                replica,
                Some(&schedulers_pair(local)?),
                "bind",
                call.to_string().as_bytes(),
            )
            .await?;
            ensure!(
                mentions(&answer, &["200 OK", words]),
                "a bind to {node} is answered with: {answer}"
            );
        }
    }
    w.free(2).await
}

async fn pods_are_pinned_while_the_scheduler_is_down(w: &World) -> Result<()> {
    let local = w.local()?;
    w.offer(&[("n1", 3)]).await?;
    w.hold("owned", 1, "n1").await?;
    local.stop("scheduler").await?;
    ensure!(
        is_routed(&w.create(w.raw_pod("early", 1)).await?),
        "a restart of the scheduler ends routing"
    );

    // As if a minute had passed.
    let lease = LEASE.key(SYSTEM_NAMESPACE, "gpuclaim-scheduler");
    w.patch(&lease, json!({"spec": {"renewTime": "2020-01-01T00:00:00.000000Z"}})).await?;
    w.pod_waits("early", "SchedulerDown", &[]).await?;
    let late = w.raw_pod("late", 1).spec(apart("late"));
    ensure!(is_gated(&w.admitted(late.clone(), &["podAntiAffinity"]).await?), "it is not gated");
    for object in [late, w.vm("vm").using("owned"), w.pod("no-gpu")] {
        w.create(object).await?;
    }
    tokio::try_join!(w.pod_runs("late", "n1"), w.vm_runs("vm", "n1"), w.pod_runs("no-gpu", "n1"))?;
    let report = local
        .kubectl(&["gpu", "doctor", "-o", "json"])
        .await
        .err()
        .context("doctor finds no fault")?;
    w.note(format!("doctor: {report}"));

    local.start("scheduler").await?;
    w.pod_runs("early", "n1").await.map(drop)
}

async fn the_clusters_own_scheduler_can_ask_the_extender(w: &World) -> Result<()> {
    let local = w.local()?;
    let file = |name: &str| local.path("extender").join(name);
    let config = json!({
        "apiVersion": "kubescheduler.config.k8s.io/v1", "kind": "KubeSchedulerConfiguration",
        "clientConnection": {"kubeconfig": local.path("pki/kube-scheduler.kubeconfig")},
        "extenders": [{
            "urlPrefix": fs::read_to_string(local.path("extender.url"))?,
            "filterVerb": "filter", "prioritizeVerb": "prioritize", "preemptVerb": "preempt", "bindVerb": "bind",
            "weight": 1, "nodeCacheCapable": true, "httpTimeout": "30s", "enableHTTPS": true,
            "managedResources": [{"name": w.resource()}],
            "tlsConfig": {"serverName": "gpuclaim-extender", "caFile": file("ca.crt"), "certFile": file("client.crt"), "keyFile": file("client.key")},
        }],
    });
    fs::write(file("own.json"), config.to_string())?;
    let description = local.path("run/kube-scheduler.json");
    let mut member: Value = serde_json::from_str(&fs::read_to_string(&description)?)?;
    let args = member["args"].as_array_mut().context("it has no arguments")?;
    args.push(format!("--config={}", file("own.json").display()).into());
    local.stop("kube-scheduler").await?;
    fs::write(&description, member.to_string())?;
    local.start("kube-scheduler").await?;

    w.offer(&[("n1", 1)]).await?;
    let idle = w.hold("idle", 1, "n1").await?;
    let pod = w.create(w.raw_pod("pod", 1)).await?;
    ensure!(
        pod.text("/spec/schedulerName") == "default-scheduler" && !is_gated(&pod),
        "it became {pod}"
    );
    let is_told = |it: &Value| it.condition("PodScheduled").text("/message").contains("reserved");
    w.until(&pod.key(POD), "refused by the extender", is_told).await?;
    w.delete(&idle.key(CLAIM)).await?;
    w.pod_runs("pod", "n1").await?;
    w.claim_is("pod-gpu-0", "Attached", "n1").await?;

    local.stop("controller").await?;
    w.create(w.pod("no-gpu")).await?;
    w.pod_runs("no-gpu", "n1").await.map(drop)
}
