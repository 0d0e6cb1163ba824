//! Parsers for the values of flags.

use std::time::Duration;

use gpuclaim_api::parse_duration;

/// The name of a Kubernetes object, which is then safe in URLs and selectors.
pub fn object_name(text: &str) -> Result<String, &'static str> {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-' || c == '.';
    let is_valid = text.len() <= 253
        && text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(is_plain);
    is_valid.then(|| text.into()).ok_or("write the name as `kubectl get` shows it")
}

/// A duration within two bounds, which are written as the user would.
pub fn duration_between(text: &str, shortest: &str, longest: &str) -> Result<Duration, String> {
    let parse = |text| parse_duration(text).map_err(|error| error.to_string());
    let (duration, allowed) = (parse(text)?, parse(shortest)?..=parse(longest)?);
    (allowed.contains(&duration).then_some(duration))
        .ok_or_else(|| format!("it must be between {shortest} and {longest}"))
}
