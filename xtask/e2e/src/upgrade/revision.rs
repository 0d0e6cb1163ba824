//! The files of one revision of gpuclaim.

use std::path::{Path, PathBuf};

use anyhow::Result;

pub struct Revision {
    pub root: PathBuf,
    pub binaries: PathBuf,
    pub is_ours: bool,
}

impl Revision {
    /// The one that this program was built from.
    pub fn ours() -> Result<Self> {
        let root = concat!(env!("CARGO_MANIFEST_DIR"), "/../..").into();
        Ok(Self { root, binaries: std::env::current_exe()?.with_file_name(""), is_ours: true })
    }

    /// Another checkout, with its debug build in its own `target`.
    pub fn at(root: &Path) -> Self {
        Self { root: root.into(), binaries: root.join("target/debug"), is_ours: false }
    }

    pub fn has_chart(&self, component: &str) -> bool {
        self.root.join(format!("charts/gpuclaim-{component}")).exists()
    }
}
