//! What users' manifests, values, scripts and dashboards can name in a revision, one entry to a line.
//!
//! It is read from what every revision has: the CRDs, the charts' schemas, each program's `--help`, and the generated
//! references of settings and metrics.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tokio::process::Command;

use super::{RELEASED, Revision};
use crate::object::Object;

const FILE: &str = "interface.txt";
const PROGRAMS: [&str; 4] =
    ["gpuclaim-controller", "gpuclaim-webhook", "gpuclaim-agent", "kubectl-gpu"];

pub type Interface = BTreeSet<String>;

pub async fn of(revision: &Revision) -> Result<Interface> {
    let (root, mut entries) = (&revision.root, Interface::new());
    for file in fs::read_dir(root.join("charts/gpuclaim-crds/definitions"))? {
        add_crd(&mut entries, &serde_saphyr::from_str(&read(&file?.path())?)?);
    }
    for chart in fs::read_dir(root.join("charts"))? {
        let chart = chart?;
        let schema = chart.path().join("values.schema.json");
        if schema.exists() {
            let owner = format!("value {} ", chart.file_name().display());
            add_schema(&mut entries, &owner, &serde_json::from_str(&read(&schema)?)?);
        }
    }
    for program in PROGRAMS {
        add_program(&mut entries, &revision.binaries, program).await?;
    }
    add_settings(&mut entries, &read(&root.join("docs/settings.md"))?);
    add_metrics(&mut entries, &read(&root.join("docs/metrics.md"))?);
    for sort in ["field", "value", "command", "flag", "setting", "variable", "metric"] {
        let is_found = entries.iter().any(|entry| entry.starts_with(sort));
        ensure!(is_found, "found no {sort} in {}", root.display());
    }
    Ok(entries)
}

pub fn check_kept(before: &Interface, now: &Interface) -> Result<()> {
    let gone: Vec<_> = before.difference(now).map(String::as_str).collect();
    ensure!(
        gone.is_empty(),
        "users of the earlier release rely on these, so put them back:\n  {}",
        gone.join("\n  ")
    );
    Ok(())
}

pub fn record(commit: &str, entries: &Interface) -> Result<()> {
    let command = format!("cargo xtask e2e upgrade --from {commit} --record");
    let mut text = format!("# This folder is written by `{command}`. Do not edit.\n");
    text.extend(entries.iter().map(|entry| format!("{entry}\n")));
    fs::create_dir_all(RELEASED)?;
    Ok(fs::write(Path::new(RELEASED).join(FILE), text)?)
}

pub fn recorded() -> Result<Interface> {
    let text = read(&Path::new(RELEASED).join(FILE))?;
    Ok(text.lines().filter(|line| !line.starts_with('#')).map(String::from).collect())
}

fn read(path: &Path) -> Result<String> {
    fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
}

fn add_crd(entries: &mut Interface, crd: &Value) {
    let name = crd.name();
    let short_names = crd.items("/spec/names/shortNames").iter();
    for alias in short_names.chain(crd.items("/spec/names/categories")) {
        entries.insert(format!("name {name} {alias}"));
    }
    for version in crd.items("/spec/versions").iter().filter(|version| version["served"] == true) {
        let owner = format!("{}/{}", crd.text("/spec/names/kind"), version.text("/name"));
        add_schema(entries, &format!("field {owner} "), version.at("/schema/openAPIV3Schema"));
        for field in version.items("/selectableFields") {
            entries.insert(format!("selector {owner} {}", field.text("/jsonPath")));
        }
    }
}

/// One entry for each type and each choice of each field, so that a field may gain more of both.
fn add_schema(entries: &mut Interface, path: &str, schema: &Value) {
    let types = schema.items("/type").iter().chain([&schema["type"]]).filter_map(Value::as_str);
    entries.extend(types.map(|name| format!("{path}: {name}")));
    entries.extend(schema.items("/enum").iter().map(|choice| format!("{path} = {choice}")));
    for (name, field) in schema.entries("/properties") {
        let path = format!("{path}.{name}");
        if field["type"].is_null() && field["enum"].is_null() {
            entries.insert(path.clone());
        }
        add_schema(entries, &path, field);
    }
    for (part, suffix) in [("items", "[]"), ("additionalProperties", ".*")] {
        if schema[part].is_object() {
            add_schema(entries, &format!("{path}{suffix}"), &schema[part]);
        }
    }
}

