//! `kubectl gpu usage` for one month of a year's records, which the model's benchmark `year` has left in the work folder.

use std::fs;
use std::time::Instant;

use anyhow::{Result, ensure};
use gpuclaim_e2e::client::Client;
use gpuclaim_e2e::kinds::USAGE;
use gpuclaim_e2e::object::Object;
use serde_json::Value;
use tokio::process::Command;

use crate::Options;
use crate::row::Row;

const MONTH: &str = "2025-07";

pub async fn measure(options: &Options) -> Result<Vec<Row>> {
    let records = fs::read_to_string(options.place.work_dir.join("year.jsonl"))?;
    let local = options.place.local("bench");
    let work = async {
        local.xtask(&["up", "--no-simulator", "--set=agent.enabled=false"]).await?;
        // It would delete the oldest records.
        local.stop("controller").await?;
        let admin = Client::from_kubeconfig(&local.path("kubeconfig")).await?;
        let (path, mut owed) = (USAGE.path(""), 0);
        for record in records.lines() {
            let record: Value = serde_json::from_str(record)?;
            owed += if record.text("/spec/month") == MONTH { held_in(&record) } else { 0 };
            admin.post(&path, &record).await?;
        }
        let mut rows = Vec::new();
        for by in ["namespace,class", "namespace,class,claim,day"] {
            let mut times = Vec::new();
            for _ in 0..options.runs {
                let mut usage = Command::new(options.binaries.join("kubectl-gpu"));
                usage
                    .args(["usage", "-A", "--month", MONTH, "--by", by, "-o", "json"])
                    .env("KUBECONFIG", local.path("kubeconfig"));
                let (started, output) = (Instant::now(), usage.output().await?);
                times.push(started.elapsed().as_secs_f64());
                let printed: Vec<Value> = serde_json::from_slice(&output.stdout)?;
                let billed: u64 =
                    printed.iter().filter_map(|row| row["heldSeconds"].as_u64()).sum();
                ensure!(
                    billed == owed,
                    "it bills {billed} unit-seconds, and the records have {owed}"
                );
            }
            eprintln!("usage by {by}: {times:.2?} s");
            rows.push(
                Row::alone(&format!("usage -A for one month of that year, by {by}"), "s", times)
                    .at_most(2.0),
            );
        }
        Ok(rows)
    };
    local.ended_after(work).await
}

fn held_in(record: &Value) -> u64 {
    let entries =
        record.items("/spec/lines").iter().flat_map(|line| line.text("").split(' ').skip(3));
    entries.filter_map(|entry| entry.split(['=', ',']).nth(1)?.parse::<u64>().ok()).sum()
}
