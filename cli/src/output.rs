//! All that reaches the terminal passes here, so that text from the cluster cannot steer it.
//!
//! A closed pipe ends the output and not the command, which may be halfway through its writes.

use std::fmt::Display;
use std::io::{self, BufRead, IsTerminal, Write};
use std::sync::OnceLock;

use anyhow::{Result, bail};
use console::{Style, Term, measure_text_width};
use gpuclaim_service::printable;
use serde::Serialize;

static FAILURE: OnceLock<io::ErrorKind> = OnceLock::new();

/// One line, or a part of one, that is safe to print.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Text(String);

impl<T: Display> From<T> for Text {
    fn from(text: T) -> Self {
        Self(printable(&text.to_string()).into_owned())
    }
}

impl Text {
    /// The style applies only on a terminal, and not with `NO_COLOR`.
    pub fn styled(self, style: Style) -> Self {
        if self.0.is_empty() { self } else { Self(style.apply_to(self.0).to_string()) }
    }

    pub fn then(self, more: impl Into<Self>) -> Self {
        Self(self.0 + &more.into().0)
    }

    pub fn width(&self) -> usize {
        measure_text_width(&self.0)
    }

    pub fn cut(self, width: usize) -> Self {
        Self(console::truncate_str(&self.0, width, "...").into_owned())
    }

    #[cfg(test)]
    pub fn plain(&self) -> String {
        console::strip_ansi_codes(&self.0).into_owned()
    }
}

fn write(text: &str) {
    if FAILURE.get().is_none() {
        let mut stdout = io::stdout().lock();
        if let Err(error) = stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
            FAILURE.get_or_init(|| error.kind());
        }
    }
}

pub fn line(text: impl Into<Text>) {
    write(&(text.into().0 + "\n"));
}

pub fn lines(lines: impl IntoIterator<Item = Text>) {
    write(&lines.into_iter().map(|line| line.0 + "\n").collect::<String>());
}

/// In place of what the terminal shows.
pub fn screen(lines: &[Text]) {
    write(&lines.iter().fold("\x1b[H\x1b[J".to_owned(), |all, line| all + &line.0 + "\n"));
}

/// To standard error.
pub fn aside(text: impl Display) {
    let _ = writeln!(io::stderr(), "{}", Text::from(text).0);
}

pub fn json(value: &impl Serialize) -> Result<()> {
    lines(serde_json::to_string_pretty(value)?.lines().map(Text::from));
    Ok(())
}

pub fn yaml(value: &impl Serialize) -> Result<()> {
    // As JSON values, keys are sorted as kubectl sorts them.
    let text = serde_saphyr::to_string(&serde_json::to_value(value)?)?;
    // An escape outside quotes would change the value, so only a terminal gets those.
    if is_terminal() {
        lines(text.lines().map(Text::from))
    } else {
        write(&text)
    }
    Ok(())
}

pub fn is_terminal() -> bool {
    io::stdout().is_terminal()
}

pub fn is_closed() -> bool {
    FAILURE.get().is_some()
}

/// Whether all was written, or else unwanted.
pub fn finish() -> Result<()> {
    match FAILURE.get() {
        None | Some(io::ErrorKind::BrokenPipe) => Ok(()),
        Some(failure) => bail!("cannot write the output: {failure}"),
    }
}

/// Rows and columns.
pub fn size() -> (usize, usize) {
    let (rows, columns) = Term::stdout().size_checked().unwrap_or((24, 80));
    (rows.into(), usize::from(columns).clamp(40, 120))
}

/// Fails unless the answer is yes.
pub fn confirm(question: &str) -> Result<()> {
    let _ = write!(io::stderr(), "{} [y/N] ", Text::from(question).0);
    let answer = io::stdin().lock().lines().next().and_then(Result::ok);
    if answer.is_none() || !io::stdin().is_terminal() {
        aside("");
    }
    match answer.map(|answer| answer.trim().to_ascii_lowercase()).as_deref() {
        Some("y" | "yes") => Ok(()),
        Some(_) => bail!("cancelled"),
        None => bail!("there was no answer. Pass --yes to go on without the question"),
    }
}

