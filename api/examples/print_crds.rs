//! Prints the custom resource definitions as a JSON array.

fn main() -> serde_json::Result<()> {
    let mut crds = gpuclaim_api::crds();
    crds.push(gpuclaim_api::persistent_pod_state::crd());
    serde_json::to_writer_pretty(std::io::stdout().lock(), &crds)
}
