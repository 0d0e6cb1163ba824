//! UTC days and months.

use std::fmt;
use std::str::FromStr;

use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::Offset;

pub(super) const DAY: i64 = 86_400;

/// One of the years 2000 to 2999.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Month(Date);

pub fn day_of(time: Timestamp) -> Date {
    Offset::UTC.to_datetime(time).date()
}

pub(super) fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap_or_default()
}

impl Month {
    /// Or the nearest that there is.
    pub fn of(day: Date) -> Self {
        Self(day.clamp(Date::constant(2000, 1, 1), Date::constant(2999, 12, 1)).first_of_month())
    }

    pub fn at(time: Timestamp) -> Self {
        Self::of(day_of(time))
    }

    pub fn first_day(self) -> Date {
        self.0
    }

    pub fn last_day(self) -> Date {
        self.0.last_of_month()
    }

    pub(super) fn day(self, number: u8) -> Option<Date> {
        self.0.with().day(number.try_into().ok()?).build().ok()
    }

    pub fn start(self) -> Timestamp {
        Offset::UTC.to_timestamp(self.0.into()).unwrap_or_default()
    }

    /// The start of the next.
    pub fn end(self) -> Timestamp {
        at(self.start().as_second() + i64::from(self.0.days_in_month()) * DAY)
    }

    pub fn through(self, last: Self) -> impl Iterator<Item = Self> {
        let next = move |month: &Self| (*month < last).then(|| Self::at(month.end()));
        std::iter::successors((self <= last).then_some(self), next)
    }
}

impl fmt::Display for Month {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}-{:02}", self.0.year(), self.0.month())
    }
}

impl FromStr for Month {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let month = format!("{text}-01").parse().ok().map(Self::of);
        month.filter(|it| it.to_string() == text).ok_or("write a month such as 2030-01")
    }
}
