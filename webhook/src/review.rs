//! The AdmissionReview wire format, turned into what a hook needs and back.
//!
//! kube's admission types are not used. They parse an object's metadata into a struct, which drops fields
//! that it does not know and nulls, and a patch must be made against exactly the JSON that was sent.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::{Value, json};

const API_VERSION: &str = "admission.k8s.io/v1";
const KIND: &str = "AdmissionReview";

/// What the API server asks about.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Review {
    pub uid: String,
    pub operation: Operation,
    pub sub_resource: Option<String>,
    /// Empty for a kind without namespaces.
    pub namespace: String,
    /// Empty when a mutator is asked about an object that has only `generateName`.
    pub name: String,
    pub username: String,
    pub dry_run: bool,
    /// Null on delete. The server shares it, to make the patch from.
    pub object: Arc<Value>,
    /// Null on create.
    pub old_object: Value,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Operation {
    #[default]
    Create,
    Update,
    Delete,
    Connect,
}

/// A hook's answer.
#[derive(Clone, Debug, PartialEq)]
pub struct Answer {
    pub verdict: Verdict,
    /// Shown to the user by kubectl, whatever the verdict.
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    Allow,
    /// Allow the object in this form. Only for mutating hooks.
    Change(Value),
    Refuse(String),
}

/// The request is not a review, or its object is not of the hook's kind. It is answered with 400.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct BadRequest(pub String);

impl Answer {
    pub fn allow() -> Self {
        Self { verdict: Verdict::Allow, warnings: Vec::new() }
    }

    /// The patch is the difference from the review's object; with none, this is a plain allow.
    pub fn change(object: Value) -> Self {
        Self { verdict: Verdict::Change(object), warnings: Vec::new() }
    }

    pub fn refuse(message: impl Into<String>) -> Self {
        Self { verdict: Verdict::Refuse(message.into()), warnings: Vec::new() }
    }

    pub fn with_warnings(mut self, warnings: impl IntoIterator<Item = String>) -> Self {
        self.warnings.extend(warnings);
        self
    }

    /// The AdmissionReview that answers the request `uid` about `original`.
    pub fn to_review(&self, uid: &str, original: &Value) -> Value {
        let mut response = json!({"uid": uid, "allowed": true});
        match &self.verdict {
            Verdict::Allow => {}
            Verdict::Change(changed) => {
                let patch = json_patch::diff(original, changed);
                if !patch.is_empty() {
                    response["patchType"] = "JSONPatch".into();
                    response["patch"] = BASE64_STANDARD.encode(json!(patch).to_string()).into();
                }
            }
            Verdict::Refuse(message) => {
                response["allowed"] = false.into();
                response["status"] =
                    json!({"code": 403, "reason": "Forbidden", "message": message});
            }
        }
        if !self.warnings.is_empty() {
            // The API server drops a warning that has a control character.
            response["warnings"] =
                self.warnings.iter().map(|text| gpuclaim_service::printable(text)).collect();
        }
        json!({"apiVersion": API_VERSION, "kind": KIND, "response": response})
    }
}

impl Review {
    /// Reads a request's body.
    pub fn parse(body: &[u8]) -> Result<Self, BadRequest> {
        let bad =
            |problem| BadRequest(format!("the body is not an {API_VERSION} {KIND}: {problem}"));
        let Envelope { api_version, kind, request } = serde_json::from_slice(body)
            .map_err(|error| bad(format!("{:.300}", error.to_string())))?;
        if api_version != API_VERSION || kind != KIND {
            return Err(bad(format!("it says that it is {api_version:.100} {kind:.100}")));
        }
        if request.uid.is_empty() {
            return Err(bad("request.uid is empty".into()));
        }
        Ok(Self {
            uid: request.uid,
            operation: request.operation,
            sub_resource: request.sub_resource.filter(|name| !name.is_empty()),
            namespace: request.namespace.unwrap_or_default(),
            name: request.name.unwrap_or_default(),
            username: request.user_info.and_then(|user| user.username).unwrap_or_default(),
            dry_run: request.dry_run.unwrap_or_default(),
            object: request.object.into(),
            old_object: request.old_object,
        })
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "a JSON object")]
struct Envelope {
    api_version: String,
    kind: String,
    request: Request,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "a request")]
struct Request {
    uid: String,
    operation: Operation,
    sub_resource: Option<String>,
    namespace: Option<String>,
    name: Option<String>,
    user_info: Option<UserInfo>,
    dry_run: Option<bool>,
    #[serde(default)]
    object: Value,
    #[serde(default)]
    old_object: Value,
}

#[derive(Deserialize)]
struct UserInfo {
    username: Option<String>,
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const SAMPLE: &str = r#"{"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": {
        "uid": "u", "operation": "UPDATE", "subResource": "status", "namespace": "team", "name": "p",
        "userInfo": {"username": "ann"}, "dryRun": true, "object": {"a": 1}, "oldObject": {"a": 0}}}"#;

    #[test]
    fn reads_what_hooks_need() {
        let expected = Review {
            uid: "u".into(),
            operation: Operation::Update,
            sub_resource: Some("status".into()),
            namespace: "team".into(),
            name: "p".into(),
            username: "ann".into(),
            dry_run: true,
            object: json!({"a": 1}).into(),
            old_object: json!({"a": 0}),
        };
        assert_eq!(Review::parse(SAMPLE.as_bytes()), Ok(expected));
    }

    #[test]
    fn endless_nesting_is_refused() {
        let body = SAMPLE.replace(r#"{"a": 1}"#, &"[".repeat(1 << 20));
        assert!(Review::parse(body.as_bytes()).unwrap_err().0.contains("recursion limit"));
    }

    fn any_json() -> impl Strategy<Value = Value> {
        let leaf = prop_oneof![
            Just(Value::Null),
            any::<i8>().prop_map(Value::from),
            "[ab]?".prop_map(Value::from)
        ];
        leaf.prop_recursive(3, 24, 4, |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
                prop::collection::vec(("[a/~0]{0,2}", inner), 0..4).prop_map(Value::from_iter),
            ]
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn any_bytes_give_a_review_or_a_short_error(
            noise in prop::collection::vec(any::<u8>(), 0..40),
            start in 0..SAMPLE.len(),
            length in prop_oneof![0..4usize, 0..SAMPLE.len()],
        ) {
            let mut body = SAMPLE.as_bytes().to_vec();
            body.splice(start..(start + length).min(SAMPLE.len()), noise.clone());
            for body in [body, noise] {
                match Review::parse(&body) {
                    Ok(review) => prop_assert!(!review.uid.is_empty()),
                    Err(BadRequest(message)) => prop_assert!(message.chars().count() < 400),
                }
            }
        }

        #[test]
        fn the_patch_turns_the_original_into_the_changed_object(mut original in any_json(), changed in any_json()) {
            let review = Answer::change(changed.clone()).to_review("u", &original);
            let patch = review["response"]["patch"].as_str();
            prop_assert_eq!(patch.is_none(), original == changed);
            if let Some(patch) = patch {
                let patch: json_patch::Patch = serde_json::from_slice(&BASE64_STANDARD.decode(patch)?)?;
                json_patch::patch(&mut original, &patch)?;
            }
            prop_assert_eq!(original, changed);
        }
    }
}
