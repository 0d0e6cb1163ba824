//! kube-scheduler's extender protocol, as JSON.

use std::collections::{BTreeMap, BTreeSet};

use gpuclaim_model::extender::{Answer, Call, Question, Victims};
use gpuclaim_model::objects::{Key, Name};
use gpuclaim_service::flags::object_name;
use serde::{Deserialize, Serialize};
use serde_json::json;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Filter,
    Prioritize,
    Preempt,
    Bind,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase", expecting = "a JSON object")]
struct Request {
    pod: Option<Pod>,
    node_names: Option<Vec<Name>>,
    node_name_to_meta_victims: Option<BTreeMap<Name, NodeVictims>>,
    pod_name: Name,
    pod_namespace: Name,
    #[serde(rename = "PodUID")]
    pod_uid: Name,
    node: Name,
}

/// Only which pod it is. All else comes from the ledger.
#[derive(Deserialize)]
struct Pod {
    metadata: Identity,
}

#[derive(Deserialize)]
struct Identity {
    namespace: Name,
    name: Name,
    uid: Name,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct NodeVictims {
    #[serde(rename = "Pods")]
    pods: Option<Vec<Victim>>,
    #[serde(rename = "NumPDBViolations")]
    budget_violations: i64,
}

#[derive(Deserialize, Serialize)]
struct Victim {
    #[serde(rename = "UID")]
    uid: Name,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "PascalCase")]
struct Filtered<'a> {
    node_names: &'a [Name],
    failed_nodes: BTreeMap<&'a Name, &'a Name>,
    failed_and_unresolvable_nodes: BTreeMap<&'a Name, &'a Name>,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Scored<'a> {
    host: &'a Name,
    score: u8,
}

/// A call, with what its reply repeats.
pub struct Parsed {
    pub call: Call,
    budget_violations: BTreeMap<Name, i64>,
}

impl Verb {
    pub const ALL: [Self; 4] = [Self::Filter, Self::Prioritize, Self::Preempt, Self::Bind];

    pub fn name(self) -> &'static str {
        match self {
            Self::Filter => "filter",
            Self::Prioritize => "prioritize",
            Self::Preempt => "preempt",
            Self::Bind => "bind",
        }
    }

    /// The other verbs' replies have no field for an error.
    pub fn error_reply(self, why: &str) -> Option<String> {
        matches!(self, Self::Filter | Self::Bind).then(|| json!({"Error": why}).to_string())
    }

    pub fn parse(self, body: &[u8]) -> Result<Parsed, String> {
        let verb = self.name();
        let request: Request = serde_json::from_slice(body).map_err(|error| {
            format!("this is no {verb} call of kube-scheduler: {:.300}", error.to_string())
        })?;
        let lacks = |field| {
            format!("the {verb} call has no {field}; set nodeCacheCapable: true for this extender")
        };
        let victims = request.node_name_to_meta_victims;
        let budget_violations = victims
            .iter()
            .flatten()
            .map(|(node, it)| (node.clone(), it.budget_violations))
            .collect();
        let pod = match self {
            Self::Bind => Identity {
                namespace: request.pod_namespace,
                name: request.pod_name,
                uid: request.pod_uid,
            },
            _ => request.pod.ok_or_else(|| format!("the {verb} call has no Pod"))?.metadata,
        };
        let uids = |(node, it): (Name, NodeVictims)| {
            (node, it.pods.into_iter().flatten().map(|it| it.uid).collect())
        };
        let question = match self {
            Self::Filter => Question::Filter(request.node_names.ok_or_else(|| lacks("NodeNames"))?),
            Self::Prioritize => {
                Question::Prioritize(request.node_names.ok_or_else(|| lacks("NodeNames"))?)
            }
            Self::Preempt => Question::Preempt(
                victims
                    .ok_or_else(|| lacks("NodeNameToMetaVictims"))?
                    .into_iter()
                    .map(uids)
                    .collect(),
            ),
            Self::Bind => Question::Bind(request.node.clone()),
        };
        let names = [
            ("namespace", &pod.namespace),
            ("name", &pod.name),
            ("UID", &pod.uid),
            ("node", &request.node),
        ];
        let needed = &names[..if self == Self::Bind { 4 } else { 3 }];
        if let Some((field, _)) = needed.iter().find(|(_, name)| object_name(name).is_err()) {
            return Err(format!("the pod's {field} in the {verb} call is missing or not valid"));
        }
        Ok(Parsed {
            call: Call { pod: Key::new(pod.namespace, pod.name), uid: pod.uid, question },
            budget_violations,
        })
    }
}

