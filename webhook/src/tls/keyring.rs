//! The self-managed certificates as their Secret holds them, and the steps of a renewal. No I/O.
//!
//! Each certificate has a CA of its own, whose key is thrown away after that one signature. A renewal takes
//! three steps, with the overlap between them: the next CA becomes trusted, its certificate is served, and the
//! previous CA stops being trusted. So API servers and replicas may lag by less than the overlap.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::ByteString;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose,
};
use rustls::RootCertStore;
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::ServerCertVerifier;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};

use super::{load_pair, provider};

/// How far an API server's clock may be behind ours.
const BACKDATED: Duration = Duration::from_secs(3600);

/// The Secret's keys for a certificate, its key and its CA.
const CURRENT: [&str; 3] = ["tls.crt", "tls.key", "ca.crt"];
const NEXT: [&str; 3] = ["next-tls.crt", "next-tls.key", "next-ca.crt"];
const PREVIOUS: &str = "previous-ca.crt";

pub(super) type SecretData = BTreeMap<String, ByteString>;

/// What certificates are issued for.
#[derive(Clone, Debug)]
pub(super) struct Terms {
    pub names: Vec<ServerName<'static>>,
    pub lifetime: Duration,
}

/// A certificate, its key and its CA, as PEM.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Issued {
    pub certificate: String,
    pub key: String,
    authority: String,
}

#[derive(Clone, PartialEq, Eq)]
pub(super) struct Keyring {
    pub current: Issued,
    next: Option<Issued>,
    previous_authority: Option<String>,
}

/// What one replica knows beside the Secret.
#[derive(Clone, Copy)]
pub(super) struct Recollection<'a> {
    /// What it saw published a moment ago.
    pub keyring: &'a Keyring,
    /// Whether it has seen just that published for all of the overlap.
    pub is_settled: bool,
}

impl Keyring {
    /// What the Secret should hold now, given that it holds `data`.
    pub(super) fn plan(
        data: &SecretData,
        known: Option<Recollection<'_>>,
        terms: &Terms,
        now: Timestamp,
    ) -> Result<Self, rcgen::Error> {
        let issue = || Issued::new(terms, now);
        let stored = Self::read(data, terms, now);
        let known = known.filter(|known| known.keyring.current.is_valid(terms, now));
        if let Some(Recollection { keyring, .. }) = known
            && !stored.as_ref().is_some_and(|stored| stored.trusts(&keyring.current))
        {
            // The Secret was deleted, damaged or replaced. What is being served stays until its overlap is over.
            let next = keyring.next.clone().or(stored.map(|stored| stored.current));
            return Ok(Self { next: Some(next.map_or_else(issue, Ok)?), ..keyring.clone() });
        }
        let Some(stored) = stored else {
            return Ok(Self { current: issue()?, next: None, previous_authority: None });
        };
        let is_settled = known.is_some_and(|known| known.is_settled && *known.keyring == stored);
        Ok(match stored {
            Self { current, next: Some(next), .. } if is_settled => {
                Self { current: next, next: None, previous_authority: Some(current.authority) }
            }
            Self { previous_authority: Some(_), .. } if is_settled => {
                Self { previous_authority: None, ..stored }
            }
            Self { next: None, .. }
                if !stored.current.is_valid(terms, terms.renewal_horizon(now)) =>
            {
                Self { next: Some(issue()?), ..stored }
            }
            _ => stored,
        })
    }

    /// Leaves out whatever an API server would not accept.
    fn read(data: &SecretData, terms: &Terms, now: Timestamp) -> Option<Self> {
        let text = |key: &str| String::from_utf8(data.get(key)?.0.clone()).ok();
        let issued = |[certificate, key, authority]: [&str; 3]| {
            let issued = Issued {
                certificate: text(certificate)?,
                key: text(key)?,
                authority: text(authority)?,
            };
            issued.is_valid(terms, now).then_some(issued)
        };
        let mut next = issued(NEXT);
        let current = issued(CURRENT).or_else(|| next.take())?;
        Some(Self {
            current,
            next,
            previous_authority: text(PREVIOUS).filter(|pem| roots(pem).is_some()),
        })
    }

