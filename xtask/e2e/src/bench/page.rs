//! How long the page takes to draw the map of 5,000 nodes. It also leaves a screenshot of each view, to be looked at.

use std::fs;

use anyhow::{Context, Result};
use gpuclaim_e2e::browser::{Browser, Page};

use crate::generator::Generator;
use crate::population::{Guests, Population};
use crate::row::Row;
use crate::{Options, service};

const NODES: usize = 5_000;
/// Each with something that is there once it has been drawn.
const VIEWS: [(&str, &str); 5] = [
    ("fleet", "aside table"),
    ("claims", "article"),
    ("queue", ".queue"),
    ("budgets", ".tree"),
    ("usage", ".chart"),
];

pub async fn measure(options: &Options) -> Result<Vec<Row>> {
    let generator = Generator::start(Population::new(NODES, Guests::Vms)?.mixed()).await?;
    let page = Page::serve(
        &options.binaries.join("kubectl-gpu"),
        &service::kubeconfig(options, &generator)?,
        &[],
    )
    .await?;
    let browser = Browser::start(&options.place.work_dir.join("browser")).await?;
    browser.pretend(1280, "light").await?;
    let mut times = Vec::new();
    for _ in 0..options.runs {
        browser.open(&format!("{}#budgets", page.url)).await?;
        browser.value("location.reload()").await?;
        browser.value(&drawn(".tree")).await?;
        // The watch for the map begins before the map is asked for.
        let painted = drawn(&format!(".map button:nth-child({NODES})"));
        let arrived = "performance.getEntriesByType('resource').find(it => it.name.endsWith('view=fleet')).responseEnd";
        let time = browser
            .value(&format!("(location.hash = 'fleet', {painted}.then(time => time - {arrived}))"))
            .await?;
        times.push(time.as_f64().context("that is no time")? / 1e3);
    }
    let folder = options.binaries.with_file_name("screenshots");
    fs::create_dir_all(&folder)?;
    for (view, sign) in VIEWS {
        browser.value(&format!("(location.hash = '{view}', {})", drawn(sign))).await?;
        for (width, scheme) in [(1280, "light"), (400, "dark")] {
            browser.pretend(width, scheme).await?;
            browser.screenshot(&folder.join(format!("{view}-{width}.png"))).await?;
        }
    }
    eprintln!("the map: {times:.2?} s; screenshots are in {}", folder.display());
    Ok(vec![
        Row::alone("The map of 5,000 nodes, from its data to its first frame", "s", times)
            .at_most(2.0),
    ])
}

/// A promise of the time just after the first frame with such an element.
fn drawn(selector: &str) -> String {
    format!(
        "new Promise(resolve => requestAnimationFrame(function look() {{
            if (document.querySelector('{selector}')) setTimeout(() => resolve(performance.now()));
            else requestAnimationFrame(look);
        }}))"
    )
}
