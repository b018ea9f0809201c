//! Any inventory that speaks the small HTTP contract of `docs/machines.md`.

use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use serde::Deserialize;

use super::client::Http;
use super::provider::{Key, Machine};

pub struct Inventory {
    pub http: Http,
    pub url: String,
    /// How the `providerID`s that it answers for start.
    pub prefix: String,
    pub token_file: Option<PathBuf>,
}

#[derive(Deserialize)]
struct Reply {
    state: String,
}

impl Inventory {
    pub async fn ask(&self, key: Key<'_>) -> anyhow::Result<Machine> {
        let (parameter, value) = match key {
            Key::Id(id) => ("providerID", id),
            Key::Name(name) => ("name", name),
        };
        let query = form_urlencoded::Serializer::new(String::new()).append_pair(parameter, value).finish();
        let mut request =
            http::Request::get(format!("{}{}{query}", self.url, if self.url.contains('?') { '&' } else { '?' }));
        if let Some(file) = &self.token_file {
            let token = std::fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))?;
            request = request.header("authorization", format!("Bearer {}", token.trim()));
        }
        let reply = self.http.send(request.header("accept", "application/json").body(Default::default())?).await?;
        // A 404 is what a wrong path or a proxy says too.
        ensure!(reply.status() == 200, "the inventory answered {}", reply.status());
        ensure!(reply.body().trim_ascii().starts_with(b"{"), "the reply is no JSON object");
        let Reply { state } = serde_json::from_slice(reply.body()).context("the reply is unreadable")?;
        Ok(match state.as_str() {
            "running" => Machine::Running,
            "stopped" => Machine::Stopped,
            "gone" => Machine::Gone,
            "unknown" => bail!("the inventory cannot tell"),
            other => bail!("the reply has the unknown state {:?}", format!("{other:.40}")),
        })
    }
}
