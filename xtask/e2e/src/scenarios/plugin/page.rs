//! `ui`, in a browser.

use std::fs;
use std::net::Ipv4Addr;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::shell::Shell;
use crate::browser::{Browser, ENTER, ESCAPE, Page, RIGHT, TAB};
use crate::harness::{Build, Scenario, World, mentions};
use crate::kinds::{CLAIM, CONFIG_MAP};
use crate::object::Object;
use crate::scenario;

/// With no space, so that it is a name in a record's line too.
const MARKUP: &str = "<img/src=x/onerror=document.title=1><b>x</b>";

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(the_page_answers_only_reads_with_its_token_and_host).local(),
        scenario!(the_page_serves_an_admin_and_a_tenant_and_keeps_markup_text).in_a_browser(),
    ]
}

async fn serve(w: &World, kubeconfig: PathBuf, more: &[&str]) -> Result<Page> {
    Page::serve(
        &w.local()?.path("bin/kubectl-gpu"),
        &kubeconfig,
        &[&["-n", &w.namespace], more].concat(),
    )
    .await
}

async fn the_page_answers_only_reads_with_its_token_and_host(w: &World) -> Result<()> {
    let start = async || serve(w, w.local()?.path("kubeconfig"), &[]).await;
    let (page, second) = (start().await?, start().await?);
    let parts = |page: &Page| Vec::from_iter(page.url.split('/').map(String::from));
    let (own, others) = (parts(&page), parts(&second));
    let (host, token) = (&*own[2], &own[3]);
    ensure!(host.starts_with("127.0.0.1:") && token.len() >= 32, "it is at {}", page.url);
    for (line, named_host, code) in [
        (format!("GET /{token}/"), host, 200),
        (format!("GET /{token}/data?view=session"), "localhost:9", 200),
        (format!("GET /{token}/data?view=session"), "localhost.example", 403),
        (format!("GET /{token}/"), "rebound.example:80", 403),
        (format!("GET /{}/", others[3]), host, 403),
        ("GET /data?view=session".into(), host, 403),
        ("GET /".into(), host, 403),
        (format!("POST /{token}/data?view=session"), host, 405),
        (format!("GET /{token}/api/v1/secrets"), host, 404),
        (format!("GET /{token}/data?view=secrets"), host, 400),
        (format!("GET /{token}/data?view=csv&namespace=a%2Cb"), host, 502),
    ] {
        let (mut stream, mut answer) = (TcpStream::connect(host).await?, String::new());
        stream
            .write_all(
                format!("{line} HTTP/1.1\r\nhost: {named_host}\r\nconnection: close\r\n\r\n")
                    .as_bytes(),
            )
            .await?;
        stream.read_to_string(&mut answer).await?;
        let is_right = answer.starts_with(&format!("HTTP/1.1 {code} "))
            && answer.contains("default-src 'none'");
        ensure!(is_right, "{line} for {named_host} gets {answer}");
    }
    Ok(())
}

/// A way to the API server that can be cut.
struct Line {
    kubeconfig: PathBuf,
    is_up: watch::Sender<bool>,
    _forwarder: JoinSet<()>,
}

impl Line {
    async fn open(w: &World) -> Result<Self> {
        let (local, listener) = (w.local()?, TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?);
        let mut config: Value =
            serde_saphyr::from_str(&fs::read_to_string(local.path("kubeconfig"))?)?;
        let server =
            config.text("/clusters/0/cluster/server").trim_start_matches("https://").to_owned();
        config["clusters"][0]["cluster"]["server"] =
            json!(format!("https://{}", listener.local_addr()?));
        let (kubeconfig, (is_up, state)) = (local.path("line.kubeconfig"), watch::channel(true));
        fs::write(&kubeconfig, config.to_string())?;
        let mut forwarder = JoinSet::new();
        forwarder.spawn(async move {
            let mut connections = JoinSet::new();
            while let (Ok((mut near, _)), Ok(mut far)) =
                (listener.accept().await, TcpStream::connect(&server).await)
            {
                let mut state = state.clone();
                connections.spawn(async move {
                    tokio::select! {
                        biased;
                        _ = state.wait_for(|is_up| !is_up) => {}
                        _ = tokio::io::copy_bidirectional(&mut near, &mut far) => {}
                    }
                });
            }
        });
        Ok(Self { kubeconfig, is_up, _forwarder: forwarder })
    }
}

struct Reader<'a> {
    w: &'a World,
    browser: Browser,
}

