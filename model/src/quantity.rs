//! Kubernetes quantities, read exactly: no value passes through a float.

use std::str::FromStr;

const MAX_BYTES: usize = 128;

/// A number such as `2`, `1500m`, `4Gi` or `1e3`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Quantity {
    is_negative: bool,
    /// Decimal digits, the least significant first.
    digits: Vec<u8>,
    /// The power of ten that the digits are multiplied by.
    exponent: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("not a quantity such as 2, 1500m or 4Gi")]
pub struct NotAQuantity;

impl Quantity {
    /// The value, if it is whole and not negative. Past `u64::MAX` it stays there.
    pub fn whole(&self) -> Option<u64> {
        let (whole, has_fraction) = self.split(0);
        (!has_fraction && (!self.is_negative || whole == 0)).then_some(whole)
    }

    /// The value times ten to the power of `scale`, rounded up as the scheduler does.
    pub fn rounded_up(&self, scale: i64) -> u64 {
        let (whole, has_fraction) = self.split(scale);
        if self.is_negative { 0 } else { whole.saturating_add(has_fraction.into()) }
    }

    fn split(&self, scale: i64) -> (u64, bool) {
        let exponent = self.exponent + scale;
        let fraction_length = usize::try_from(-exponent).unwrap_or(0).min(self.digits.len());
        let (fraction, whole) = self.digits.split_at(fraction_length);
        let whole = (whole.iter().rev())
            .fold(0u64, |sum, digit| sum.saturating_mul(10).saturating_add((*digit).into()));
        let zeros = u32::try_from(exponent.clamp(0, 20)).unwrap_or(0);
        (whole.saturating_mul(10u64.saturating_pow(zeros)), fraction.iter().any(|digit| *digit > 0))
    }

    fn multiply_by_1024(&mut self) {
        let mut carry = 0;
        for digit in &mut self.digits {
            carry += u32::from(*digit) * 1024;
            *digit = (carry % 10) as u8;
            carry /= 10;
        }
        while carry > 0 {
            self.digits.push((carry % 10) as u8);
            carry /= 10;
        }
    }
}

impl FromStr for Quantity {
    type Err = NotAQuantity;

    fn from_str(text: &str) -> Result<Self, NotAQuantity> {
        let text = text.trim();
        let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
        let end = unsigned.find(|c: char| !c.is_ascii_digit() && c != '.');
        let (number, suffix) = unsigned.split_at(end.unwrap_or(unsigned.len()));
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        if text.len() > MAX_BYTES || fraction.contains('.') || whole.len() + fraction.len() == 0 {
            return Err(NotAQuantity);
        }
        let mut quantity = Self {
            is_negative: text.starts_with('-'),
            digits: whole.bytes().chain(fraction.bytes()).rev().map(|digit| digit - b'0').collect(),
            exponent: -(fraction.len() as i64),
        };
        let position = |suffixes: &[&str]| suffixes.iter().position(|known| *known == suffix);
        if let Some(index) = position(&["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]) {
            (0..=index).for_each(|_| quantity.multiply_by_1024());
        } else if let Some(index) = position(&["n", "u", "m", "", "k", "M", "G", "T", "P", "E"]) {
            quantity.exponent += 3 * index as i64 - 9;
        } else {
            let exponent =
                suffix.strip_prefix(['e', 'E']).and_then(|text| text.parse::<i32>().ok());
            quantity.exponent += i64::from(exponent.ok_or(NotAQuantity)?);
        }
        Ok(quantity)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn whole(text: &str) -> Option<u64> {
        text.parse::<Quantity>().unwrap().whole()
    }

    #[test]
    fn every_spelling_is_exact() {
        let spellings = [
            ("4", 4),
            (" +4 ", 4),
            ("4.", 4),
            ("4.0", 4),
            ("4000m", 4),
            ("4000000000n", 4),
            (".5Ki", 512),
            ("1.5k", 1500),
            ("1E3", 1000),
            ("40e-1", 4),
            ("1E", 1_000_000_000_000_000_000),
            ("9007199254740993", 9_007_199_254_740_993),
            ("0.0009765625Ki", 1),
            ("-0", 0),
            ("0e2147483647", 0),
            ("1e2147483647", u64::MAX),
        ];
        for (text, value) in spellings {
            assert_eq!(whole(text), Some(value), "{text}");
        }
    }

    #[test]
    fn fractions_and_negatives_are_not_whole() {
        for text in ["1.5", "1001m", "-1", "1e-2147483648", "4.000000000000000000000001"] {
            assert_eq!(whole(text), None, "{text}");
        }
        assert_eq!("1.0001".parse::<Quantity>().unwrap().rounded_up(3), 1001);
    }

    #[test]
    fn other_text_is_refused() {
        for text in ["", "many", "Gi", ".", "1K", "1ki", "1.2.3", "1 Gi", "--1", "1e", "1e1.5", "٤"]
        {
            assert_eq!(text.parse::<Quantity>(), Err(NotAQuantity), "{text}");
        }
        assert_eq!("1".repeat(MAX_BYTES + 1).parse::<Quantity>(), Err(NotAQuantity));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_whole_value_is_its_own_ceiling(text in "[-+]?[0-9.]{0,30}[eEKMkmi]{0,2}[-+]?[0-9]{0,12}|\\PC{0,20}") {
            if let Ok(quantity) = text.parse::<Quantity>() {
                prop_assert!(quantity.whole().is_none_or(|whole| whole == quantity.rounded_up(0)));
            }
        }

        #[test]
        fn suffixes_agree_with_arithmetic(number: u32) {
            prop_assert_eq!(whole(&format!("{number}Gi")), Some(u64::from(number) << 30));
            prop_assert_eq!(whole(&format!("{number}000m")), Some(number.into()));
        }
    }
}
