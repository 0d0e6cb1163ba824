//! Whether a claim's `spec.for` can have any effect. If not, the claim is paid for and its VM is not protected.

use crate::objects::{Claim, Class, Vm, Vmi};
use crate::words::listed;

/// Why the VM that the claim is `for` would never use it. `vm` and `vmi` are the objects of that name.
pub(crate) fn obstacle_to_tie(
    claim: &Claim,
    class: Option<&Class>,
    vm: Option<&Vm>,
    vmi: Option<&Vmi>,
) -> Option<String> {
    let name = claim.for_vm.as_ref()?;
    let Some(vm) = vm else {
        return Some(format!(
            "There is no VirtualMachine {name}, so the claim holds its GPUs for nobody. Create that VM, or order anew with the right name"
        ));
    };
    if vm.annotation.is_some() {
        return vm.named_claims().all(|named| named != claim.name()).then(|| {
            format!("VirtualMachine {name} names other claims in its annotation, so it does not use this one. Name this one there, or delete it")
        });
    }
    let devices = if vm.has_instancetype { &vmi?.devices } else { &vm.devices };
    let (class, resource) = (class?.name(), &class?.spec.resource);
    if devices.get(resource) > 0 {
        return None;
    }
    let asked = if devices.is_empty() { "no GPU".into() } else { listed(devices.names()) };
    Some(format!(
        "VirtualMachine {name} asks for {asked}, but class {class} offers {resource}, so the VM does not use this claim. Order the class that the VM asks for, or attach the claim to it"
    ))
}