impl Reader<'_> {
    /// In `words`, `@` stands for the scenario's id.
    async fn sees(&self, words: &[&str]) -> Result<String> {
        let shown = async || {
            let text = self.browser.text().await?.replace(&self.w.id, "@");
            ensure!(mentions(&text, words), "it shows: {text}");
            Ok(text)
        };
        self.w.eventually(&format!("the page with {words:?}"), shown).await
    }

    /// Also checks that no markup took effect, and that a phone has nothing to scroll sideways.
    async fn visits(&self, view: &str, words: &[&str]) -> Result<String> {
        self.browser.click(&format!("nav a[href='#{view}']")).await?;
        let text = self.sees(words).await?;
        self.browser.pretend(400, "dark").await?;
        let faults = "[document.querySelectorAll('img, b').length, document.documentElement.scrollWidth > innerWidth]";
        let faults = self.browser.value(faults).await?;
        ensure!(faults == json!([0, false]), "{view} has markup or is too wide: {faults}");
        self.browser.pretend(1280, "light").await.map(|()| text)
    }

    async fn tabs_to(&self, selector: &str) -> Result<()> {
        for _ in 0..40 {
            self.browser.press(TAB).await?;
            if self
                .browser
                .value(&format!("document.activeElement.matches({})", json!(selector)))
                .await?
                == true
            {
                return Ok(());
            }
        }
        anyhow::bail!("the Tab key never reaches {selector}")
    }

    async fn has_no_errors(&self) -> Result<()> {
        let foreign = "performance.getEntriesByType('resource').filter(it => !it.name.startsWith(location.origin)).length";
        let (log, foreign) = (self.browser.log().await?, self.browser.value(foreign).await?);
        ensure!(
            log.is_empty() && foreign == 0,
            "it loaded {foreign} files from elsewhere, and logged {log:?}"
        );
        Ok(())
    }
}

async fn the_page_serves_an_admin_and_a_tenant_and_keeps_markup_text(w: &World) -> Result<()> {
    let (local, line) = (w.local()?, Line::open(w).await?);
    let other = &w.within(&w.name("rival"), json!({})).await?;
    w.offer(&[("n1", 4), ("n2", 2)]).await?;
    let reader = &Reader { w, browser: Browser::start(&local.path("browser")).await? };
    let browser = &reader.browser;
    let viewer = Shell::admin(w)?.with_role("view", "viewer").await?;
    viewer.awaits("kubectl auth can-i list gpuclaims", 0, &[]).await?;
    let tenants_page =
        serve(w, line.kubeconfig.clone(), &["--as", &format!("{}-view", w.namespace)]).await?;
    browser.pretend(1280, "light").await?;
    browser.open(&tenants_page.url).await?;
    reader.sees(&["No claims yet", "kubectl gpu claim my-claim --class"]).await?;
    reader.visits("queue", &["None of your claims"]).await?;
    reader.visits("budgets", &["No budget limits GPUs"]).await?;
    reader.visits("usage", &["Nothing was held"]).await?;

    reader.visits("claims", &["No claims yet"]).await?;
    w.create(w.budget(&w.namespace, json!({"total": 9}))).await?;
    other.hold("secret", 2, "n2").await?;
    w.hold("train", 2, "n1").await?;
    w.create(w.vm("trainer").using("train")).await?;
    w.create(
        w.claim_set("serve", 1, 1).spec(json!({"template": {"expiresAt": "2990-01-01T00:00:00Z"}})),
    )
    .await?;
    other.create(other.claim("secret-order", 4)).await?;
    other.claim_waits("secret-order", "Capacity", &[]).await?;
    w.create(w.claim("large", 3)).await?;
    reader
        .sees(&[
            "for vm/trainer",
            "It holds 1 of 1 members",
            "Expires in",
            "Idle for",
            "Capacity, for",
            "of 2 Budget",
        ])
        .await?;

    // Kubernetes allows no markup in the names of objects, so it goes where only the controller would write.
    let notice = &w.key(CONFIG_MAP, "gpuclaim-budget");
    w.until(notice, "there", |_| true).await?;
    local.stop("controller").await?;
    let past = Timestamp::now() - std::time::Duration::from_hours(24 * 40);
    w.store_usage(past, &[format!("{MARKUP} {MARKUP} - 1=7200,3600")]).await?;
    local.start("controller").await?;
    let month = past.strftime("%Y-%m").to_string();
    viewer.awaits(&format!("kubectl gpu usage --month {month}"), 0, &[MARKUP]).await?;
    local.stop("controller").await?;
    let mut wait = w.get(&w.key(CLAIM, "large")).await?.condition("Waiting").clone();
    wait["message"] = json!(MARKUP);
    w.patch_status(&w.key(CLAIM, "large"), json!({"conditions": [wait]})).await?;
    let budgets = json!([{"kind": "Tenant", "name": MARKUP, "parent": null, "limits": {MARKUP: {"limit": 9, "used": 3}}, "fault": MARKUP}]);
    w.patch(notice, json!({"data": {"budgets.json": budgets.to_string()}})).await?;

    let mut seen = reader.sees(&[MARKUP]).await?;
    seen += &reader.visits("queue", &["2 orders in all", "large", MARKUP]).await?;
    seen += &reader.visits("budgets", &[MARKUP, "3 of 9, 6 left"]).await?;
    reader.visits("usage", &["Month"]).await?;
    browser.click(&format!("option[value='{month}']")).await?;
    seen += &reader.visits("usage", &["Held: 2.0 unit-hours", "or 50%", MARKUP]).await?;
    let csv = browser
        .value("fetch(document.querySelector('a[download]').href).then(it => it.text())")
        .await?;
    ensure!(
        csv.text("").contains(&format!("{month}-01,{},'{MARKUP},", w.namespace)),
        "the CSV is {csv}"
    );
    reader.has_no_errors().await?;
    for view in ["session", "fleet", "idle", "claims", "queue", "budgets", "usage", "csv"] {
        let asked = format!(
            "fetch('data?view={view}&namespace={}').then(it => it.text())",
            other.namespace
        );
        seen += browser.value(&asked).await?.text("");
    }
    ensure!(
        !["secret", "rival", "-n2", "Fleet"].iter().any(|it| seen.contains(it)),
        "a tenant sees {seen}"
    );
    loses_the_cluster(reader, &line).await?;

    let mut admins_page = serve(w, line.kubeconfig.clone(), &[]).await?;
    browser.open(&admins_page.url).await?;
    browser.log().await?;
    as_an_admin(reader).await?;
    loses_the_cluster(reader, &line).await?;
    admins_page.process.kill().await?;
    reader.sees(&["Lost the plugin"]).await.map(drop)
}

