//! `nodes`.

use kube::Client;
use serde::Deserialize;

use super::fleet::explain;
use super::output::{self, Format, note, print_as, say};
use crate::keys;
use crate::tunnel::Session;

#[derive(clap::Args)]
pub struct Options {
    /// Print a SessionList in place of the table
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
}

pub async fn run(options: Options, client: Client) -> anyhow::Result<()> {
    let list = Session::fetch(&client).await.map_err(explain)?;
    if let Some(format) = options.output {
        return print_as(format, &list);
    }
    let sessions = Vec::<Session>::deserialize(&list["items"])?;
    if sessions.is_empty() {
        note(&format!("No node has the label {}=true.", keys::node::EDGE));
        return Ok(());
    }
    let header = Session::COLUMNS.map(|name| name.to_uppercase().replace(' ', "-"));
    let rows: Vec<_> = [header].into_iter().chain(sessions.iter().map(Session::cells)).map(Vec::from).collect();
    output::table(&rows)?.iter().for_each(|line| say(line));
    Ok(())
}
