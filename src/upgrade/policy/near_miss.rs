//! Finds keys that were probably meant for Holdfast, but that it will not read.

use std::sync::LazyLock;

use super::Annotations;
use crate::keys::daemon_set::{ALL, OTA, UPGRADE_STRATEGY};

/// Warnings about a DaemonSet's annotation keys, and about keys that belong among them but stand `elsewhere`.
pub fn misplaced_keys(annotations: &Annotations, elsewhere: &[(&str, &Annotations)]) -> Vec<String> {
    let mut warnings = Vec::new();
    for key in annotations.keys().filter(|key| !ALL.contains(&key.as_str())) {
        if let Some(meant) = meant_by(key) {
            warnings.push(format!("annotation {key} is ignored; did you mean {meant}?"));
        } else if key.starts_with("holdfast.dev/") {
            warnings.push(format!("annotation {key} is ignored: Holdfast reads no such key on a DaemonSet"));
        }
    }
    for (place, keys) in elsewhere {
        for (key, meant) in keys.keys().filter_map(|key| Some((key, meant_by(key)?))) {
            if !annotations.contains_key(meant) {
                warnings.push(format!("{key} is ignored in {place}; put {meant} in the DaemonSet's own annotations"));
            }
        }
    }
    warnings
}

fn bare(name: &str) -> String {
    name.replace(['-', '_', '.'], "")
}

/// How many slips part the two, unless it is more than `most`. Lengths rule out most pairs, at far less cost.
fn slips(a: &str, b: &str, most: usize) -> Option<usize> {
    (a.len().abs_diff(b.len()) <= most).then(|| strsim::damerau_levenshtein(a, b)).filter(|slips| *slips <= most)
}

fn meant_by(key: &str) -> Option<&'static str> {
    static KNOWN: LazyLock<[(&str, String, String); ALL.len()]> = LazyLock::new(|| {
        ALL.map(|known| (known, bare(known.rsplit('/').next().unwrap_or(known)), bare(&known.replace('/', ""))))
    });
    let key = key.to_ascii_lowercase();
    let (prefix, name) = key.rsplit_once('/').unwrap_or(("", &key));
    let ours = prefix.contains("yurt")
        || prefix.contains("holdfast")
        || ["apps.openyurt.io", "holdfast.dev"].iter().any(|known| slips(prefix, known, 2).is_some());
    // Another project's key is its own business, however it is named.
    if !ours && !prefix.is_empty() {
        return None;
    }
    let name = bare(name);
    if ours && name == "strategy" {
        return Some(UPGRADE_STRATEGY);
    }
    let distances = KNOWN.iter().filter_map(|(known, known_name, run_together)| {
        // Short names are too easily somebody else's, with or without a slip.
        let distinctive = known_name.len() >= 12 || (*known == OTA && name.contains("yurt"));
        let most = (ours || distinctive).then_some(if known_name.len() > 5 { 2 } else { 1 })?;
        Some((if name == *run_together { 0 } else { slips(&name, known_name, most)? }, *known))
    });
    distances.min().map(|(_, known)| known)
}