async fn as_an_admin(reader: &Reader<'_>) -> Result<()> {
    let Reader { w, browser } = reader;
    reader.sees(&["@-gpu 2 nodes", "Idle unit-hours this month"]).await?;
    browser.click(&format!("option[value='{}']", w.name("gpu"))).await?;
    let text = reader.visits("fleet", &["2 in use 3 idle 0 lent 1 free", "@-rival"]).await?;
    let ranking = text.split_once("Idle unit-hours").context("it has no ranking")?.1;
    ensure!(
        ranking.contains(" @ ") && ranking.contains(" @-rival "),
        "the idle tenants are {ranking}"
    );

    browser.click(".map .units.inUse").await?;
    reader.sees(&["@/train In use", "for vm/trainer"]).await?;
    browser.press(ESCAPE).await?;
    reader.tabs_to(&format!(".map button[value='{}']", w.name("n1"))).await?;
    for key in [RIGHT, ENTER] {
        browser.press(key).await?;
    }
    reader.sees(&["@-rival/secret Idle"]).await?;
    reader.tabs_to("dialog summary").await?;
    browser.press(ENTER).await?;
    reader.sees(&["kubectl gpu release secret -n @-rival"]).await?;
    reader.tabs_to("dialog details button").await?;
    browser.press(ENTER).await?;
    reader.sees(&["Copied"]).await?;
    browser.press(ESCAPE).await?;

    browser.click(&format!("option[value='{}']", w.name("rival"))).await?;
    reader.sees(&["@-gpu 1 node", "0 in use 2 idle"]).await?;
    w.delete(&CLAIM.key(&w.name("rival"), "secret")).await?;
    reader.sees(&["No node matches"]).await?;
    reader.visits("claims", &["@/large", MARKUP, "Verdict"]).await?;
    reader.visits("queue", &["@-rival/secret-order 4 units", MARKUP]).await?;
    reader.visits("budgets", &["@-@ GPUBudget total 3 of 9"]).await?;
    reader.visits("usage", &["Download CSV", "@-rival"]).await?;
    reader.has_no_errors().await
}

async fn loses_the_cluster(reader: &Reader<'_>, line: &Line) -> Result<()> {
    line.is_up.send_replace(false);
    reader.sees(&["Lost the cluster", "This is how things stood"]).await?;
    line.is_up.send_replace(true);
    let is_back = async || {
        ensure!(!reader.browser.text().await?.contains("Lost the"), "it is still lost");
        Ok(())
    };
    reader.w.eventually("the page to find the cluster again", is_back).await
}
