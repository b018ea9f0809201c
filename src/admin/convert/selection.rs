//! Resolves the flags that select nodes by name or by label.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::Node;
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};

use crate::k8s::describe_error;
use crate::parse;

pub type NodeNames = BTreeSet<String>;

/// The union of some named nodes and the nodes that match a label selector.
#[derive(Clone, Default)]
pub struct NodeSelection {
    /// Each element may hold several names, separated by commas or white space.
    pub names: Option<Vec<String>>,
    pub selector: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum SelectionError {
    #[error("{0}")]
    InvalidName(String),
    #[error("cannot list the nodes that match the selector {selector:?}: {cause}")]
    ListFailed { selector: String, cause: String },
    #[error("the selector {0:?} matches no node")]
    NoMatch(String),
}

impl NodeSelection {
    /// Returns `None` if neither names nor a selector were given. It does not check that named nodes exist.
    pub async fn resolve(&self, client: &Client) -> Result<Option<NodeNames>, SelectionError> {
        if self.names.is_none() && self.selector.is_none() {
            return Ok(None);
        }

        let mut selected = NodeNames::new();
        for list in self.names.iter().flatten() {
            selected.extend(parse::node_names(list).map_err(SelectionError::InvalidName)?);
        }
        if let Some(selector) = &self.selector {
            selected.extend(nodes_matching(client, selector).await?);
        }
        Ok(Some(selected))
    }
}

async fn nodes_matching(client: &Client, selector: &str) -> Result<NodeNames, SelectionError> {
    let nodes = Api::<Node>::all(client.clone())
        .list_metadata(&ListParams::default().labels(selector))
        .await
        .map_err(|error| SelectionError::ListFailed { selector: selector.into(), cause: describe_error(error) })?;

    // To Kubernetes an empty selector matches every node, but here it is more likely an unset shell variable.
    if selector.trim().is_empty() || nodes.items.is_empty() {
        return Err(SelectionError::NoMatch(selector.into()));
    }
    Ok(nodes.iter().map(ResourceExt::name_any).collect())
}

/// The names of the nodes for which `predicate` holds.
pub fn names_where(nodes: &[Node], predicate: impl Fn(&Node) -> bool) -> NodeNames {
    nodes.iter().filter(|node| predicate(node)).map(Node::name_any).collect()
}

pub fn join(names: &NodeNames, separator: &str) -> String {
    names.iter().map(String::as_str).collect::<Vec<_>>().join(separator)
}
