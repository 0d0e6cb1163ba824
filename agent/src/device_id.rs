//! The IDs under which device plugins offer GPUs.
//!
//! An ID is only ever a key into tables that were read from sysfs. It never becomes part of a path.

use std::fmt;

/// Longer than any plugin's IDs.
const LONGEST_ID: usize = 128;

/// A PCI function's address. Addresses sort as the bus does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PciAddress {
    domain: u32,
    bus: u32,
    slot: u32,
    function: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Uuid(u128);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DeviceId {
    Pci(PciAddress),
    IommuGroup(i32),
    Mdev(Uuid),
    /// `GPU-<uuid>`, with `::<n>` when the card is shared.
    Nvml(Uuid),
    /// A slice of an NVIDIA card; only NVML knows of which.
    Mig,
    /// A name that means something to its plugin alone, such as Intel's `card0-1`.
    Private,
}

impl DeviceId {
    /// `None` for text that no plugin would use.
    pub fn parse(text: &str) -> Option<Self> {
        if text.len() > LONGEST_ID {
            return None;
        }
        if text.starts_with("MIG-") {
            return Some(Self::Mig);
        }
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_:.".contains(&byte);
        if !text.starts_with(|c: char| c.is_ascii_alphanumeric()) || !text.bytes().all(is_plain) {
            return None;
        }
        let card = text.split_once("::").map_or(text, |(card, _)| card);
        let known = (PciAddress::parse(text).map(Self::Pci))
            .or_else(|| text.parse().ok().map(Self::IommuGroup))
            .or_else(|| Uuid::parse(text).map(Self::Mdev))
            .or_else(|| Uuid::parse(card.strip_prefix("GPU-")?).map(Self::Nvml));
        Some(known.unwrap_or(Self::Private))
    }
}

impl PciAddress {
    pub fn parse(text: &str) -> Option<Self> {
        let (domain, rest) = text.split_once(':')?;
        let (bus, rest) = rest.split_once(':')?;
        let (slot, function) = rest.split_once('.')?;
        let field =
            |digits: &str, fewest, most| u32::try_from(hexadecimal(digits, fewest..=most)?).ok();
        Some(Self {
            domain: field(domain, 4, 8)?,
            bus: field(bus, 2, 2)?,
            slot: field(slot, 2, 2)?,
            function: field(function, 1, 1).filter(|function| *function < 8)?,
        })
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{:04x}:{:02x}:{:02x}.{}", self.domain, self.bus, self.slot, self.function)
    }
}

impl Uuid {
    pub fn parse(text: &str) -> Option<Self> {
        let mut groups = text.split('-');
        let value = [8, 4, 4, 4, 12].into_iter().try_fold(0, |value: u128, length| {
            Some(value << (4 * length) | hexadecimal(groups.next()?, length..=length)?)
        })?;
        groups.next().is_none().then_some(Self(value))
    }
}

fn hexadecimal(digits: &str, length: std::ops::RangeInclusive<usize>) -> Option<u128> {
    // `from_str_radix` alone would take a sign.
    let is_valid = length.contains(&digits.len()) && digits.bytes().all(|b| b.is_ascii_hexdigit());
    is_valid.then(|| u128::from_str_radix(digits, 16).ok())?
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const UUID: &str = "0a1b2c3d-0000-4000-8000-00000000abcd";

    #[test]
    fn every_plugins_form_is_known() {
        let uuid = Uuid(0x0a1b2c3d_0000_4000_8000_00000000abcd);
        let pci = |domain| DeviceId::Pci(PciAddress { domain, bus: 0x3b, slot: 0, function: 4 });
        for (text, expected) in [
            ("0000:3b:00.4".into(), Some(pci(0))),
            ("10000:3B:00.4".into(), Some(pci(0x10000))),
            ("45".into(), Some(DeviceId::IommuGroup(45))),
            (UUID.to_uppercase(), Some(DeviceId::Mdev(uuid))),
            (format!("GPU-{UUID}"), Some(DeviceId::Nvml(uuid))),
            (format!("GPU-{UUID}::3"), Some(DeviceId::Nvml(uuid))),
            (format!("MIG-{UUID}"), Some(DeviceId::Mig)),
            (format!("MIG-GPU-{UUID}/1/0"), Some(DeviceId::Mig)),
            ("card0-1".into(), Some(DeviceId::Private)),
            ("0000:3b:00.8".into(), Some(DeviceId::Private)),
            (format!("{UUID}-00"), Some(DeviceId::Private)),
            ("99999999999".into(), Some(DeviceId::Private)),
            (String::new(), None),
            ("-1".into(), None),
            ("+1".into(), None),
            ("..".into(), None),
            ("../../bus/mdev".into(), None),
            ("a".repeat(129), None),
        ] {
            assert_eq!(DeviceId::parse(&text), expected, "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn any_bytes_in_any_form_give_a_faithful_id_or_none(
            form in prop::sample::select(vec![String::new(), "0000:3b:00.4".into(), "45".into(), UUID.into(), format!("GPU-{UUID}::1")]),
            at in any::<prop::sample::Index>(),
            noise in prop_oneof![prop::collection::vec(any::<u8>(), 0..200), prop::collection::vec(40u8..104, 0..2)],
        ) {
            let mut bytes = form.into_bytes();
            let start = at.index(bytes.len() + 1);
            bytes.splice(start..(start + noise.len()).min(bytes.len()), noise);
            let text = String::from_utf8_lossy(&bytes).to_lowercase().replacen("gpu-", "GPU-", 1);
            let digits = text.replace('-', "");
            match DeviceId::parse(&text) {
                Some(DeviceId::Pci(address)) => prop_assert_eq!(address.to_string(), text),
                Some(DeviceId::IommuGroup(group)) => prop_assert!(text.ends_with(&group.to_string())),
                Some(DeviceId::Mdev(Uuid(value))) => prop_assert_eq!(format!("{value:032x}"), digits),
                Some(DeviceId::Nvml(Uuid(value))) => prop_assert_eq!(format!("GPU{value:032x}"), &digits[..35]),
                Some(DeviceId::Private) => prop_assert!(text.is_ascii() && !text.contains('/')),
                Some(DeviceId::Mig) | None => {}
            }
        }
    }
}
