//! The scenarios on kind, against our images as Helm installs them.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use crate::cluster::{NAMESPACE, RELEASE};
use crate::command::{Run, find};
use crate::tools::{self, HELM, KIND, KUBECTL, KUBERNETES_VERSION, Tool, Tools};
use crate::{VERSION, cargo, harness, images, signals};

/// What the harness wants a cluster to be installed with.
#[derive(Deserialize)]
struct Setup {
    name: String,
    values: Vec<String>,
    kubevirt: bool,
}

struct Cluster<'a> {
    name: String,
    engine: &'static str,
    tools: Tools,
    work_dir: &'a Path,
}

pub fn run(names: &[String], images: Option<&Path>, keep: bool) -> Result<()> {
    let engine = engine()?;
    let tools = tools::fetch(&[&KIND, &KUBECTL, &HELM])?;
    cargo::build_programs()?;
    let archives = archives(engine, images)?;
    let work_dir = &harness::new_work_dir()?;
    let name = format!("gpuclaim-{:04x}", fastrand::u16(..));
    let cluster = Cluster { name, engine, tools, work_dir };

    let _deferral = signals::defer();
    let outcome = cluster.create(&archives).and_then(|()| cluster.run_scenarios(names));
    if outcome.is_err()
        && !signals::interrupted()
        && let Err(error) = cluster.kind(&["export", "logs"]).arg(work_dir.join("logs")).read()
    {
        eprintln!("{error:#}");
    }
    if keep {
        println!("The cluster is kept. To use it, and then to delete it:");
        println!("  export KUBECONFIG=\"{}\"", cluster.kubeconfig().display());
        let kind = cluster.tools.path(&KIND).display();
        println!("  \"{kind}\" delete cluster --name={}", cluster.name);
        return outcome;
    }
    let deleted = cluster.kind(&["delete", "cluster"]).read().map(drop);
    if let (Err(_), Err(error)) = (&outcome, &deleted) {
        eprintln!("{error:#}");
    }
    harness::close_work_dir(work_dir, outcome.and(deleted))
}

/// The first container engine that answers.
fn engine() -> Result<&'static str> {
    let mut complaints = String::new();
    for engine in ["docker", "podman"] {
        match find(engine).map(|program| Command::new(program).arg("info").read()) {
            Some(Ok(_)) => return Ok(engine),
            Some(Err(_)) => complaints += &format!("`{engine} info` fails; "),
            None => complaints += &format!("{engine} is not on PATH; "),
        }
    }
    bail!(
        "kind needs a running container engine: {complaints}start Docker or Podman. On Linux, \
         `cargo xtask e2e --cluster local` needs none"
    )
}

fn archives(engine: &str, given: Option<&Path>) -> Result<Vec<PathBuf>> {
    let folder = given.map_or(cargo::target_dir()?.join("images"), Path::to_owned);
    if given.is_none() && cfg!(target_os = "linux") {
        images::build(&folder)?;
    } else if given.is_none() {
        fs::create_dir_all(&folder)?;
        for name in images::NAMES {
            let tag = format!("docker.io/library/{name}:{VERSION}");
            let stage = name.trim_start_matches("gpuclaim-");
            let build = ["build", "--target", stage, "--tag", &tag];
            Command::new(engine).args(build).arg(crate::root()).run()?;
            let archive = images::path(&folder, name);
            // Podman would add to an old archive.
            let _ = fs::remove_file(&archive);
            Command::new(engine).args(["save", &tag, "--output"]).arg(archive).run()?;
        }
    }
    let archives = images::NAMES.map(|name| images::path(&folder, name));
    if let Some(missing) = archives.iter().find(|archive| !archive.is_file()) {
        bail!("{} is missing: run `cargo xtask images`, or leave out --images", missing.display());
    }
    Ok(archives.into())
}

impl Cluster<'_> {
    fn create(&self, archives: &[PathBuf]) -> Result<()> {
        self.kind(&["create", "cluster"])
            .arg(format!("--image=kindest/node:v{KUBERNETES_VERSION}"))
            .arg(format!("--config={}", file("cluster.yaml").display()))
            .run()?;
        let kubectl = |args: &str| self.tool(&KUBECTL).args(args.split(' ')).run();
        kubectl("wait nodes --all --for=condition=Ready --timeout=5m")?;
        // The controller that would lift this taint is off: see cluster.yaml.
        kubectl("taint nodes --all node.kubernetes.io/not-ready-")?;
        // CoreDNS and our services tolerate this one. The scenarios' pods do not.
        kubectl("taint nodes --all CriticalAddonsOnly=true:NoSchedule")?;
        archives.iter().try_for_each(|path| self.kind(&["load", "image-archive"]).arg(path).run())
    }

    fn run_scenarios(&self, names: &[String]) -> Result<()> {
        let setups = Command::new(cargo::built("gpuclaim-e2e")?).arg("setups").read()?;
        let mut setups: Vec<Setup> = serde_json::from_str(&setups).context("the setups")?;
        // They share this cluster, from which KubeVirt's kinds never go again.
        setups.retain(|setup| setup.kubevirt);
        ensure!(!setups.is_empty(), "no scenario can run on kind");
        for setup in setups {
            self.tool(&HELM)
                .args(["upgrade", RELEASE])
                .arg(crate::root().join("charts/gpuclaim"))
                .args(["--install", "--reset-values", "--wait", "--timeout=5m"])
                .args(["--namespace", NAMESPACE, "--create-namespace"])
                .arg(format!("--values={}", file("values.yaml").display()))
                .args(setup.values.iter().map(|value| format!("--set={value}")))
                .run()?;
            harness::command("run", self.work_dir)?
                .arg(format!("--kubeconfig={}", self.kubeconfig().display()))
                .arg(format!("--setup={}", setup.name))
                .args(names)
                .run()?;
        }
        Ok(())
    }

    fn kind(&self, args: &[&str]) -> Command {
        let mut kind = self.tool(&KIND);
        kind.env("KIND_EXPERIMENTAL_PROVIDER", self.engine);
        kind.args(args).arg(format!("--name={}", self.name));
        kind
    }

    /// With a kubeconfig of its own, so the user's is neither read nor changed.
    fn tool(&self, tool: &Tool) -> Command {
        let mut command = Command::new(self.tools.path(tool));
        command.env("KUBECONFIG", self.kubeconfig());
        command
    }

    fn kubeconfig(&self) -> PathBuf {
        self.work_dir.join("kubeconfig")
    }
}

fn file(name: &str) -> PathBuf {
    crate::root().join("xtask/kind").join(name)
}
