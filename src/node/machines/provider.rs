//! Asks whoever knows whether a Node's machine exists.

use super::ec2::Ec2;
use super::inventory::Inventory;
use super::report::LOOKUPS;
use crate::cluster::NodeFacts;

/// Of several machines with one name, the liveliest comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Machine {
    Running,
    Stopped,
    /// The provider said so in as many words.
    Gone,
}

#[derive(Clone, Copy)]
pub enum Key<'a> {
    Id(&'a str),
    Name(&'a str),
}

pub enum Provider {
    Ec2(Ec2),
    Inventory(Inventory),
}

impl Provider {
    /// Whether this provider is the one to ask about the node.
    pub fn answers_for(&self, node: &NodeFacts) -> bool {
        match (self, &node.provider_id) {
            (_, None) => !node.edge,
            (Self::Ec2(ec2), Some(id)) => ec2.instance(id).is_some(),
            (Self::Inventory(inventory), Some(id)) => id.starts_with(&inventory.prefix),
        }
    }

    pub async fn ask(&self, key: Key<'_>) -> Result<Machine, String> {
        let answer = match self {
            Self::Ec2(ec2) => ec2.ask(key).await,
            Self::Inventory(inventory) => inventory.ask(key).await,
        };
        let by = if matches!(key, Key::Id(_)) { "providerID" } else { "name" };
        let result = answer.as_ref().map_or("error".into(), |machine| format!("{machine:?}").to_lowercase());
        LOOKUPS.with_label_values(&[by, &result]).inc();
        answer.map_err(|error| format!("by {by}: {error:#}"))
    }

    /// By `providerID`; and if that fails or there is none, by name. An error tells of both.
    pub async fn look_up(&self, node: &NodeFacts) -> Result<Machine, String> {
        let by_id = match &node.provider_id {
            Some(id) => self.ask(Key::Id(id)).await,
            None => Err("it has no providerID".into()),
        };
        let Err(first) = by_id else { return by_id };
        self.ask(Key::Name(node.name.as_str())).await.map_err(|second| format!("{first}; {second}"))
    }
}
