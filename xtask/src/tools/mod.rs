//! Finds or fetches Kubernetes' programs, at pinned versions.
//!
//! A tool appears in the cache by one rename, so whatever is there is whole. Fetches take turns
//! under a lock, in a scratch folder that the next fetch clears.

mod catalogue;
mod conda;
mod debian;
mod release;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

pub use self::catalogue::*;
use crate::command::{find, variable};

/// Where the tools asked for are.
pub struct Tools(BTreeMap<&'static str, PathBuf>);

impl Tools {
    pub fn path(&self, tool: &Tool) -> &Path {
        &self.0[tool.name]
    }
}

pub fn fetch(tools: &[&Tool]) -> Result<Tools> {
    if let Some(folder) = variable("XTASK_TOOLS_DIR") {
        return find_in(&path::absolute(folder)?, tools);
    }
    let cache = cache_dir()?;
    if !tools.iter().all(|tool| cached(&cache, tool).is_file()) {
        fill(&cache, tools).context(
            "cannot fetch the tools; if you have them, name their folder in XTASK_TOOLS_DIR",
        )?;
        eprintln!("the tools are in {}", cache.display());
    }
    Ok(Tools(tools.iter().map(|tool| (tool.name, cached(&cache, tool))).collect()))
}

pub fn print(names: &[String]) -> Result<()> {
    let known = |name: &String| {
        ALL.into_iter()
            .find(|tool| tool.name == name)
            .with_context(|| format!("no tool is called {name:?}; there are {}", list(&ALL)))
    };
    let tools = match names {
        [] => LOCAL_CLUSTER.to_vec(),
        names => names.iter().map(known).collect::<Result<_>>()?,
    };
    fetch(&tools)?.0.values().for_each(|path| println!("{}", path.display()));
    Ok(())
}

fn find_in(folder: &Path, tools: &[&Tool]) -> Result<Tools> {
    let missing: Vec<_> =
        tools.iter().copied().filter(|tool| !folder.join(tool.name).is_file()).collect();
    ensure!(
        missing.is_empty(),
        "XTASK_TOOLS_DIR names {}, which lacks {}: add them, or unset it to have them fetched",
        folder.display(),
        list(&missing)
    );
    Ok(Tools(tools.iter().map(|tool| (tool.name, folder.join(tool.name))).collect()))
}

fn fill(cache: &Path, tools: &[&Tool]) -> Result<()> {
    fs::create_dir_all(cache).with_context(|| format!("cannot create {}", cache.display()))?;
    let lock = File::create(cache.join("lock"))?;
    if lock.try_lock().is_err() {
        eprintln!("waiting for another xtask that is fetching tools");
        lock.lock()?;
    }
    let missing: Vec<_> =
        tools.iter().copied().filter(|tool| !cached(cache, tool).is_file()).collect();
    if missing.is_empty() {
        return Ok(());
    }

    // The name is new each time, as the installer of a killed fetch may still write to the old one.
    let scratches = cache.join("scratch");
    let _ = fs::remove_dir_all(&scratches);
    fs::create_dir_all(&scratches)?;
    let scratch = tempfile::tempdir_in(scratches)?;
    let (conda, has_apt) = package_managers()?;
    let instead = "set XTASK_TOOLS_SOURCE=releases to use the projects' own downloads instead";
    let mut from_conda = Vec::new();
    for tool in missing {
        let fetched = match tool.package {
            Package::Conda(_) if conda.is_some() => {
                from_conda.push(tool);
                continue;
            }
            Package::Debian(package) if has_apt => {
                debian::extract(tool, package, scratch.path()).context(instead)?
            }
            _ => release::download(tool, scratch.path())?,
        };
        keep(&fetched, &cached(cache, tool))?;
    }
    let Some(conda) = conda.filter(|_| !from_conda.is_empty()) else { return Ok(()) };
    let bin = conda::install(&conda, &from_conda, scratch.path()).context(instead)?;
    from_conda.iter().try_for_each(|tool| keep(&bin.join(tool.name), &cached(cache, tool)))
}

/// The conda program to use, and whether to use apt.
fn package_managers() -> Result<(Option<PathBuf>, bool)> {
    match variable("XTASK_TOOLS_SOURCE").as_deref() {
        None => {
            let conda = ["micromamba", "mamba", "conda"].into_iter().find_map(find);
            Ok((conda, find("apt-get").is_some()))
        }
        Some("releases") => Ok((None, false)),
        Some(other) => bail!("XTASK_TOOLS_SOURCE is {other:?}: unset it, or set it to releases"),
    }
}

fn keep(fetched: &Path, target: &Path) -> Result<()> {
    let file = File::open(fetched).with_context(|| format!("{} is missing", fetched.display()))?;
    file.set_permissions(fs::Permissions::from_mode(0o755))?;
    file.sync_all()?;
    fs::create_dir_all(target.parent().context("a cached tool has a folder")?)?;
    Ok(fs::rename(fetched.canonicalize()?, target)?)
}

fn cache_dir() -> Result<PathBuf> {
    let folder = variable("XTASK_CACHE_DIR")
        .or_else(|| variable("XDG_CACHE_HOME").map(|cache| format!("{cache}/gpuclaim")))
        .or_else(|| variable("HOME").map(|home| format!("{home}/.cache/gpuclaim")))
        .context("HOME is not set: name a folder for the tools in XTASK_CACHE_DIR")?;
    Ok(path::absolute(folder)?)
}

fn cached(cache: &Path, tool: &Tool) -> PathBuf {
    cache.join(format!("{}-{}", tool.name, tool.version)).join(tool.name)
}

fn list(tools: &[&Tool]) -> String {
    tools
        .iter()
        .map(|tool| format!("{} {}", tool.name, tool.version))
        .collect::<Vec<_>>()
        .join(", ")
}
