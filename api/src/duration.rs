//! Durations as users type them: `30m`, `8h`, `7d`, `1h30m`.

use std::fmt;
use std::time::Duration;

/// What [`parse_duration`] accepts, as a regular expression with no anchors.
pub(crate) const PATTERN: &str = r"([0-9]{1,6}(ms|s|m|h|d)){1,5}";

const MAX_DIGITS: usize = 6;
const MAX_PARTS: usize = 5;
// "ms" comes before "m", which is its prefix.
const UNITS: [(&str, u64); 5] =
    [("ms", 1), ("s", 1_000), ("m", 60_000), ("h", 3_600_000), ("d", 86_400_000)];

/// The text is no duration.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DurationError {
    text: String,
}

impl fmt::Display for DurationError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "{:?} is not a duration: write whole numbers of up to {MAX_DIGITS} digits, each with a unit \
             (ms, s, m, h or d), such as 30m, 7d or 1h30m",
            self.text
        )
    }
}

impl std::error::Error for DurationError {}

/// Reads whole numbers with the units `ms`, `s`, `m`, `h` and `d` (24 hours), and adds them up.
///
/// ```
/// assert_eq!(gpuclaim_api::parse_duration("1h30m").map(|duration| duration.as_secs()), Ok(5400));
/// ```
pub fn parse_duration(text: &str) -> Result<Duration, DurationError> {
    milliseconds(text)
        .map(Duration::from_millis)
        .ok_or_else(|| DurationError { text: text.chars().take(40).collect() })
}

fn milliseconds(mut rest: &str) -> Option<u64> {
    let mut total = 0;
    for _ in 0..MAX_PARTS {
        let digits = rest.bytes().take(MAX_DIGITS).take_while(u8::is_ascii_digit).count();
        let (number, tail) = rest.split_at(digits);
        let (tail, unit) =
            UNITS.iter().find_map(|(name, unit)| Some((tail.strip_prefix(name)?, unit)))?;
        total += number.parse::<u64>().ok()? * unit;
        if tail.is_empty() {
            return Some(total);
        }
        rest = tail;
    }
    None
}
