//! Writes a command's output to a terminal or a pipe.
//!
//! Results go to standard output, and warnings and prompts to standard error. Some messages originate on edge nodes,
//! which must not be able to send escape sequences to the operator's terminal. So lines, table cells and progress
//! messages have their control characters replaced.

use std::io::{ErrorKind, IsTerminal, Write};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use serde::Serialize;

use crate::k8s::to_yaml;
use crate::parse;

/// The exit code that a shell reports for a process that SIGPIPE ended.
const BROKEN_PIPE: i32 = 141;
/// The number of spaces between a table's columns, as in kubectl.
const COLUMN_GAP: usize = 3;
/// How often a progress bar is redrawn, so that its clock runs while nothing else changes.
const REDRAW_INTERVAL: Duration = Duration::from_millis(500);

/// The values of `--output`.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Json,
    Yaml,
}

/// The values of `--output` for a command whose table has further columns.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Output {
    Wide,
    Json,
    Yaml,
}

impl Output {
    /// `None` for the wide table.
    pub fn format(self) -> Option<Format> {
        match self {
            Self::Wide => None,
            Self::Json => Some(Format::Json),
            Self::Yaml => Some(Format::Yaml),
        }
    }
}

/// Writes `text` to standard output unchanged, and exits if that fails.
///
/// A closed pipe, as with `| head`, is no error, so it ends the program without a message.
pub fn print(text: &str) {
    let mut stdout = std::io::stdout();
    let written = stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush());
    match written {
        Ok(()) => {}
        Err(error) if error.kind() == ErrorKind::BrokenPipe => std::process::exit(BROKEN_PIPE),
        Err(error) => {
            eprintln!("error: cannot write the output: {error}");
            std::process::exit(1);
        }
    }
}

/// Replaces control characters with spaces.
fn sanitize(text: &str) -> String {
    text.replace(char::is_control, " ")
}

/// Writes one line of the result to standard output.
pub fn say(line: &str) {
    print(&(sanitize(line) + "\n"));
}

/// Writes one line that is not part of the result to standard error.
///
/// Unlike [`say`] it never exits, so it is safe to call halfway through a change to the cluster.
pub fn note(line: &str) {
    let _ = writeln!(std::io::stderr(), "{}", sanitize(line));
}

/// Asks a yes-or-no question, and fails unless the answer is yes.
///
/// `proceed_if_unattended` is the answer to assume when standard input is not a terminal and is empty.
pub fn confirm(question: &str, proceed_if_unattended: bool) -> anyhow::Result<()> {
    eprint!("{question} [y/N] ");
    let mut answer = String::new();
    let bytes_read = std::io::stdin().read_line(&mut answer)?;
    let is_terminal = std::io::stdin().is_terminal();

    let is_unattended = bytes_read == 0 && !is_terminal;
    if is_unattended && proceed_if_unattended {
        eprintln!("going on, since there is no terminal and no answer");
        return Ok(());
    }
    if !is_terminal {
        // No terminal has echoed a newline after the prompt.
        eprintln!();
    }

    let is_yes = matches!(parse::normalize(&answer).as_str(), "y" | "yes");
    anyhow::ensure!(is_yes, "nothing was changed; answer y, or pass --yes");
    Ok(())
}

/// Prints `value` as one JSON or YAML document.
pub fn print_as(format: Format, value: &impl Serialize) -> anyhow::Result<()> {
    let document = match format {
        Format::Json => serde_json::to_string_pretty(value)? + "\n",
        Format::Yaml => format!("---\n{}", to_yaml(value)?),
    };
    print(&document);
    Ok(())
}

/// Formats each row as one line, with the columns aligned.
pub fn table(rows: &[Vec<String>]) -> anyhow::Result<Vec<String>> {
    let mut writer = tabwriter::TabWriter::new(Vec::new()).padding(COLUMN_GAP);
    for row in rows {
        let cells: Vec<_> = row.iter().map(|cell| sanitize(cell)).collect();
        writeln!(writer, "{}", cells.join("\t"))?;
    }

    let aligned = String::from_utf8(writer.into_inner()?)?;
    Ok(aligned.lines().map(|line| line.trim_end().to_owned()).collect())
}

/// Reports progress on a number of items: as a bar on a terminal, and otherwise as one line for each update.
pub struct Progress {
    bar: Option<ProgressBar>,
}

impl Progress {
    /// Never draws a bar.
    pub fn as_lines() -> Self {
        Self { bar: None }
    }

    pub fn new(total: usize) -> anyhow::Result<Self> {
        if !std::io::stdout().is_terminal() {
            return Ok(Self::as_lines());
        }

        let style = ProgressStyle::with_template("{bar:30} {pos}/{len} {elapsed} {wide_msg}")?;
        let bar = ProgressBar::with_draw_target(Some(total as u64), ProgressDrawTarget::stdout()).with_style(style);
        // A terminal that cannot draw a bar would show none of its messages either.
        if bar.is_hidden() {
            return Ok(Self::as_lines());
        }

        bar.enable_steady_tick(REDRAW_INTERVAL);
        Ok(Self { bar: Some(bar) })
    }

    /// Shows a status message, which the next one replaces.
    pub fn set_status(&self, line: &str) {
        match &self.bar {
            Some(bar) => bar.set_message(sanitize(line)),
            None => say(line),
        }
    }

    /// Counts one item as finished, and prints its result.
    pub fn finish_item(&self, line: &str) {
        match &self.bar {
            Some(bar) => {
                bar.println(sanitize(line));
                bar.set_message("");
                bar.inc(1);
            }
            None => say(line),
        }
    }
}

impl Drop for Progress {
    /// Leaves the bar on the screen at its last position.
    fn drop(&mut self) {
        if let Some(bar) = &self.bar {
            bar.abandon();
        }
    }
}
