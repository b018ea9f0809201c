//! Finds keys that were probably meant for Holdfast, but that it ignores because they are misspelt or misplaced.
//!
//! Kubernetes accepts any annotation, so such a mistake would otherwise go unnoticed. The admission webhook returns
//! these findings as warnings. A key is compared with each known key by edit distance, ignoring case and punctuation.

use std::sync::LazyLock;

use super::Annotations;
use crate::keys::daemon_set::{ALL, OTA, UPGRADE_STRATEGY};
use crate::keys::pod::PIN_REVISION;

/// The prefixes of the keys that Holdfast reads.
const OUR_PREFIXES: [&str; 2] = ["apps.openyurt.io", "holdfast.dev"];
/// How many edits a misspelling may be away from the right spelling.
const MAX_EDITS: usize = 2;
/// A name of at most this length is allowed only one edit.
const SHORT_NAME_LENGTH: usize = 5;
/// A name of at least this length is recognized even without a prefix. A shorter one, such as `paused`, could too
/// easily belong to another tool.
const DISTINCTIVE_NAME_LENGTH: usize = 12;

static KNOWN_KEYS: LazyLock<[KnownKey; ALL.len()]> = LazyLock::new(|| ALL.map(KnownKey::new));
static PIN_LABEL: LazyLock<KnownKey> = LazyLock::new(|| KnownKey::new(PIN_REVISION));

/// Returns a warning for each misspelt key in a DaemonSet's `annotations`, and for each key that belongs there but is
/// `elsewhere`. Each item of `elsewhere` is the name of a place, such as `labels`, and the keys in that place.
pub fn ignored_key_warnings(annotations: &Annotations, elsewhere: &[(&str, &Annotations)]) -> Vec<String> {
    let mut warnings = Vec::new();

    let unknown_keys = annotations.keys().filter(|key| !ALL.contains(&key.as_str()) && !resembles_pin_label(key));
    for key in unknown_keys {
        if let Some(intended) = intended_key(key) {
            warnings.push(format!("annotation {key} is ignored; did you mean {intended}?"));
        } else if key.starts_with("holdfast.dev/") {
            warnings.push(format!("annotation {key} is ignored: Holdfast reads no such key on a DaemonSet"));
        }
    }

    for (place, entries) in elsewhere {
        for key in entries.keys() {
            let Some(intended) = intended_key(key) else { continue };
            if !annotations.contains_key(intended) {
                let fix = format!("put {intended} in the DaemonSet's own annotations");
                warnings.push(format!("{key} is ignored in {place}; {fix}"));
            }
        }
    }
    warnings
}

/// Returns a warning for each key that was probably meant as the label [`PIN_REVISION`], unless the pod template has
/// that label. `places` are all the DaemonSet's labels and annotations, as in [`ignored_key_warnings`].
pub fn ignored_pin_warnings(template_labels: &Annotations, places: &[(&str, &Annotations)]) -> Vec<String> {
    if template_labels.contains_key(PIN_REVISION) {
        return Vec::new();
    }

    let mut warnings = Vec::new();
    for (place, entries) in places {
        for key in entries.keys().filter(|key| resembles_pin_label(key)) {
            warnings.push(format!("{key} is ignored in {place}; put {PIN_REVISION} in the pod template's labels"));
        }
    }
    warnings
}

fn resembles_pin_label(typed: &str) -> bool {
    let typed = typed.to_ascii_lowercase();
    let (prefix, name) = typed.rsplit_once('/').unwrap_or(("", &typed));
    let may_be_ours = prefix.is_empty() || resembles_our_prefix(prefix);
    may_be_ours && PIN_LABEL.distance_from(&without_punctuation(name)).is_some()
}

/// The known key that is closest to `typed`, if any is close enough.
fn intended_key(typed: &str) -> Option<&'static str> {
    let typed = typed.to_ascii_lowercase();
    let (prefix, name) = typed.rsplit_once('/').unwrap_or(("", &typed));

    // A key with another project's prefix belongs to that project, whatever its name is.
    let has_our_prefix = resembles_our_prefix(prefix);
    if !has_our_prefix && !prefix.is_empty() {
        return None;
    }

    let name = without_punctuation(name);
    if has_our_prefix && name == "strategy" {
        return Some(UPGRADE_STRATEGY);
    }

    let candidates = KNOWN_KEYS.iter().filter(|known| has_our_prefix || known.is_recognizable_without_prefix(&name));
    let (_, closest) = candidates.filter_map(|known| Some((known.distance_from(&name)?, known.key))).min()?;
    Some(closest)
}

fn resembles_our_prefix(prefix: &str) -> bool {
    let names_the_project = prefix.contains("yurt") || prefix.contains("holdfast");
    names_the_project || OUR_PREFIXES.iter().any(|ours| edit_distance(prefix, ours, MAX_EDITS).is_some())
}

/// A key that Holdfast reads, prepared for comparison.
struct KnownKey {
    key: &'static str,
    /// The part after the slash, without punctuation.
    name: String,
    /// The whole key without punctuation. It matches a key whose slash was left out or typed as a dot.
    prefix_and_name: String,
}

impl KnownKey {
    fn new(key: &'static str) -> Self {
        let (prefix, name) = key.rsplit_once('/').unwrap_or(("", key));
        let name = without_punctuation(name);
        Self { key, prefix_and_name: without_punctuation(prefix) + &name, name }
    }

    fn is_recognizable_without_prefix(&self, typed_name: &str) -> bool {
        // `ota` is short, but it is unambiguous in a key such as `apps.openyurt.io.ota`.
        let is_openyurt_ota = self.key == OTA && typed_name.contains("yurt");
        self.name.len() >= DISTINCTIVE_NAME_LENGTH || is_openyurt_ota
    }

    /// How many edits `typed_name` is away from this key, or `None` if it is too different to be a misspelling.
    fn distance_from(&self, typed_name: &str) -> Option<usize> {
        if typed_name == self.prefix_and_name {
            return Some(0);
        }
        let max_edits = if self.name.len() <= SHORT_NAME_LENGTH { 1 } else { MAX_EDITS };
        edit_distance(typed_name, &self.name, max_edits)
    }
}

fn without_punctuation(name: &str) -> String {
    name.replace(['-', '_', '.'], "")
}

/// The Damerau-Levenshtein distance, or `None` if it is more than `max_edits`.
fn edit_distance(a: &str, b: &str, max_edits: usize) -> Option<usize> {
    // Comparing the lengths rules out most pairs, and costs far less than computing the distance.
    if a.len().abs_diff(b.len()) > max_edits {
        return None;
    }
    let distance = strsim::damerau_levenshtein(a, b);
    (distance <= max_edits).then_some(distance)
}
