//! `doctor`. A check that cannot be made is a finding, and does not stop the others.

mod gpus;
mod scheduler;
mod services;

use anyhow::{Result, ensure};
use console::Style;
use serde::Serialize;

use crate::cluster::Cluster;
use crate::flags::Output;
use crate::output::{self, Text, wrapped};
use crate::text::counted;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    output: Output,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Level {
    Ok,
    Warning,
    Fault,
}

#[derive(Debug, Serialize)]
struct Finding {
    level: Level,
    check: &'static str,
    /// Unless all is well, the cause and then the mend.
    message: String,
}

#[derive(Default)]
struct Report(Vec<Finding>);

impl Report {
    /// Adds a check's troubles, or `if_well` if it has none.
    fn add(&mut self, check: &'static str, if_well: &str, troubles: Result<Vec<(Level, String)>>) {
        let mut findings = troubles
            .unwrap_or_else(|error| vec![(Level::Fault, format!("Cannot be checked: {error:#}"))]);
        if findings.is_empty() {
            findings.push((Level::Ok, if_well.into()));
        }
        self.0.extend(findings.into_iter().map(|(level, message)| Finding {
            level,
            check,
            message,
        }));
    }
}

pub async fn run(cluster: &Cluster, args: Args) -> Result<()> {
    let mut report = Report::default();
    services::check(cluster, &mut report).await?;
    scheduler::check(cluster, &mut report).await;
    gpus::check(cluster, &mut report).await;
    if args.output.is_structured() {
        args.output.print(&report.0)?;
    } else {
        for finding in &report.0 {
            let (word, style) = match finding.level {
                Level::Ok => ("ok", Style::new().green()),
                Level::Warning => ("warn", Style::new().yellow()),
                Level::Fault => ("FAULT", Style::new().red().bold()),
            };
            let lead =
                Text::from(format!("{word:7}")).styled(style).then(format!("{:14}", finding.check));
            output::lines(wrapped(lead, format!("{}.", finding.message), output::size().1));
        }
    }
    let faults = report.0.iter().filter(|finding| finding.level == Level::Fault).count();
    ensure!(faults == 0, "{} found", counted(faults, "fault"));
    Ok(())
}
