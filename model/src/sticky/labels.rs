//! Node labels, and the syntax that the API server demands of them in a pod's selectors.

use std::collections::BTreeMap;

pub type Labels = BTreeMap<String, String>;

/// What to tell somebody whose key fails [`is_key`].
pub(super) const KEY_SYNTAX: &str = "a key is up to 63 letters, digits, '-', '_' or '.', with a letter or digit at \
    each end, after an optional lower-case domain and '/', such as topology.kubernetes.io/zone";

/// The entries of `labels` under `keys`. What a selector could not hold is left out, since a state's
/// status can be written by hand and must never make a pod invalid.
pub(super) fn select<'a>(labels: &Labels, keys: impl IntoIterator<Item = &'a String>) -> Labels {
    keys.into_iter()
        .filter_map(|key| labels.get_key_value(key))
        .filter(|(key, value)| is_key(key) && (value.is_empty() || is_name(value)))
        .map(|(key, value)| (key.clone(), value.clone()))
        .collect()
}

pub(super) fn includes(labels: &Labels, wanted: &Labels) -> bool {
    wanted.iter().all(|(key, value)| labels.get(key) == Some(value))
}

pub(super) fn is_key(key: &str) -> bool {
    match key.split_once('/') {
        Some((domain, name)) => is_object_name(domain) && is_name(name),
        None => is_name(key),
    }
}

/// Annotation keys follow the rule for label keys, in any case.
pub(super) fn is_annotation_key(key: &str) -> bool {
    is_key(&key.to_ascii_lowercase())
}

/// Whether a node or a workload could have this name, which is then safe in a URL.
pub fn is_object_name(name: &str) -> bool {
    name.len() <= 253
        && !name.bytes().any(|byte| byte.is_ascii_uppercase())
        && name.split('.').all(|part| is_word(part, b"-"))
}

fn is_name(name: &str) -> bool {
    name.len() <= 63 && is_word(name, b"-_.")
}

fn is_word(word: &str, inner_marks: &[u8]) -> bool {
    let bytes = word.as_bytes();
    bytes.first().is_some_and(u8::is_ascii_alphanumeric)
        && bytes.last().is_some_and(u8::is_ascii_alphanumeric)
        && bytes.iter().all(|byte| byte.is_ascii_alphanumeric() || inner_marks.contains(byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_follow_the_syntax_of_kubernetes() {
        let (name, domain) = ("n".repeat(63), "d".repeat(253));
        for key in [
            "a",
            "Rack_1.b",
            "kubernetes.io/hostname",
            "a-b.c/D",
            &name,
            &format!("{domain}/{name}"),
        ] {
            assert!(is_key(key), "{key}");
        }
        let too_long = [format!("{name}n"), format!("{domain}d/a")];
        let malformed = [
            "", " a", "a b", "-a", "a.", "/a", "a/", "a/b/c", "A.io/b", "a..b/c", "a_b/c", "é",
            "a,b", "a=b",
        ];
        for key in malformed.into_iter().chain(too_long.iter().map(String::as_str)) {
            assert!(!is_key(key), "{key}");
        }
        assert!(is_annotation_key("Example.com/IP"));
    }
}
