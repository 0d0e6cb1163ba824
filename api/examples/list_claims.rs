//! Lists the claims of all namespaces, in the cluster that `kubectl` would talk to.

use gpuclaim_api::GPUClaim;
use kube::{Api, Client, ResourceExt};

#[tokio::main]
async fn main() -> Result<(), kube::Error> {
    let claims = Api::<GPUClaim>::all(Client::try_default().await?);
    for claim in claims.list(&Default::default()).await? {
        let (namespace, name) = (claim.namespace().unwrap_or_default(), claim.name_any());
        let (spec, phase) = (&claim.spec, claim.phase());
        println!("{namespace}/{name}: {} of {}, {phase:?}", spec.count, spec.class_name);
    }
    Ok(())
}
