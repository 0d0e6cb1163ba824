//! Whether a claim's `spec.for` can have any effect. If not, the claim is paid for and its VM is not protected.

use crate::objects::{Claim, Class, Vm, Vmi};
use crate::words::listed;

/// Why the VM that the claim is `for` would never use it. `vm` and `vmi` are the objects of that name, and `tied`
/// are the claims that are `for` it.
pub(crate) fn obstacle_to_tie<'a>(
    claim: &Claim,
    class: Option<&Class>,
    vm: Option<&Vm>,
    vmi: Option<&Vmi>,
    tied: impl Iterator<Item = &'a Claim>,
) -> Option<String> {
    let name = claim.for_vm.as_ref()?;
    if let Some(class) = class.filter(|class| class.is_dra()) {
        return Some(format!(
            "Class {} has DRA devices, which spec.for cannot give to a VM. Order the claim without it, and name the claim in the VM's annotation, as `kubectl gpu attach {} vm/{name}` does",
            class.name(),
            claim.name()
        ));
    }
    let Some(vm) = vm else {
        return Some(format!(
            "There is no VirtualMachine {name}, so the claim holds its GPUs for nobody. Create that VM, or order anew with the right name"
        ));
    };
    if !vm.is_raw() {
        return vm.named_claims().all(|named| named != claim.name()).then(|| {
            format!("VirtualMachine {name} names other claims in its annotation, so it does not use this one. Name this one there, or delete it")
        });
    }
    let devices = if vm.has_instancetype { &vmi?.devices } else { &vm.devices };
    let (class, resource) = (class?.name(), &class?.spec.resource);
    if devices.get(resource) > 0 {
        let is_earlier = |other: &&Claim| {
            other.class == claim.class
                && other.name() != claim.name()
                && !other.meta.is_deleting
                && !other.is_expired()
                && (claim.meta.uid.is_empty()
                    || (other.meta.created, other.name()) < (claim.meta.created, claim.name()))
        };
        let others: Vec<_> = tied.filter(is_earlier).collect();
        let is_spare = others.iter().map(|it| it.count).sum::<u64>() >= devices.get(resource);
        return is_spare.then(|| {
            format!(
                "VirtualMachine {name} has all the GPUs that it asks for from {}. It does not need claim {}, but cannot start until that is booked on the same node. Delete one of them",
                listed(others.iter().map(|it| it.name())),
                claim.name()
            )
        });
    }
    let asked = if devices.is_empty() { "no GPU".into() } else { listed(devices.names()) };
    Some(format!(
        "VirtualMachine {name} asks for {asked}, but class {class} offers {resource}, so the VM does not use this claim. Order the class that the VM asks for, or attach the claim to it"
    ))
}
