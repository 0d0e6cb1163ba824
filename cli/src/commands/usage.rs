//! `usage`.

use anyhow::{Result, ensure};
use clap::ValueEnum;
use gpuclaim_model::usage::{Month, Period, day_of};
use jiff::civil::Date;

use crate::cluster::Cluster;
use crate::flags::Scope;
use crate::install;
use crate::output::{self, Table, Text};
use crate::text::or_dash;
use crate::usage::{By, Records, Sums, amounts, names};

#[derive(clap::Args)]
pub struct Args {
    /// A UTC month, such as 2030-01 [default: this one]
    #[arg(long, conflicts_with_all = ["from", "to"])]
    month: Option<Month>,
    /// The first UTC day, such as 2030-01-15 [default: the first of the month of --to]
    #[arg(long, value_name = "DAY", value_parser = day)]
    from: Option<Date>,
    /// The last UTC day, which counts too [default: today]
    #[arg(long, value_name = "DAY", value_parser = day)]
    to: Option<Date>,
    /// What to add up by, with commas between [default: class,claim; with -A: namespace,class]
    #[arg(long, value_name = "KEYS", value_delimiter = ',')]
    by: Vec<By>,
    #[command(flatten)]
    scope: Scope,
    /// The form of the output. These have seconds, and the table has hours
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Csv,
    Json,
    Yaml,
}

/// The parser would also take a time, and drop it.
fn day(text: &str) -> Result<Date, &'static str> {
    text.parse()
        .ok()
        .filter(|day: &Date| day.to_string() == text)
        .ok_or("write a day such as 2030-01-15")
}

impl Args {
    fn period(&self, today: Date) -> Result<Period> {
        if self.from.or(self.to).is_none() {
            return Ok(self.month.unwrap_or(Month::of(today)).into());
        }
        let last = self.to.unwrap_or(today);
        let first = self.from.unwrap_or(last.first_of_month());
        ensure!(
            first <= last,
            "--from {first} is after the last day, {last}. Give an earlier --from or a later --to"
        );
        Ok(Period { first, last })
    }

    fn by(&self) -> Result<&[By]> {
        for (index, by) in self.by.iter().enumerate() {
            ensure!(
                !self.by[..index].contains(by),
                "--by has {} twice. Give each key once",
                by.name()
            );
        }
        Ok(match &self.by[..] {
            [] if self.scope.all_namespaces => &[By::Namespace, By::Class],
            [] => &[By::Class, By::Claim],
            by => by,
        })
    }
}

pub async fn run(cluster: &Cluster, args: Args) -> Result<()> {
    let (period, by) = (args.period(day_of(cluster.now()))?, args.by()?);
    let namespace = args.scope.namespace(&cluster.namespace);
    let sums = Records::read(cluster, namespace, period).await?.sums(cluster, by);
    sums.warnings.iter().for_each(|warning| output::aside(format!("Warning: {warning}")));
    // A user who may not read the Lease gets no warning.
    if let Ok(Some(home)) = install::home(cluster).await
        && let Ok(None) = install::leader(cluster, &home).await
    {
        output::aside(
            "Warning: no controller leads, so this takes it that nothing has changed since one did",
        );
    }
    let place = if namespace.is_empty() { "any namespace" } else { namespace };
    let Period { first, last } = period;
    match args.output {
        Some(Format::Csv) => output::lines(sums.csv()?.lines().map(Text::from)),
        Some(Format::Json) => output::json(&sums)?,
        Some(Format::Yaml) => output::yaml(&sums)?,
        None if sums.rows.is_empty() => {
            output::aside(format!("No usage is stored for {place} from {first} to {last}."))
        }
        None => {
            output::aside(format!("Unit-hours from {first} to {last}, UTC:"));
            table(&sums).print();
        }
    }
    Ok(())
}

fn table(sums: &Sums) -> Table {
    let keys = Vec::from_iter(sums.by.iter().map(|it| it.name().to_ascii_uppercase()));
    let mut table =
        Table::new(keys.iter().map(String::as_str).chain(["HELD", "IN-USE", "LENT", "BORROWED"]));
    let hours = |seconds: u64| match seconds {
        0 => "0".into(),
        1..18 => "<0.01".into(),
        _ => format!("{:.2}", seconds as f64 / 3600.0),
    };
    for row in &sums.rows {
        table.row(names(row).map(or_dash).chain(amounts(row).map(hours)).map(Text::from));
    }
    table
}