    pub(super) fn data(&self) -> SecretData {
        let issued = [(CURRENT, Some(&self.current)), (NEXT, self.next.as_ref())];
        (issued.into_iter())
            .filter_map(|(keys, issued)| Some(keys.into_iter().zip(issued?.parts())))
            .flatten()
            .chain(self.previous_authority.as_ref().map(|pem| (PREVIOUS, pem)))
            .map(|(key, pem)| (key.into(), ByteString(pem.clone().into())))
            .collect()
    }

    /// The `caBundle`. It stays the same when the next certificate becomes the current one.
    pub(super) fn bundle(&self) -> String {
        self.authorities().map(|pem| format!("{}\n", pem.trim_end())).collect()
    }

    fn trusts(&self, issued: &Issued) -> bool {
        self.authorities().any(|authority| *authority == issued.authority)
    }

    fn authorities(&self) -> impl Iterator<Item = &String> {
        let issued = [&self.current].into_iter().chain(&self.next);
        self.previous_authority.iter().chain(issued.map(|issued| &issued.authority))
    }
}

impl Terms {
    /// A certificate that does not last until then is renewed.
    fn renewal_horizon(&self, now: Timestamp) -> Timestamp {
        now.checked_add(self.lifetime / 3).unwrap_or(Timestamp::MAX)
    }
}

impl Issued {
    fn new(terms: &Terms, now: Timestamp) -> Result<Self, rcgen::Error> {
        let params = |names: Vec<String>, common_name: String| {
            let mut params = CertificateParams::new(names)?;
            let now = rcgen::date_time_ymd(1970, 1, 1) + since_epoch(now);
            (params.not_before, params.not_after) = (now - BACKDATED, now + terms.lifetime);
            params.distinguished_name.push(DnType::CommonName, common_name);
            Ok::<_, rcgen::Error>(params)
        };
        let mut authority = params(Vec::new(), format!("gpuclaim-webhook CA of {now:.3}"))?;
        authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        authority.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;

        let names = terms.names.iter().map(|name| name.to_str().into()).collect();
        let mut leaf = params(names, "gpuclaim-webhook".into())?;
        leaf.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        leaf.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate()?;
        let certificate = leaf.signed_by(&key, &authority)?.pem();
        Ok(Self { certificate, key: key.serialize_pem(), authority: authority.pem() })
    }

    /// Whether we could serve it, and a client that trusts its CA would accept it under all our names.
    fn is_valid(&self, terms: &Terms, at: Timestamp) -> bool {
        let verify = || {
            let (pair, _) = load_pair(self.certificate.as_bytes(), self.key.as_bytes()).ok()?;
            let (leaf, intermediates) = pair.cert.split_first()?;
            let roots = Arc::new(roots(&self.authority)?);
            let client = WebPkiServerVerifier::builder_with_provider(roots, provider().into())
                .build()
                .ok()?;
            let at = UnixTime::since_unix_epoch(since_epoch(at));
            let accepts =
                |name| client.verify_server_cert(leaf, intermediates, name, &[], at).is_ok();
            Some(terms.names.iter().all(accepts))
        };
        verify().unwrap_or(false)
    }

    fn parts(&self) -> [&String; 3] {
        [&self.certificate, &self.key, &self.authority]
    }
}

/// `None` unless all of the text's certificates are whole, and there is one.
fn roots(pem: &str) -> Option<RootCertStore> {
    let mut roots = RootCertStore::empty();
    for certificate in CertificateDer::pem_slice_iter(pem.as_bytes()) {
        roots.add(certificate.ok()?).ok()?;
    }
    (!roots.is_empty()).then_some(roots)
}

