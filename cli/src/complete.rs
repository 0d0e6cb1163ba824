//! Shell completion in kubectl's protocol: one candidate to a line, then a directive.

use std::time::Duration;

use clap::{Arg, Command, CommandFactory, FromArgMatches};
use gpuclaim_model::objects::Kind;

use crate::cluster::{Cluster, Connection};
use crate::{Cli, output};

const OFFER_FILES: &str = ":0";
const OFFER_NO_FILES: &str = ":4";
const PATIENCE: Duration = Duration::from_secs(5);

/// `words` follow `kubectl gpu`. The last is the one to complete, and may be empty.
pub async fn run(words: &[String]) {
    let (current, before) = words.split_last().map_or(("", words), |(last, rest)| (last, rest));
    let mut root = Cli::command();
    root.build();
    let (command, expected) = position(&root, before);
    let (expected, current) = match current.split_once('=') {
        Some((flag, value)) if flag.starts_with('-') => (flag_named(command, flag), value),
        _ => (expected, current),
    };
    let candidates = match expected {
        _ if current.starts_with('-') => {
            command.get_arguments().filter_map(Arg::get_long).map(|it| format!("--{it}")).collect()
        }
        Some(arg) if arg.get_id() == "kubeconfig" => return output::line(OFFER_FILES),
        Some(arg) => tokio::time::timeout(PATIENCE, values(arg, before)).await.unwrap_or_default(),
        None => command.get_subcommands().map(|it| it.get_name().to_owned()).collect(),
    };
    candidates.into_iter().filter(|it| it.starts_with(current)).for_each(output::line);
    output::line(OFFER_NO_FILES);
}

fn flag_named<'a>(command: &'a Command, word: &str) -> Option<&'a Arg> {
    command.get_arguments().find(|arg| {
        arg.get_long().is_some_and(|long| word == format!("--{long}"))
            || arg.get_short().is_some_and(|short| word == format!("-{short}"))
    })
}

/// The command that the words have reached, and the flag or operand whose value comes next.
fn position<'a>(root: &'a Command, words: &[String]) -> (&'a Command, Option<&'a Arg>) {
    let (mut command, mut flag, mut operands) = (root, None, 0);
    for word in words {
        if flag.take().is_some() {
            continue;
        }
        if word.starts_with('-') {
            let takes_next =
                |it: &&Arg| it.get_action().takes_values() && !it.is_require_equals_set();
            flag = flag_named(command, word).filter(takes_next);
        } else if let Some(subcommand) = command.find_subcommand(word) {
            command = subcommand;
        } else {
            operands += 1;
        }
    }
    let repeats = |arg: &&Arg| matches!(arg.get_action(), clap::ArgAction::Append);
    let operand = command.get_positionals().nth(operands);
    (command, flag.or(operand).or(command.get_positionals().last().filter(repeats)))
}

async fn values(arg: &Arg, words: &[String]) -> Vec<String> {
    let kinds: &[(Kind, &str)] = match arg.get_id().as_str() {
        "class" | "classes" => &[(Kind::Class, "")],
        "claim" => &[(Kind::Claim, "")],
        "reservation" | "reservations" => &[(Kind::Claim, ""), (Kind::ClaimSet, "set/")],
        "vm" | "vms" => &[(Kind::Vm, "vm/")],
        "target" => {
            &[(Kind::Claim, ""), (Kind::ClaimSet, "set/"), (Kind::Vm, "vm/"), (Kind::Pod, "pod/")]
        }
        "node" => &[(Kind::Node, "")],
        "namespace" => &[(Kind::Namespace, "")],
        _ => return arg.get_possible_values().iter().map(|it| it.get_name().into()).collect(),
    };
    let Some(cluster) = connect(words).await else { return Vec::new() };
    let mut names = Vec::new();
    for (kind, prefix) in kinds {
        let is_namespaced = matches!(kind, Kind::Claim | Kind::ClaimSet | Kind::Vm | Kind::Pod);
        let namespace = if is_namespaced { &cluster.namespace } else { "" };
        let objects = cluster.list(*kind, namespace, |json| kind.parse(json)).await;
        names.extend(objects.iter().flatten().map(|it| format!("{prefix}{}", it.meta().name())));
    }
    names
}

/// With the connection flags among the words, which need not make a whole command.
async fn connect(words: &[String]) -> Option<Cluster> {
    let mut flags = <Connection as clap::Args>::augment_args(Command::new("")).no_binary_name(true);
    flags.build();
    let mut kept = Vec::new();
    for (index, word) in words.iter().enumerate() {
        match word.split_once('=') {
            Some((flag, _)) if flag_named(&flags, flag).is_some() => kept.push(word),
            None if flag_named(&flags, word).is_some() => {
                kept.extend(words.get(index..index + 2).unwrap_or_default());
            }
            _ => {}
        }
    }
    let connection = Connection::from_arg_matches(&flags.try_get_matches_from(kept).ok()?).ok()?;
    Cluster::connect(&connection).await.ok()
}
