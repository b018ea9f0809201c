//! Identifiers that are all strings on the wire, and so are easily confused.

use std::fmt;
use std::sync::Arc;

use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize};

macro_rules! identifier {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(Arc<str>);

        impl $name {
            #[allow(dead_code, reason = "not every identifier is passed on as text")]
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl From<&str> for $name {
            fn from(text: &str) -> Self {
                Self(text.into())
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }
    };
}

identifier!(NodeName);
identifier!(Uid);
identifier!(
    /// The hash that names one of a DaemonSet's ControllerRevisions.
    Revision
);

impl Uid {
    pub fn of(meta: &ObjectMeta) -> Self {
        meta.uid.as_deref().unwrap_or_default().into()
    }
}

/// A `resourceVersion`. Within one resource, a later write has a larger one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Version(pub u64);

impl Version {
    pub fn of(meta: &ObjectMeta) -> Self {
        Self::parse(meta.resource_version.as_deref())
    }

    pub fn parse(text: Option<&str>) -> Self {
        Self(text.and_then(|text| text.parse().ok()).unwrap_or(0))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
