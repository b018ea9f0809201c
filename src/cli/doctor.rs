//! `doctor`.

use std::process::ExitCode;

use kube::Client;

use super::output::{self, Format, print_as, say};
use crate::install::doctor::{self, Status};

/// Nothing has failed, but something deserves a look.
const WARNED: u8 = 4;

#[derive(clap::Args)]
#[command(after_help = "Exit codes: 0 all is well, 1 a check failed or could not be made, 4 only warnings.")]
pub struct Options {
    /// Print a list of findings in place of the table
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
}

pub async fn run(options: Options, client: Client) -> anyhow::Result<ExitCode> {
    let findings = doctor::examine(&client).await?;
    if let Some(format) = options.output {
        print_as(format, &findings)?;
    } else {
        let mut rows = Vec::new();
        for finding in &findings {
            rows.push(vec![
                format!("{:?}", finding.status).to_uppercase(),
                finding.check.into(),
                finding.message.clone(),
            ]);
            rows.extend(
                (!finding.cure.is_empty())
                    .then(|| vec![String::new(), String::new(), format!("Cure: {}", finding.cure)]),
            );
        }
        output::table(&rows)?.iter().for_each(|line| say(line));
    }
    Ok(match findings.iter().map(|finding| finding.status).max() {
        None | Some(Status::Ok) => ExitCode::SUCCESS,
        Some(Status::Warning) => WARNED.into(),
        Some(Status::Unknown | Status::Failed) => ExitCode::FAILURE,
    })
}