async fn add_program(entries: &mut Interface, binaries: &Path, program: &str) -> Result<()> {
    let mut commands = vec![program.to_owned()];
    while let Some(command) = commands.pop() {
        let mut ask = Command::new(binaries.join(program));
        ask.args(command.split(' ').skip(1)).arg("--help").env_clear().kill_on_drop(true);
        let output = tokio::time::timeout(Duration::from_mins(1), ask.output()).await?;
        let output = output.with_context(|| format!("cannot run {program}"))?;
        ensure!(output.status.success(), "`{command} --help` failed ({})", output.status);
        let help = String::from_utf8(output.stdout)?;
        entries.extend(flags(&help).map(|flag| format!("flag {command} {flag}")));
        let variables = help.split("[env: ").skip(1).filter_map(|rest| rest.split_once('='));
        entries.extend(variables.map(|(name, _)| format!("variable {command} {name}")));
        commands.extend(subcommands(&help).map(|name| format!("{command} {name}")));
        entries.insert(format!("command {command}"));
    }
    Ok(())
}

/// The long and short flags that a help text defines. A flag that only a description mentions is not among them.
fn flags(help: &str) -> impl Iterator<Item = &str> {
    // clap indents descriptions further than this.
    let definitions =
        help.lines().filter(|line| line.starts_with("  -") || line.starts_with("      --"));
    definitions.flat_map(|line| {
        let words = line.split_whitespace().take_while(|word| word.starts_with('-'));
        words.filter_map(|word| word.split([',', '[', '=', '.']).next())
    })
}

fn subcommands(help: &str) -> impl Iterator<Item = &str> {
    let list = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let names = list.map_while(|line| line.strip_prefix("  ")?.split(' ').next());
    names.filter(|name| !["", "help"].contains(name))
}

fn add_settings(entries: &mut Interface, reference: &str) {
    for cells in rows(reference) {
        if let [key, variable] = code(cells[0])[..] {
            entries.extend([format!("setting {key}"), format!("variable {variable}")]);
        }
    }
}

fn add_metrics(entries: &mut Interface, reference: &str) {
    for cells in rows(reference) {
        if let [name, kind, labels, ..] = cells[..] {
            let name = name.trim_matches('`');
            entries.insert(format!("metric {name}: {kind}"));
            entries.extend(code(labels).iter().map(|label| format!("metric {name} by {label}")));
        }
    }
}

/// The cells of each row of a Markdown table that starts with code.
fn rows(page: &str) -> impl Iterator<Item = Vec<&str>> {
    let rows = page.lines().filter(|line| line.starts_with("| `"));
    rows.map(|row| row.split('|').skip(1).map(str::trim).collect())
}

/// What stands between backticks.
fn code(cell: &str) -> Vec<&str> {
    cell.split('`').skip(1).step_by(2).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_field_may_gain_types_and_choices_but_lose_none() {
        let entries = |fields: Value| {
            let mut entries = Interface::new();
            add_schema(&mut entries, "field X ", &json!({"properties": fields}));
            entries
        };
        let before =
            entries(json!({"a": {"type": "string"}, "b": {"items": {"enum": ["x", "y"]}}}));
        let wider =
            json!({"a": {"type": ["string", "null"]}, "b": {"items": {"enum": ["x", "y", "z"]}}});
        assert!(check_kept(&before, &entries(wider)).is_ok());
        let narrower = entries(json!({"a": {"type": "integer"}, "b": {"items": {"enum": ["x"]}}}));
        let gone: Vec<_> = before.difference(&narrower).collect();
        assert_eq!(gone, ["field X .a: string", r#"field X .b[] = "y""#]);
        assert!(check_kept(&before, &narrower).is_err());
    }

    #[test]
    fn help_counts_what_it_defines_and_not_what_it_mentions() {
        let help = "Commands:\n  list  Show\n  help  Help\n\nOptions:\n  -o, --output <FORM>  As --old did\n      \
                    --dry-run[=<WHERE>]\n          --gone is no more\n\nExamples:\n  kubectl gpu list --all\n";
        assert_eq!(flags(help).collect::<Vec<_>>(), ["-o", "--output", "--dry-run"]);
        assert_eq!(subcommands(help).collect::<Vec<_>>(), ["list"]);
    }
}
