//! Short text in one word of memory.
//!
//! A cluster's objects repeat each other's namespaces, nodes, labels and UIDs, so equal names that are
//! parsed share their bytes.

use std::borrow::Borrow;
use std::cmp::Ordering;
use std::fmt;
use std::ops::Deref;

use arcstr::ArcStr;
use serde::de::{Error, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use sha2::{Digest, Sha256};

use super::pool::Pool;

/// The longest name of an object. Longer text is not worth keeping for another to share.
const MOST_SHARED_BYTES: usize = 253;

/// Short text that is cheap to clone.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Name(pub(super) ArcStr);

impl Name {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// As a parsed one, which takes no more memory if an equal one is held.
    pub fn shared(text: &str) -> Self {
        static NAMES: Pool<ArcStr> = Pool::new(|name| ArcStr::strong_count(name) > Some(1));
        match text.len() {
            1..=MOST_SHARED_BYTES => Self(NAMES.share(text)),
            _ => text.into(),
        }
    }
}

/// Ten hexadecimal digits that stand for the text.
pub(crate) fn digest(text: &str) -> Name {
    let digits: String =
        Sha256::digest(text)[..5].iter().map(|byte| format!("{byte:02x}")).collect();
    Name::shared(&digits)
}

/// The three parts as the name of an object. If that would be too long, the middle one is cut and gets a digest.
pub(crate) fn fitted(prefix: &str, name: &str, suffix: &str) -> Name {
    let room = MOST_SHARED_BYTES - prefix.len() - suffix.len();
    if name.len() <= room {
        return format!("{prefix}{name}{suffix}").into();
    }
    let hash = digest(name);
    let kept = &name[..name.floor_char_boundary(room - hash.len() - 1)];
    format!("{prefix}{}-{hash}{suffix}", kept.trim_end_matches(['.', '-'])).into()
}

impl Ord for Name {
    /// Keys have many parts in common, and those are mostly shared.
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        if ArcStr::ptr_eq(&self.0, &other.0) { Ordering::Equal } else { self.as_str().cmp(other) }
    }
}

impl PartialOrd for Name {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<'de> Deserialize<'de> for Name {
    fn deserialize<D: Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
        struct Text;
        impl Visitor<'_> for Text {
            type Value = Name;

            fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
                out.write_str("a string")
            }

            fn visit_str<E: Error>(self, text: &str) -> Result<Name, E> {
                Ok(Name::shared(text))
            }
        }
        source.deserialize_str(Text)
    }
}

impl Serialize for Name {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_str(self)
    }
}

impl Deref for Name {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl Borrow<str> for Name {
    fn borrow(&self) -> &str {
        self
    }
}

impl AsRef<str> for Name {
    fn as_ref(&self) -> &str {
        self
    }
}

impl fmt::Display for Name {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self.as_str(), out)
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self.as_str(), out)
    }
}

impl From<Name> for String {
    fn from(name: Name) -> Self {
        name.as_str().into()
    }
}

macro_rules! like_text {
    ($($text:ty),*) => {$(
        impl From<$text> for Name {
            fn from(text: $text) -> Self {
                Self(text.into())
            }
        }

        impl PartialEq<$text> for Name {
            fn eq(&self, text: &$text) -> bool {
                self[..] == text[..]
            }
        }

        impl PartialEq<Name> for $text {
            fn eq(&self, name: &Name) -> bool {
                name == self
            }
        }
    )*};
}

like_text!(&str, String, &String);

impl PartialEq<str> for Name {
    fn eq(&self, text: &str) -> bool {
        self.as_str() == text
    }
}

impl PartialEq<Name> for str {
    fn eq(&self, name: &Name) -> bool {
        name == self
    }
}
