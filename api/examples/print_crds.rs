//! Prints the custom resource definitions as a JSON array.

fn main() -> serde_json::Result<()> {
    serde_json::to_writer_pretty(std::io::stdout().lock(), &gpuclaim_api::crds())
}
