//! Finds keys that were probably meant for Holdfast, but that it will not read.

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

fn meant_by(key: &str) -> Option<&'static str> {
    let key = key.to_ascii_lowercase();
    let (prefix, name) = key.rsplit_once('/').unwrap_or(("", &key));
    let ours = prefix.contains("yurt")
        || prefix.contains("holdfast")
        || ["apps.openyurt.io", "holdfast.dev"].iter().any(|known| strsim::damerau_levenshtein(prefix, known) <= 2);
    // Another project's key is its own business, however it is named.
    if !ours && !prefix.is_empty() {
        return None;
    }
    let bare = |name: &str| name.replace(['-', '_', '.'], "");
    let name = bare(name);
    if ours && name == "strategy" {
        return Some(UPGRADE_STRATEGY);
    }
    let distances = ALL.into_iter().filter_map(|known| {
        let (known_prefix, known_name) = known.split_once('/')?;
        let known_name = bare(known_name);
        let distance =
            if name == bare(known_prefix) + &known_name { 0 } else { strsim::damerau_levenshtein(&name, &known_name) };
        // Short names are too easily somebody else's, with or without a slip.
        let distinctive = known_name.len() >= 12 || (known == OTA && name.contains("yurt"));
        let slips = if known_name.len() > 5 { 2 } else { 1 };
        (distance <= slips && (ours || distinctive)).then_some((distance, known))
    });
    distances.min().map(|(_, known)| known)
}
