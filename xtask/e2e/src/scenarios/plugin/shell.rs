//! A user at a shell, and the transcript of what they type and see.

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::rc::Rc;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use tokio::process::Command;

use crate::harness::{World, mentions};
use crate::kinds::CLUSTER_ROLE;
use crate::object::{Object, blank};

const SNAPSHOTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/snapshots");
const UPDATE: &str = "UPDATE_SNAPSHOTS";
const DEADLINE: Duration = Duration::from_secs(180);

pub struct Shell<'a> {
    world: &'a World,
    prompt: &'static str,
    kubeconfig: PathBuf,
    transcript: Rc<RefCell<String>>,
}

impl<'a> Shell<'a> {
    /// The cluster's admin, in the world's namespace.
    pub fn admin(world: &'a World) -> Result<Self> {
        Self::new(world, "admin", None, Rc::default())
    }

    /// A user with the role `edit` in that world's namespace and nothing else, on the same transcript.
    pub async fn tenant<'b>(&self, world: &'b World) -> Result<Shell<'b>> {
        world.user_with("edit").await?;
        let user = format!("{}-edit", world.namespace);
        let shell = Shell::new(world, "tenant", Some(user), self.transcript.clone())?;
        let may_order = async || {
            let asking = "kubectl auth can-i create gpuclaims && kubectl auth can-i list pods";
            let (code, answer) = shell.execute(asking).await?;
            ensure!(code == 0, "{answer}");
            Ok(())
        };
        world.eventually("the tenant's rights", may_order).await?;
        Ok(shell)
    }

    /// A user who may only list what `why` reads in that world's namespace, on the same transcript.
    pub async fn reader<'b>(&self, world: &'b World) -> Result<Shell<'b>> {
        let rules = json!({"rules": [{
            "apiGroups": ["", "kubevirt.io", "gpu.cozystack.io"], "verbs": ["get", "list"],
            "resources": ["pods", "virtualmachines", "virtualmachineinstances", "gpuclaims"],
        }]});
        let role = world.create(blank(&world.key(CLUSTER_ROLE, "reader")).with(rules)).await?;
        world.user_with(role.name()).await?;
        let user = format!("{}-{}", world.namespace, role.name());
        Shell::new(world, "reader", Some(user), self.transcript.clone())
    }

    /// A user with this ClusterRole in the world's namespace, on the same transcript.
    pub async fn with_role(&self, role: &str, prompt: &'static str) -> Result<Self> {
        self.world.user_with(role).await?;
        let user = format!("{}-{role}", self.world.namespace);
        Self::new(self.world, prompt, Some(user), self.transcript.clone())
    }

    fn new(
        world: &'a World,
        prompt: &'static str,
        user: Option<String>,
        transcript: Rc<RefCell<String>>,
    ) -> Result<Self> {
        let local = world.local()?;
        let mut config: Value =
            serde_saphyr::from_str(&fs::read_to_string(local.path("kubeconfig"))?)?;
        config["contexts"][0]["context"]["namespace"] = json!(world.namespace);
        if let Some(user) = user {
            config["users"][0]["user"]["as"] = json!(user);
        }
        let kubeconfig = local.path(&format!("{}-{prompt}.kubeconfig", world.namespace));
        fs::write(&kubeconfig, config.to_string())?;
        Ok(Self { world, prompt, kubeconfig, transcript })
    }

    /// The exit code and all output. In `command`, `@` stands for the scenario's id.
    pub async fn execute(&self, command: &str) -> Result<(i32, String)> {
        let (local, command) = (self.world.local()?, command.replace('@', &self.world.id));
        let path = format!("{}:{}", local.path("bin").display(), env::var("PATH")?);
        let output = Command::new("bash")
            .args(["-o", "pipefail", "-c", &format!("exec 2>&1; {command}")])
            .env("PATH", path)
            .env("KUBECONFIG", &self.kubeconfig)
            .env("KUBECACHEDIR", local.path("run/kubectl-cache"))
            .env_remove("CLICOLOR_FORCE")
            .stdin(Stdio::null())
            .kill_on_drop(true)
            .output();
        let output = tokio::time::timeout(DEADLINE, output).await;
        let output = output.with_context(|| format!("`{command}` does not end"))??;
        Ok((output.status.code().unwrap_or(-1), String::from_utf8(output.stdout)?))
    }

    /// Runs a command once. It must end with `code` and print all of `words`.
    pub async fn run(&self, command: &str, code: i32, words: &[&str]) -> Result<()> {
        let output = self.expect(command, code, words).await?;
        self.record(command, code, &output);
        Ok(())
    }

    /// Repeats a command that changes nothing, until it is as [`Shell::run`] demands.
    pub async fn shows(&self, command: &str, code: i32, words: &[&str]) -> Result<()> {
        let output = self.awaits(command, code, words).await?;
        self.record(command, code, &output);
        Ok(())
    }

    /// [`Shell::shows`] for output that differs from run to run, and stays out of the transcript.
    pub async fn awaits(&self, command: &str, code: i32, words: &[&str]) -> Result<String> {
        let what = format!("`{command}` printing {words:?}");
        self.world.eventually(&what, async || self.expect(command, code, words).await).await
    }

    async fn expect(&self, command: &str, code: i32, words: &[&str]) -> Result<String> {
        let (seen, output) = self.execute(command).await?;
        let flat = output.split_whitespace().collect::<Vec<_>>().join(" ");
        let is_right = seen == code && mentions(&flat.replace(&self.world.id, "@"), words);
        ensure!(
            is_right,
            "`{command}` should end with {code} and say {words:?}, but ended with {seen}:\n{output}"
        );
        Ok(output)
    }

    fn record(&self, command: &str, code: i32, output: &str) {
        let mut entry = format!("{}$ {}\n", self.prompt, command.replace('@', &self.world.id));
        output.lines().for_each(|line| entry += &(without_ages(line).trim_end().to_owned() + "\n"));
        let exit = if code == 0 { String::new() } else { format!("[exit {code}]\n") };
        *self.transcript.borrow_mut() +=
            &format!("{entry}{exit}\n").replace(&self.world.id, "sNNN");
    }

    /// Compares the transcript with its snapshot.
    pub fn matches(&self, name: &str) -> Result<()> {
        let path = Path::new(SNAPSHOTS).join(format!("{name}.txt"));
        let seen = self.transcript.borrow().trim_end().to_owned() + "\n";
        if env::var_os(UPDATE).is_some() {
            return Ok(fs::write(path, seen)?);
        }
        let kept = fs::read_to_string(&path).unwrap_or_default();
        if seen != kept {
            let line = seen.lines().zip(kept.lines()).take_while(|(a, b)| a == b).count() + 1;
            bail!(
                "this differs from {} at line {line}; if it is right, run again with {UPDATE}=1:\n{seen}",
                path.display()
            );
        }
        Ok(())
    }
}

/// `7s` and `12s` become `Ns`, and a table's columns stay where they are.
fn without_ages(line: &str) -> String {
    let mask = |word: &str| {
        let (age, tail) = word.strip_suffix(':').map_or((word, ""), |age| (age, ":"));
        let is_age = age.strip_suffix(['s', 'm']).is_some_and(|it| it.parse::<u32>().is_ok());
        match tail {
            _ if !is_age => word.to_owned(),
            "" => format!("{:1$}", "Ns", age.len()),
            _ => "Ns:".to_owned(),
        }
    };
    line.split(' ').map(mask).collect::<Vec<_>>().join(" ")
}