impl Parsed {
    /// The body of the reply, or why there is none.
    pub fn reply(&self, answer: Answer) -> Result<String, String> {
        let reply = match (answer, &self.call.question) {
            (Answer::Failed(why), _) => return Err(why),
            (Answer::Filtered { fitting, refused }, _) => {
                // The scheduler shows reasons only if no node is left. A node that the reply leaves out is refused too.
                let is_told = |is_resolvable| is_resolvable || fitting.is_empty();
                let of = |is_resolvable| {
                    let nodes = refused.iter().filter(|(_, it)| {
                        it.is_resolvable == is_resolvable && is_told(is_resolvable)
                    });
                    nodes.map(|(node, refusal)| (node, &refusal.reason)).collect()
                };
                serde_json::to_string(&Filtered {
                    node_names: &fitting,
                    failed_nodes: of(true),
                    failed_and_unresolvable_nodes: of(false),
                })
            }
            (Answer::NotOurs, Question::Filter(nodes)) => {
                serde_json::to_string(&Filtered { node_names: nodes, ..Filtered::default() })
            }
            (Answer::Best(best), _) => {
                // A score above 1 would outweigh the pod's own preferences. A node that is left out gets none.
                let score = |host| Scored { host, score: 1 };
                serde_json::to_string(&Vec::from_iter(
                    BTreeSet::from_iter(&best).into_iter().map(score),
                ))
            }
            (Answer::NotOurs, Question::Prioritize(_)) => Ok("[]".into()),
            (Answer::Victims(victims), _) => self.victims(&victims),
            (Answer::NotOurs, Question::Preempt(victims)) => self.victims(victims),
            (Answer::Bound, _) | (Answer::NotOurs, Question::Bind(_)) => {
                Ok(json!({"Error": ""}).to_string())
            }
        };
        reply.map_err(|error| error.to_string())
    }

    fn victims(&self, victims: &Victims) -> serde_json::Result<String> {
        let on_node = |(node, uids): (&Name, &Vec<Name>)| {
            let pods = Some(uids.iter().cloned().map(|uid| Victim { uid }).collect());
            let budget_violations = self.budget_violations.get(node).copied().unwrap_or(0);
            (node.clone(), NodeVictims { pods, budget_violations })
        };
        serde_json::to_string(
            &json!({"NodeNameToMetaVictims": BTreeMap::from_iter(victims.iter().map(on_node))}),
        )
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    fn about_a_pod(field: &str, value: Value) -> Vec<u8> {
        json!({"Pod": {"metadata": {"namespace": "a", "name": "b", "uid": "c"}}, field: value})
            .to_string()
            .into()
    }

    #[test]
    fn corrected_victims_keep_the_schedulers_count_of_budget_violations() {
        let proposed =
            json!({"n1": {"Pods": [{"UID": "u1"}], "NumPDBViolations": 1}, "n2": {"Pods": null}});
        let parsed = Verb::Preempt.parse(&about_a_pod("NodeNameToMetaVictims", proposed)).unwrap();
        assert_eq!(
            parsed.call.question,
            Question::Preempt([("n1".into(), vec!["u1".into()]), ("n2".into(), vec![])].into())
        );
        let reply =
            parsed.reply(Answer::Victims([("n1".into(), vec!["u2".into()])].into())).unwrap();
        let expected = json!({"NodeNameToMetaVictims": {"n1": {"Pods": [{"UID": "u2"}], "NumPDBViolations": 1}}});
        assert_eq!(serde_json::from_str::<Value>(&reply).unwrap(), expected);
    }

    #[test]
    fn a_bad_call_is_told_what_it_lacks() {
        let bind = json!({"PodNamespace": "a", "PodName": "../b", "PodUID": "c", "Node": "n"});
        for (verb, body, words) in [
            (Verb::Filter, b"{".to_vec(), "no filter call"),
            (Verb::Prioritize, b"{}".to_vec(), "no Pod"),
            (Verb::Filter, about_a_pod("Nodes", json!({"items": []})), "nodeCacheCapable"),
            (Verb::Bind, bind.to_string().into(), "name"),
        ] {
            let error = verb.parse(&body).err().unwrap();
            assert!(error.contains(words), "{error}");
        }
    }
}
