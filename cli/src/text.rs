//! Phrases that several commands share.

use std::fmt::Display;

use jiff::Timestamp;

/// In the largest unit of which there are at least two.
pub fn age(since: Timestamp, now: Timestamp) -> String {
    match now.duration_since(since).as_secs().max(0) {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7_200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3_600),
        seconds => format!("{}d", seconds / 86_400),
    }
}

pub fn or_dash(value: Option<impl Display>) -> String {
    value.map_or_else(|| "-".into(), |value| value.to_string())
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The first name and as many more as fit the width, then how many are left out.
pub fn some_of(names: &[impl AsRef<str>], width: usize) -> String {
    let rest = |shown: usize| match names.len() - shown {
        0 => String::new(),
        more => format!(" +{more}"),
    };
    let (mut text, mut shown) = (String::new(), 0);
    for name in names.iter().map(AsRef::as_ref) {
        let gap = if shown == 0 { "" } else { ", " };
        if shown > 0 && text.len() + gap.len() + name.len() + rest(shown + 1).len() > width {
            break;
        }
        (text, shown) = (text + gap + name, shown + 1);
    }
    text + &rest(shown)
}

/// "there is no GPUClass l4os. Did you mean l40s?"
pub fn not_found<'a>(kind: &str, name: &str, known: impl Iterator<Item = &'a str>) -> String {
    let known: Vec<_> = known.collect();
    let likeness = |other: &str| strsim::jaro_winkler(&name.to_ascii_lowercase(), other);
    let advice = match known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))) {
        Some(closest) if likeness(closest) > 0.8 => format!(". Did you mean {closest}?"),
        Some(_) => format!(". Choose from {}", some_of(&known, 200)),
        None => String::new(),
    };
    format!("there is no {kind} {name}{advice}")
}

/// As one word of a shell's command.
pub fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// The resource name of a class, or its DRA driver.
pub fn source_name(source: &gpuclaim_api::ClassSource) -> Option<String> {
    let of_plugin = source.device_plugin.as_ref().map(|it| it.resource_name.clone());
    of_plugin.or(source.dra.as_ref().map(|it| format!("DRA: {}", it.driver)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_near_miss_gets_a_suggestion_and_a_far_one_the_choices() {
        let miss = |name| not_found("GPUClass", name, ["h100", "l40s"].into_iter());
        assert_eq!(miss("l4os"), "there is no GPUClass l4os. Did you mean l40s?");
        assert_eq!(miss("L40S"), "there is no GPUClass L40S. Did you mean l40s?");
        assert_eq!(miss("tpu"), "there is no GPUClass tpu. Choose from h100, l40s");
    }

    #[test]
    fn a_long_list_is_cut_to_its_width() {
        let names = ["n1", "n2", "n3", "n4"];
        assert_eq!(
            [0, 9, 14].map(|width| some_of(&names, width)),
            ["n1 +3", "n1, n2 +2", "n1, n2, n3, n4"]
        );
    }

    #[test]
    fn an_age_has_one_unit_and_is_never_negative() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let ages = [-5, 119, 120, 7_200, 172_800].map(|second| age(at(0), at(second)));
        assert_eq!(ages, ["0s", "119s", "2m", "2h", "2d"]);
    }
}
