//! The pause before something that has failed is tried again.

use std::time::Duration;

/// Doubles with each earlier failure, from `first` up to `longest`. `salt` cuts it by up to half, so that
/// those who failed together do not return together.
pub fn pause(first: Duration, longest: Duration, failures: u32, salt: u64) -> Duration {
    let full = first.saturating_mul(2u32.saturating_pow(failures)).min(longest);
    let spread = u32::try_from(salt.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 56).unwrap_or(0);
    full / 2 + full / 512 * spread
}
