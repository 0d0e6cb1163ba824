//! When the proxy let the controller see each version of a claim. It cannot date a change any earlier.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use http::{Method, header};

use super::checker::usage::{self, Delivery};
use super::proxy::Call;
use crate::kinds::CLAIM;

/// Of one list or watch.
pub struct Follower {
    revision: u64,
}

impl Follower {
    /// `None` unless the controller lists or watches all claims.
    pub fn of(call: &Call) -> Option<Self> {
        let token = call.headers().get(header::AUTHORIZATION)?.to_str().ok()?;
        let claims = BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?).ok()?;
        let is_ours = call.method() == Method::GET
            && call.uri().path() == CLAIM.path("")
            && String::from_utf8_lossy(&claims).contains("gpuclaim-controller");
        let from = call
            .uri()
            .query()?
            .split('&')
            .find_map(|pair| pair.strip_prefix("resourceVersion=")?.parse().ok());
        is_ours.then(|| Self { revision: from.unwrap_or(0) })
    }

    /// For each part of the reply, as it is passed on.
    pub fn pass(&mut self, bytes: &[u8]) -> Option<Delivery> {
        let text = String::from_utf8_lossy(bytes);
        let revisions = text
            .split(r#""resourceVersion":""#)
            .skip(1)
            .filter_map(|rest| rest.split_once('"')?.0.parse().ok());
        let newest = revisions.max().filter(|newest| *newest > self.revision)?;
        let after = std::mem::replace(&mut self.revision, newest);
        Some(Delivery { revisions: after + 1..=newest, at: usage::now() })
    }
}
