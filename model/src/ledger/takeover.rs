//! The units of a running consumer that a claim could take over where they are.

use super::{Account, Consumer, Ledger, Limit, Purchase};
use crate::objects::{Claim, Name};

pub(crate) struct Takeover<'a> {
    pub node: &'a Name,
    /// How many of the claim's units the consumer uses already.
    pub in_use: u64,
    /// The template claim that holds some of those, and how many.
    pub template: Option<(&'a Claim, u64)>,
    /// What budgets must have room for, if the claim is not charged yet.
    pub purchase: Purchase,
}

impl Ledger {
    pub(crate) fn takeover<'a>(
        &'a self,
        consumer: &Consumer<'a>,
        claim: &Claim,
    ) -> Option<Takeover<'a>> {
        let (id, units) = (consumer.id(), claim.units());
        let node = consumer.ungated.iter().find_map(|pod| pod.node.as_ref())?;
        let resource = self.resource_of(&claim.class)?;
        let uncovered =
            units.min(self.share(&id, &Account::Unclaimed(node.clone(), resource.clone())));
        let stands_in = |other: &&Claim| {
            other.is_template
                && other.home() == Some(node)
                && self.resource_of(&other.class) == Some(resource)
        };
        let template = (self.claims_of(&id).find(stands_in))
            .filter(|_| consumer.annotation.is_none() && !claim.is_template)
            .map(|template| (template, template.status.held.min(units - uncovered)))
            .filter(|(_, given)| *given > 0);
        let in_use = uncovered + template.map_or(0, |(_, given)| given);

        let mut purchase = Purchase::default();
        purchase.ask([Limit::Total, Limit::Class(claim.class.clone())], units);
        purchase.ask([Limit::Raw(resource.clone())], units - in_use);
        if let Some((template, given)) = template {
            purchase.give_back([Limit::Total, Limit::Class(template.class.clone())], given);
        }
        (in_use > 0).then_some(Takeover { node, in_use, template, purchase })
    }
}
