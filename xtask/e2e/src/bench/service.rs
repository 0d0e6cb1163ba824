//! One of our services as a process of its own, fed by the generator.

use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use tokio::process::{Child, Command};
use tokio::time::{Instant, sleep};

use crate::generator::Generator;
use crate::{Options, process};

const POLL: Duration = Duration::from_millis(100);

/// It is killed when this is dropped.
pub struct Service {
    pub pid: u32,
    /// Where it answers plain HTTP or, for a hook, HTTPS.
    pub address: SocketAddr,
    probes: SocketAddr,
    patience: Duration,
    log: PathBuf,
    _child: Child,
}

impl Service {
    /// Returns once it has counted `units` as bound, so it has understood what it was fed.
    pub async fn controller(
        options: &Options,
        generator: &Generator,
        units: usize,
    ) -> Result<Self> {
        let command = fed(options, "gpuclaim-controller", generator)?;
        let service = Self::spawn(options, "controller", command, free_address()?)?;
        let is_counted = |line: &str| {
            line.starts_with("cozystack_gpu_class_bound_units{")
                && line.ends_with(&format!(" {units}"))
        };
        let counted = || Ok(service.probe("/metrics")?.lines().any(is_counted));
        service.until("the controller to count the claims", counted).await?;
        Ok(service)
    }

    /// Returns once it is ready.
    pub async fn webhook(options: &Options, generator: &Generator) -> Result<Self> {
        let (mut command, address) =
            (fed(options, "gpuclaim-webhook", generator)?, free_address()?);
        command.arg(format!("--address={address}")).arg("--tls-dir").arg(certificate(options)?);
        let service = Self::spawn(options, "webhook", command, address)?;
        service.until("the webhook to be ready", || service.probe("/readyz").map(|_| true)).await?;
        Ok(service)
    }

    pub async fn empty_hook(options: &Options) -> Result<Self> {
        let (mut command, address) = (Command::new(std::env::current_exe()?), free_address()?);
        command
            .arg("empty-hook")
            .arg(format!("--address={address}"))
            .arg("--tls-dir")
            .arg(certificate(options)?);
        let service = Self::spawn(options, "empty-hook", command, address)?;
        service
            .until("the empty hook to be ready", || service.probe("/readyz").map(|_| true))
            .await?;
        Ok(service)
    }

    fn spawn(
        options: &Options,
        name: &str,
        mut command: Command,
        address: SocketAddr,
    ) -> Result<Self> {
        let (probes, log) = (free_address()?, options.place.work_dir.join(format!("{name}.log")));
        let file = File::create(&log)?;
        command.arg(format!("--probe-address={probes}")).stdout(file.try_clone()?).stderr(file);
        let child = command
            .kill_on_drop(true)
            .spawn()
            .with_context(|| format!("cannot start the {name}"))?;
        let (pid, patience) =
            (child.id().context("it has ended")?, Duration::from_secs(options.place.patience));
        Ok(Self { pid, address, probes, patience, log, _child: child })
    }

    /// Until it has worked off what it was sent.
    pub async fn until_asleep(&self) -> Result<()> {
        let mut used = [f64::NAN; 4];
        let is_asleep = move || {
            used.rotate_left(1);
            used[3] = process::processor_seconds(self.pid)?;
            Ok(used[0] == used[3])
        };
        self.until("it to fall asleep", is_asleep).await
    }

    async fn until(&self, what: &str, mut holds: impl FnMut() -> Result<bool>) -> Result<()> {
        let deadline = Instant::now() + self.patience;
        while !holds().unwrap_or(false) {
            let is_running = process::peak_megabytes(self.pid).is_ok();
            ensure!(
                is_running && Instant::now() < deadline,
                "waited in vain for {what}: see {}",
                self.log.display()
            );
            sleep(POLL).await;
        }
        Ok(())
    }

    /// It blocks, but only the main thread: the generator runs on others.
    fn probe(&self, path: &str) -> Result<String> {
        let request = ureq::get(format!("http://{}{path}", self.probes)).config();
        let request = request.proxy(None).timeout_global(Some(Duration::from_secs(5))).build();
        Ok(request.call()?.body_mut().read_to_string()?)
    }
}

/// A folder with `tls.crt` and `tls.key` for loopback, the same for every hook.
pub fn certificate(options: &Options) -> Result<PathBuf> {
    let folder = options.place.work_dir.join("tls");
    if !folder.exists() {
        let pair = rcgen::generate_simple_self_signed([Ipv4Addr::LOCALHOST.to_string()])?;
        fs::create_dir(&folder)?;
        fs::write(folder.join("tls.crt"), pair.cert.pem())?;
        fs::write(folder.join("tls.key"), pair.signing_key.serialize_pem())?;
    }
    Ok(folder)
}

pub fn kubeconfig(options: &Options, generator: &Generator) -> Result<PathBuf> {
    let kubeconfig = json!({
        "current-context": "generator",
        "contexts": [{"name": "generator", "context": {"cluster": "generator"}}],
        "clusters": [{"name": "generator", "cluster": {"server": format!("http://{}", generator.address)}}],
    });
    let file = options.place.work_dir.join("generator.kubeconfig");
    fs::write(&file, kubeconfig.to_string())?;
    Ok(file)
}

fn fed(options: &Options, binary: &str, generator: &Generator) -> Result<Command> {
    let (mut command, file) =
        (Command::new(options.binaries.join(binary)), kubeconfig(options, generator)?);
    // No proxy, exporter or setting of the user's.
    command.env_clear().arg("--kubeconfig").arg(file).arg("--namespace=gpuclaim-system");
    Ok(command)
}

fn free_address() -> Result<SocketAddr> {
    Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?)
}
