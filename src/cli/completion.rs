//! Completion, for shells and for kubectl's plugins.

use std::process::ExitCode;

use anyhow::Context;
use clap_complete::CompleteEnv;
use clap_complete::env::Shells;

use super::output::{print, say};

/// The variable by which the script calls back for candidates.
const VARIABLE: &str = "HOLDFAST_COMPLETE";

#[derive(clap::Args)]
#[command(after_help = "For `kubectl holdfast`, link this program into PATH as kubectl_complete-holdfast.")]
pub struct Options {
    #[arg(value_parser = ["bash", "zsh", "fish", "elvish", "powershell"])]
    shell: String,
}

pub fn print_script(options: &Options) -> anyhow::Result<()> {
    let (shells, mut script) = (Shells::builtins(), Vec::new());
    shells.completer(&options.shell).context("unknown shell")?.write_registration(
        VARIABLE,
        "holdfast",
        "holdfast",
        "holdfast",
        &mut script,
    )?;
    print(&String::from_utf8(script)?);
    Ok(())
}

/// Exits if a shell's script is calling.
pub fn answer_shell(command: fn() -> clap::Command) {
    CompleteEnv::with_factory(command).var(VARIABLE).complete();
}

/// kubectl passes the words after the plugin's name, the unfinished one last.
pub fn for_kubectl(mut command: clap::Command) -> ExitCode {
    let mut words: Vec<_> = std::env::args_os().collect();
    if words.len() == 1 {
        words.push("".into());
    }
    let last = words.len() - 1;
    for candidate in clap_complete::engine::complete(&mut command, words, last, None).unwrap_or_default() {
        say(&candidate.get_value().to_string_lossy());
    }
    // Cobra's code for "offer no file names".
    say(":4");
    ExitCode::SUCCESS
}
