//! Phrases that several messages share.

use std::fmt::Display;

pub(crate) const NODE_NAME: &str = "A pod that uses GPUs cannot set nodeName, because it would start before its GPUs are booked. Use a nodeSelector on kubernetes.io/hostname. For a system pod, such as the GPU operator's validator, add its namespace to gpuclaim's setting exemptNamespaces";

pub(crate) fn units(count: u64, class: &str) -> String {
    format!("{count} {} of {class}", if count == 1 { "unit" } else { "units" })
}

/// "a, b and c". A long list is cut, so that a message stays within what the API server takes.
pub(crate) fn listed<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    const MOST: usize = 12;
    let mut items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    if items.len() > MOST {
        let more = items.drain(MOST - 1..).count();
        items.push(format!("{more} more"));
    }
    match items.pop() {
        Some(last) if !items.is_empty() => format!("{} and {last}", items.join(", ")),
        last => last.unwrap_or_default(),
    }
}

/// With control characters escaped, since a message can quote users' text and is shown in terminals.
pub(crate) fn printable(text: &str) -> String {
    let mut printable = String::with_capacity(text.len());
    for character in text.chars() {
        // These reorder the text around them.
        let is_bidirectional =
            matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if character.is_control() || is_bidirectional {
            printable.extend(character.escape_default());
        } else {
            printable.push(character);
        }
    }
    printable
}

/// For the start of a sentence.
pub(crate) fn capital(text: impl Display) -> String {
    let mut text = text.to_string();
    text.get_mut(..1).map(str::make_ascii_uppercase);
    text
}

/// As the fields take it, such as `1h30m`.
pub(crate) fn duration(span: std::time::Duration) -> String {
    let units = [("d", 86_400_000), ("h", 3_600_000), ("m", 60_000), ("s", 1000), ("ms", 1)];
    let (mut text, mut rest) = (String::new(), span.as_millis());
    for (unit, size) in units {
        if rest >= size {
            text += &format!("{}{unit}", rest / size);
            rest %= size;
        }
    }
    if text.is_empty() { "0s".into() } else { text }
}
