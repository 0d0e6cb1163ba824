//! Where one revision's charts and binaries are.

use std::path::{self, Path, PathBuf};

use anyhow::Result;

use crate::cargo;

pub struct Checkout {
    root: PathBuf,
    binaries: PathBuf,
}

impl Checkout {
    /// Ours, unless `root` names another, which has its debug build in its own `target`.
    pub fn at(root: Option<&Path>) -> Result<Self> {
        let (root, target) = match root.map(path::absolute).transpose()? {
            Some(root) => (root.clone(), root.join("target")),
            None => (crate::root().to_owned(), cargo::target_dir()?),
        };
        Ok(Self { root, binaries: target.join("debug") })
    }

    pub fn chart(&self, name: &str) -> PathBuf {
        self.root.join("charts").join(name)
    }

    pub fn binaries(&self) -> &Path {
        &self.binaries
    }
}
