//! How badly the proxy treats calls, for a few seconds.

use std::time::Duration;

use fastrand::Rng;

/// A request is held for less than the time between the end of a leader's term and the end of its lease.
const LONGEST_REQUEST_DELAY_MS: u64 = 2_000;
const LONGEST_REPLY_DELAY_MS: u64 = 4_000;
const WATCHED: [&str; 6] =
    ["gpuclaims", "pods", "virtualmachineinstances", "virtualmachines", "nodes", "resourceclaims"];

/// By default, no call fails.
#[derive(Clone, Debug, Default)]
pub struct ApiFaults {
    /// The share of calls that meet a fault.
    pub faulty_percent: u8,
    /// The resources whose watches deliver nothing for now, and catch up afterwards.
    pub stalled: Vec<&'static str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    None,
    DelayRequest(Duration),
    DelayReply(Duration),
    /// Answered with this status, and not passed on.
    Refuse(u16),
    /// Neither passed on nor answered.
    Hang,
    /// Carried out, and then the connection is closed.
    DropReply,
    /// Carried out, and then answered with 500.
    FailAfterwards,
    /// A watch that opens and never delivers.
    Silence,
}

impl ApiFaults {
    pub fn random(dice: &mut Rng) -> Self {
        let faulty_percent = [0, 5, 15, 40][dice.usize(..4)];
        Self {
            faulty_percent,
            stalled: WATCHED.into_iter().filter(|_| dice.u8(..5) == 0).collect(),
        }
    }

    pub fn roll(&self, dice: &mut Rng, is_watch: bool) -> Fault {
        if dice.u8(..100) >= self.faulty_percent {
            return Fault::None;
        }
        match dice.u8(..if is_watch { 8 } else { 6 }) {
            0 => Fault::DelayRequest(Duration::from_millis(dice.u64(..LONGEST_REQUEST_DELAY_MS))),
            1 => Fault::DelayReply(Duration::from_millis(dice.u64(..LONGEST_REPLY_DELAY_MS))),
            2 => Fault::Refuse(429),
            3 => Fault::Refuse(500),
            4 => Fault::DropReply,
            5 => Fault::FailAfterwards,
            6 => Fault::Refuse(410),
            _ => Fault::Silence,
        }
    }
}

impl Fault {
    pub fn name(self) -> &'static str {
        match self {
            Self::None => "untouched",
            Self::DelayRequest(_) | Self::DelayReply(_) => "delayed",
            Self::Hang => "never answered",
            Self::Refuse(403) => "answered 403",
            Self::Refuse(404) => "answered 404",
            Self::Refuse(410) => "answered 410",
            Self::Refuse(429) => "answered 429",
            Self::Refuse(_) => "answered 500",
            Self::DropReply => "reply dropped",
            Self::FailAfterwards => "carried out, then answered 500",
            Self::Silence => "silent watch",
        }
    }
}