fn since_epoch(time: Timestamp) -> Duration {
    Duration::from_secs(time.as_second().try_into().unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: u64 = 86_400;

    fn terms(name: &'static str) -> Terms {
        Terms { names: vec![name.try_into().unwrap()], lifetime: Duration::from_secs(90 * DAY) }
    }

    fn day(day: u64) -> Timestamp {
        Timestamp::from_second((20_000 + day as i64) * DAY as i64).unwrap()
    }

    fn plan(data: &SecretData, known: Option<(&Keyring, bool)>, on: u64) -> Keyring {
        let known = known.map(|(keyring, is_settled)| Recollection { keyring, is_settled });
        Keyring::plan(data, known, &terms("hook.example"), day(on)).unwrap()
    }

    fn fresh() -> Keyring {
        plan(&SecretData::new(), None, 0)
    }

    /// The step after `keyring`, which has been published for all of the overlap.
    fn step(keyring: &Keyring, on: u64) -> Keyring {
        plan(&keyring.data(), Some((keyring, true)), on)
    }

    #[test]
    fn a_renewal_starts_with_a_third_of_the_lifetime_left_and_overlaps_on_both_sides() {
        let first = fresh();
        assert!(step(&first, 59) == first);

        let staged = step(&first, 61);
        let next = staged.next.clone().unwrap();
        assert!(staged.current == first.current && staged.trusts(&next));
        for unsettled in [None, Some((&staged, false)), Some((&first, true))] {
            assert!(plan(&staged.data(), unsettled, 61) == staged);
        }

        let switched = step(&staged, 61);
        assert!(switched.current == next && switched.bundle() == staged.bundle());
        assert!(plan(&switched.data(), Some((&staged, true)), 61) == switched);

        let done = step(&switched, 61);
        assert!(done.current == next && done.bundle() == next.authority);
        assert!(step(&done, 62) == done);
    }

    #[test]
    fn a_deleted_or_damaged_secret_starts_a_renewal_and_what_is_served_stays() {
        let (served, other) = (fresh(), fresh());
        let with = |key: &str, text: &[u8]| {
            served.data().into_iter().chain([(key.into(), ByteString(text.into()))]).collect()
        };
        for data in [
            SecretData::new(),
            with("tls.crt", &served.current.certificate.as_bytes()[..200]),
            with("tls.crt", other.current.certificate.as_bytes()),
            with("tls.key", b"\xff"),
            with("ca.crt", other.current.authority.as_bytes()),
        ] {
            let mended = plan(&data, Some((&served, true)), 1);
            assert!(mended.current == served.current && mended.next.is_some());
            // A replica that serves nothing yet has nothing to keep.
            assert!(plan(&data, None, 1).current.is_valid(&terms("hook.example"), day(1)));
        }
        assert!(plan(&with(PREVIOUS, b"garbage"), None, 1) == served);
    }

    #[test]
    fn two_replicas_that_disagree_meet_in_one_step() {
        let (ours, theirs) = (fresh(), fresh());
        let joined = plan(&theirs.data(), Some((&ours, true)), 1);
        assert!(joined.current == ours.current && joined.next.as_ref() == Some(&theirs.current));
        assert!(plan(&joined.data(), Some((&theirs, true)), 1) == joined);
    }

    #[test]
    fn a_certificate_that_no_client_would_accept_is_replaced_at_once() {
        let first = fresh();
        let late = step(&first, 91);
        assert!(
            late.current.is_valid(&terms("hook.example"), day(91)) && !late.trusts(&first.current)
        );

        let staged = step(&first, 61);
        assert!(Some(plan(&staged.data(), Some((&staged, false)), 91).current) == staged.next);

        let moved = Keyring::plan(&first.data(), None, &terms("other.example"), day(1)).unwrap();
        assert!(moved.current.is_valid(&terms("other.example"), day(1)));
    }
}
