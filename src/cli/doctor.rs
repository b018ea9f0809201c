//! The `doctor` command. It prints the findings of [`crate::admin::doctor`], and the worst one sets the exit code.

use std::process::ExitCode;

use super::kube_flags::Scope;
use super::output::{self, Format, print_as, say};
use crate::admin::doctor::{self, Finding, Status};

/// The exit code when there are warnings, but no check failed.
const WARNINGS_ONLY: u8 = 4;

#[derive(clap::Args)]
#[command(after_help = "Exit codes: 0 every check passed, 1 a check failed or could not run, 4 only warnings.")]
pub struct Options {
    /// Print the findings in this format instead of as a table
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
}

pub async fn run(options: Options, scope: Scope) -> anyhow::Result<ExitCode> {
    let findings = doctor::examine(&scope.client, scope.namespace.as_deref()).await?;

    match options.output {
        Some(format) => print_as(format, &findings)?,
        None => print_table(&findings)?,
    }

    let worst = findings.iter().map(|finding| finding.status).max();
    Ok(match worst {
        None | Some(Status::Ok) => ExitCode::SUCCESS,
        Some(Status::Warning) => ExitCode::from(WARNINGS_ONLY),
        Some(Status::Unknown | Status::Failed) => ExitCode::FAILURE,
    })
}

fn print_table(findings: &[Finding]) -> anyhow::Result<()> {
    let mut rows = Vec::new();
    for finding in findings {
        let status = format!("{:?}", finding.status).to_uppercase();
        rows.push(vec![status, finding.check.into(), finding.message.clone()]);

        if let Some(remediation) = &finding.remediation {
            rows.push(vec![String::new(), String::new(), format!("Suggested fix: {remediation}")]);
        }
    }

    for line in output::table(&rows)? {
        say(&line);
    }
    Ok(())
}
