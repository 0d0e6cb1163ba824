//! Creates, updates and deletes the state that a workload's annotations ask for.

use gpuclaim_api::persistent_pod_state::PersistentPodState;
use gpuclaim_model::sticky::{Generation, Workload, generate};
use gpuclaim_service::Lenient;
use kube::Api;
use kube::runtime::controller::Action;

use crate::reconciler::{Calls, Failure, Mirror, Reconciler, Warned};

pub struct Generator {
    pub calls: Calls,
    pub workloads: Mirror<Workload>,
    pub states: Mirror<PersistentPodState>,
}

impl Reconciler for Generator {
    type Subject = Workload;
    type Memory = Warned;
    const JOB: &'static str = "sticky states";

    fn subjects(&self) -> &Mirror<Workload> {
        &self.workloads
    }

    async fn reconcile(&self, workload: Workload, warned: &mut Warned) -> Result<Action, Failure> {
        let generation = match self.states.view() {
            view if view.is_listed => generate(
                &workload,
                &Vec::from_iter(view.within(Some(&workload.namespace)).values()),
            ),
            _ => Generation::Nothing,
        };
        let api = Api::namespaced(self.calls.client.clone(), &workload.namespace);
        let (name, post) = (&workload.target.name, Calls::post_params());
        match generation {
            Generation::Nothing => {}
            Generation::Create(state) => {
                self.calls
                    .write("create a PersistentPodState", api.create(&post, &Lenient(state)))
                    .await?;
            }
            Generation::Replace(state) => {
                self.calls
                    .write("update a PersistentPodState", api.replace(name, &post, &Lenient(state)))
                    .await?;
            }
            Generation::Delete(state) => {
                let unchanged = Calls::if_unchanged(&state.metadata);
                self.calls
                    .write("delete a PersistentPodState", api.delete(name, &unchanged))
                    .await?;
            }
            Generation::Refuse(why) => {
                self.calls.warn(warned, &workload.reference(), "StateNotGenerated", why).await?;
                return Ok(Action::await_change());
            }
        }
        *warned = Warned::default();
        Ok(Action::await_change())
    }
}
