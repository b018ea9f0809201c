//! Puts the `holdfast` command on an edge node, or removes it.
//!
//! A node works without it. So a failure, as on a host whose `/usr` is read-only, is only mentioned.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::node_job::{JobRunner, NodeJob, NodeJobError};
use super::record;
use crate::edge::node_setup::DEFAULT_COMMAND_DIRECTORY;

/// The part of a node's record that concerns the command.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct InstalledCommand {
    /// Empty if the operator wants no command on this node.
    pub directory: String,
    /// The image that it was copied from.
    pub image: String,
}

impl InstalledCommand {
    /// The value of `--command-dir`, or else that of the node's previous conversion, or else the default.
    pub fn wanted(flag: Option<&str>, previous: Option<&Self>, image: &str) -> Self {
        let directory =
            flag.or(previous.map(|previous| previous.directory.as_str())).unwrap_or(DEFAULT_COMMAND_DIRECTORY);
        Self { directory: directory.into(), image: if directory.is_empty() { "" } else { image }.into() }
    }

    pub fn path(&self) -> Option<PathBuf> {
        (!self.directory.is_empty()).then(|| Path::new(&self.directory).join("holdfast"))
    }
}

#[derive(Debug, PartialEq)]
pub struct CommandStep {
    pub previous: Option<InstalledCommand>,
    pub wanted: Option<InstalledCommand>,
}

impl CommandStep {
    pub fn describe(&self) -> String {
        match self.wanted.as_ref().and_then(InstalledCommand::path) {
            Some(path) => format!("install {}", path.display()),
            None => "leave it without the holdfast command".into(),
        }
    }

    /// Returns a remark to append to the node's outcome, which is empty if all went well.
    pub async fn run(&self, jobs: &JobRunner<'_>, node: &str) -> String {
        match self.apply(jobs, node).await {
            Ok(()) => String::new(),
            Err(cause) if self.wanted.is_some() => {
                format!("; the holdfast command was not installed: {cause}; name another --command-dir, or '' for none")
            }
            Err(cause) => format!("; the holdfast command was not removed: {cause}"),
        }
    }

    async fn apply(&self, jobs: &JobRunner<'_>, node: &str) -> Result<(), NodeJobError> {
        let [previous, wanted] = [&self.previous, &self.wanted].map(|command| {
            command.as_ref().map(|command| command.directory.as_str()).filter(|directory| !directory.is_empty())
        });

        if let Some(directory) = previous.filter(|_| previous != wanted) {
            jobs.run(node, NodeJob::RemoveCommand(directory)).await?;
        }
        if let Some(directory) = wanted {
            jobs.run(node, NodeJob::InstallCommand(directory)).await?;
        }

        let store = |_: &_, record: &mut record::Record| {
            record.command.clone_from(&self.wanted);
            Vec::new()
        };
        Ok(record::update(jobs.client, node, store).await?)
    }
}
