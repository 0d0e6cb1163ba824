//! The folder that holds one cluster's state.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{self, Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use crate::command::variable;

pub const VARIABLE: &str = "XTASK_CLUSTER_DIR";
/// Locked while the cluster is up. It also marks the folder as ours to clear.
pub const LOCK: &str = "cluster.lock";

#[derive(Clone)]
pub struct Folder(PathBuf);

impl Folder {
    pub fn from_env() -> Result<Self> {
        match variable(VARIABLE) {
            Some(folder) => Ok(Self(path::absolute(folder)?)),
            None => Ok(Self(crate::root().join(".cluster"))),
        }
    }

    pub fn at(root: PathBuf) -> Self {
        Self(root)
    }

    pub fn root(&self) -> &Path {
        &self.0
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    /// `--flag=<path of name>`.
    pub fn flag(&self, flag: &str, name: &str) -> String {
        format!("--{flag}={}", self.path(name).display())
    }

    pub fn has(&self, name: &str) -> bool {
        self.path(name).exists()
    }

    pub fn read(&self, name: &str) -> Result<String> {
        let path = self.path(name);
        fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))
    }

    /// Readers see all of the file or none.
    pub fn write(&self, name: &str, text: &str) -> Result<()> {
        let (path, draft) = (self.path(name), self.path(&format!("{name}.new")));
        fs::write(&draft, text)
            .and_then(|()| fs::rename(&draft, &path))
            .with_context(|| format!("cannot write {}", path.display()))
    }

    pub fn remove(&self, name: &str) {
        // It may be gone already, which is as good.
        let _ = fs::remove_file(self.path(name));
    }

    /// The names, without the suffix, of the files in `subfolder` that end in it.
    pub fn stems(&self, subfolder: &str, suffix: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(subfolder)).into_iter().flatten().flatten();
        let mut stems: Vec<_> = entries
            .filter_map(|entry| Some(entry.file_name().to_str()?.strip_suffix(suffix)?.to_owned()))
            .collect();
        stems.sort();
        stems
    }

    /// Takes the folder for a new cluster, for as long as the returned file is open anywhere.
    pub fn lock(&self) -> Result<File> {
        let root = self.0.display();
        fs::create_dir_all(&self.0).with_context(|| format!("cannot create {root}"))?;
        ensure!(
            fs::read_dir(&self.0)?.next().is_none() || self.has(LOCK),
            "{root} has files that are not a cluster's: name an empty folder in {VARIABLE}"
        );
        let lock = File::create(self.path(LOCK))?;
        if lock.try_lock().is_err() {
            bail!(
                "a cluster is already up in {root}: end it with `cargo xtask down`, or name \
                 another folder in {VARIABLE}"
            );
        }
        Ok(lock)
    }

    /// Removes what the last cluster left. The caller holds the lock.
    pub fn reset(&self) -> Result<()> {
        // It is about to hold keys and tokens.
        fs::set_permissions(&self.0, fs::Permissions::from_mode(0o700))?;
        for entry in fs::read_dir(&self.0)? {
            let entry = entry?;
            if entry.file_type()?.is_dir() {
                fs::remove_dir_all(entry.path())?;
            } else if entry.file_name() != LOCK {
                fs::remove_file(entry.path())?;
            }
        }
        ["bin", "extender", "pki", "run", "tls"]
            .iter()
            .try_for_each(|name| Ok(fs::create_dir(self.path(name))?))
    }

    /// xtask, for a cluster in this folder that ends with us at the latest.
    pub fn xtask(&self) -> Result<Command> {
        let mut xtask = Command::new(crate::cargo::built("xtask")?);
        xtask.env(VARIABLE, &self.0).env("XTASK_OWNER_PID", std::process::id().to_string());
        Ok(xtask)
    }

    /// kubectl, as the cluster's admin.
    pub fn kubectl(&self) -> Command {
        let mut kubectl = Command::new(self.path("bin/kubectl"));
        kubectl.env("KUBECONFIG", self.path("kubeconfig"));
        kubectl.env("KUBECACHEDIR", self.path("run/kubectl-cache")).arg("--request-timeout=60s");
        kubectl
    }
}
