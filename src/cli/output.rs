//! Writing to a terminal or a pipe.

use std::io::{IsTerminal, Write};

use serde::Serialize;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Json,
    Yaml,
}

/// Ends the program quietly when the reader has gone, as with `| head`.
pub fn print(text: &str) {
    let mut out = std::io::stdout();
    if let Err(error) = out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        let gone = error.kind() == std::io::ErrorKind::BrokenPipe;
        if !gone {
            eprintln!("error: cannot write the output: {error}");
        }
        std::process::exit(if gone { 141 } else { 1 });
    }
}

/// Messages can come from an edge node, which must not be able to steer the operator's terminal.
pub fn plain(text: &str) -> String {
    text.replace(char::is_control, " ")
}

pub fn say(line: &str) {
    print(&(plain(line) + "\n"));
}

/// Says something that is no part of the result. It never ends the program, which may be in mid-change.
pub fn note(line: &str) {
    let _ = writeln!(std::io::stderr(), "{}", plain(line));
}

/// Fails unless the answer is yes. `unattended` is the answer of a script that gives none.
pub fn confirm(question: &str, unattended: bool) -> anyhow::Result<()> {
    eprint!("{question} [y/N] ");
    let mut answer = String::new();
    let is_unattended = std::io::stdin().read_line(&mut answer)? == 0 && !std::io::stdin().is_terminal();
    if is_unattended && unattended {
        eprintln!("going on, since there is no terminal and no answer");
    } else if !std::io::stdin().is_terminal() {
        eprintln!();
    }
    let agreed =
        if is_unattended { unattended } else { matches!(crate::keys::normalize(&answer).as_str(), "y" | "yes") };
    anyhow::ensure!(agreed, "nothing was changed; answer y, or pass --yes");
    Ok(())
}

pub fn print_as(format: Format, value: &impl Serialize) -> anyhow::Result<()> {
    print(&match format {
        Format::Json => serde_json::to_string_pretty(value)? + "\n",
        Format::Yaml => format!("---\n{}", serde_saphyr::to_string(value)?),
    });
    Ok(())
}

/// One line for each row, in aligned columns.
pub fn table(rows: &[Vec<String>]) -> anyhow::Result<Vec<String>> {
    let mut writer = tabwriter::TabWriter::new(Vec::new()).padding(3);
    for row in rows {
        writeln!(writer, "{}", row.iter().map(|cell| plain(cell)).collect::<Vec<_>>().join("\t"))?;
    }
    Ok(String::from_utf8(writer.into_inner()?)?.lines().map(|line| line.trim_end().to_owned()).collect())
}

/// A bar on a terminal, and otherwise a line for each piece of news.
pub struct Progress(Option<indicatif::ProgressBar>);

impl Progress {
    pub fn new(total: usize) -> anyhow::Result<Self> {
        let style = indicatif::ProgressStyle::with_template("{bar:30} {pos}/{len} {elapsed} {wide_msg}")?;
        let bar =
            || indicatif::ProgressBar::with_draw_target(Some(total as u64), indicatif::ProgressDrawTarget::stdout());
        let bar = std::io::stdout().is_terminal().then(|| bar().with_style(style)).filter(|bar| !bar.is_hidden());
        bar.iter().for_each(|bar| bar.enable_steady_tick(std::time::Duration::from_millis(500)));
        Ok(Self(bar))
    }

    /// News that later news replaces.
    pub fn passing(&self, line: &str) {
        match &self.0 {
            Some(bar) => bar.set_message(plain(line)),
            None => say(line),
        }
    }

    /// One of the total has ended.
    pub fn finished(&self, line: &str) {
        match &self.0 {
            Some(bar) => {
                bar.println(plain(line));
                bar.set_message("");
                bar.inc(1);
            }
            None => say(line),
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.0.iter().for_each(indicatif::ProgressBar::abandon);
    }
}
