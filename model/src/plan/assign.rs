//! Asks for an assignment, and notes what could change the answer.

use super::{Planner, Wake};
use crate::ledger::{Shortfall, Signal, Supply};
use crate::objects::{Key, Kind, Name, VolumeClaim};
use crate::schedule::{self, Assignment, Blocked, Misfit, Request};
use crate::wait::Wait;

impl<'a> Planner<'a> {
    pub(super) fn assign(&mut self, request: &Request<'a>) -> Result<Assignment<'a>, Wait> {
        let assigned = schedule::assign(self.ledger, request);
        if request.parts.iter().any(|part| part.unpaid() > 0) {
            self.wake_on_object(Kind::Namespace, &Key::cluster(request.namespace.clone()));
        }
        self.wake_after(request, assigned)
    }

    pub(super) fn place(&mut self, request: &Request<'_>) -> Result<Name, Wait> {
        self.wake_after(request, schedule::place(self.ledger, request))
    }

    pub(super) fn wake_after<T>(
        &mut self,
        request: &Request<'_>,
        answer: Result<T, Blocked>,
    ) -> Result<T, Wait> {
        if matches!(answer, Ok(_) | Err(Blocked::StaysOnCordon { .. } | Blocked::NoNode { .. }))
            || !self.ledger.rules.enabled
        {
            for home in request.parts.iter().filter_map(|part| part.home()) {
                self.wake_on(Signal::Node(home.clone()));
            }
        }
        match &answer {
            Err(Blocked::Budget(Shortfall::Exceeded { budget, limit, net, .. })) => {
                let supply = Supply::Budget(budget.clone(), limit.clone());
                self.plan.wakes.push(Wake::Supply(supply, *net));
            }
            Err(Blocked::NoNode { nearest, .. }) => self.wake_on_room(request, nearest),
            _ => {}
        }
        answer.map_err(Wait::from)
    }

    pub(super) fn wake_on_room(&mut self, request: &Request<'_>, misfit: &Misfit) {
        let all = request.units(|_| true);
        for class in request.parts.iter().map(|part| part.class) {
            let name = class.name();
            let supply = if request.is_repair { Supply::Units } else { Supply::OpenUnits };
            if request.confined_to.is_none() {
                self.plan
                    .wakes
                    .push(Wake::Supply(supply(name.clone()), all.get(&class.spec.resource)));
            }
            match misfit {
                Misfit::Units | Misfit::Earmarked => {}
                Misfit::Resource(_) => [Signal::Room, Signal::Nodes]
                    .into_iter()
                    .for_each(|it| self.wake_on(it(name.clone()))),
                _ => self.wake_on(Signal::Nodes(name.clone())),
            }
        }
        request
            .claims()
            .flat_map(|claim| claim.earmark().into_iter().chain(claim.lost_on()))
            .for_each(|it| self.wake_on(Signal::Node(it.clone())));
        self.wake_on_volumes(request);
    }

    pub(super) fn wake_on_volumes(&mut self, request: &Request<'_>) {
        let remembered = request.remembered.iter().map(|it| &it.needs.volumes);
        for names in request.needs.map(|needs| &needs.volumes).into_iter().chain(remembered) {
            self.wake_on_volume_claims(&request.namespace, names);
        }
    }

    pub(super) fn wake_on_volume_claims(&mut self, namespace: &Name, names: &[Name]) {
        for name in names {
            let key = Key::new(namespace.clone(), name.clone());
            self.wake_on_object(Kind::VolumeClaim, &key);
            if let Some(volume) =
                self.ledger.get::<VolumeClaim>(&key).and_then(|claim| claim.volume.clone())
            {
                self.wake_on_object(Kind::Volume, &Key::cluster(volume));
            }
        }
    }
}