/// Columns as kubectl sets them.
pub struct Table(Vec<Vec<Text>>);

impl Table {
    pub fn new<'a>(header: impl IntoIterator<Item = &'a str>) -> Self {
        Self(vec![header.into_iter().map(Text::from).collect()])
    }

    pub fn row(&mut self, cells: impl IntoIterator<Item = Text>) {
        self.0.push(cells.into_iter().collect());
    }

    pub fn without(mut self, titles: &[&str]) -> Self {
        let is_kept: Vec<_> = self.0[0].iter().map(|it| !titles.contains(&&*it.0)).collect();
        for row in &mut self.0 {
            let mut is_kept = is_kept.iter();
            row.retain(|_| is_kept.next() == Some(&true));
        }
        self
    }

    pub fn lines(&self) -> Vec<Text> {
        let width = |column| self.0.iter().filter_map(|row| row.get(column)).map(Text::width).max();
        let widths: Vec<_> = (0..).map_while(width).collect();
        let pad = |(cell, width): (&Text, &usize)| {
            format!("{}{}", cell.0, " ".repeat(width - cell.width() + 2))
        };
        let join = |row: &Vec<Text>| row.iter().zip(&widths).map(pad).collect::<String>();
        self.0.iter().map(|row| Text(join(row).trim_end().into())).collect()
    }

    pub fn print(&self) {
        lines(self.lines());
    }
}

/// A row of a [`Table`], from values of any types.
#[macro_export]
macro_rules! cells {
    ($($cell:expr),* $(,)?) => { [$($crate::output::Text::from($cell)),*] };
}

/// Breaks `text` at spaces. The first line starts with `lead`, and the others are indented as far.
pub fn wrapped(lead: impl Into<Text>, text: impl Display, width: usize) -> Vec<Text> {
    let mut line: Text = lead.into();
    let (indent, mut lines) = (line.width(), Vec::new());
    for word in text.to_string().split_whitespace().map(Text::from) {
        if line.width() > indent && line.width() + 1 + word.width() > width {
            lines.push(std::mem::replace(&mut line, " ".repeat(indent).into()));
        }
        let gap = if line.width() > indent { " " } else { "" };
        line = line.then(gap).then(word);
    }
    lines.push(line);
    lines
}

pub fn paragraph(text: impl Display) {
    lines(wrapped("", text, size().1));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_from_the_cluster_stays_text() {
        let hostile = "a\x1b[2J\u{9b}\u{202e}\rb";
        let mut table = Table::new(["NAME", "N"]);
        table.row(cells![hostile, 1]);
        let all = [table.lines(), wrapped("", hostile, 80)].concat();
        assert!(all.iter().all(|line| line.0.chars().all(|c| c == ' ' || c.is_ascii_graphic())));
        assert_eq!(all[1].0, r"a\u001b[2J\u009b\u202e\u000db  1");
    }

    #[test]
    fn columns_line_up_by_what_is_seen() {
        let mut table = Table::new(["A", "B", "C"]);
        let red = Style::new().red().force_styling(true);
        table.row(cells!["日本", "-", 1]);
        table.row(cells![Text::from("x").styled(red), "-", 2]);
        let lines: Vec<_> = table.without(&["B"]).lines().iter().map(Text::plain).collect();
        assert_eq!(lines, ["A     C", "日本  1", "x     2"]);
    }

    #[test]
    fn a_paragraph_hangs_from_its_lead() {
        let lines: Vec<_> = wrapped("ok: ", "aa bb cc\ndd", 9).iter().map(Text::plain).collect();
        assert_eq!(lines, ["ok: aa bb", "    cc dd"]);
    }
}
