//! Packs one binary into an OCI image archive. Nothing of the clock, the user or the machine enters.

use std::io::Write;

use anyhow::Result;
use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

pub struct Image {
    pub bytes: Vec<u8>,
    /// Of the manifest: what follows `@` in a reference to the image.
    pub digest: String,
}

pub fn pack(name: &str, version: &str, architecture: &str, binary: &[u8]) -> Result<Image> {
    let files = tar_of(&[(name.to_owned(), binary.to_vec())], 0o755)?;
    let mut layer = GzEncoder::new(Vec::new(), Compression::default());
    layer.write_all(&files)?;
    let layer = layer.finish()?;

    let config = text(json!({
        "architecture": architecture,
        "os": "linux",
        "created": "1970-01-01T00:00:00Z",
        "config": {
            "User": "65532:65532",
            "Entrypoint": [format!("/{name}")],
            "Labels": {
                "org.opencontainers.image.title": name,
                "org.opencontainers.image.version": version,
                "org.opencontainers.image.licenses": env!("CARGO_PKG_LICENSE"),
            },
        },
        "rootfs": {"type": "layers", "diff_ids": [digest(&files)]},
    }));
    let manifest = text(json!({
        "schemaVersion": 2,
        "mediaType": media_type("manifest.v1+json"),
        "config": descriptor("config.v1+json", &config),
        "layers": [descriptor("layer.v1.tar+gzip", &layer)],
    }));
    let mut entry = descriptor("manifest.v1+json", &manifest);
    entry["platform"] = json!({"architecture": architecture, "os": "linux"});
    entry["annotations"] = json!({
        "org.opencontainers.image.ref.name": version,
        // The name under which containerd, and so kind, imports it.
        "io.containerd.image.name": format!("docker.io/library/{name}:{version}"),
    });
    let index =
        json!({"schemaVersion": 2, "mediaType": media_type("index.v1+json"), "manifests": [entry]});
    // Docker's classic image store reads only this.
    let for_docker = json!([{
        "Config": blob_path(&config),
        "RepoTags": [format!("{name}:{version}")],
        "Layers": [blob_path(&layer)],
    }]);

    let digest = digest(&manifest);
    let mut files = vec![
        ("oci-layout".to_owned(), text(json!({"imageLayoutVersion": "1.0.0"}))),
        ("index.json".to_owned(), text(index)),
        ("manifest.json".to_owned(), text(for_docker)),
    ];
    files.extend([manifest, config, layer].map(|blob| (blob_path(&blob), blob)));
    Ok(Image { bytes: tar_of(&files, 0o644)?, digest })
}

fn tar_of(files: &[(String, Vec<u8>)], mode: u32) -> Result<Vec<u8>> {
    let mut tar = tar::Builder::new(Vec::new());
    for (path, bytes) in files {
        let mut header = tar::Header::new_ustar();
        header.set_entry_type(tar::EntryType::Regular);
        header.set_size(bytes.len() as u64);
        header.set_mode(mode);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(0);
        tar.append_data(&mut header, path, bytes.as_slice())?;
    }
    Ok(tar.into_inner()?)
}

fn text(mut document: Value) -> Vec<u8> {
    document.sort_all_objects();
    document.to_string().into_bytes()
}

fn descriptor(kind: &str, blob: &[u8]) -> Value {
    json!({"mediaType": media_type(kind), "digest": digest(blob), "size": blob.len()})
}

fn media_type(kind: &str) -> String {
    format!("application/vnd.oci.image.{kind}")
}

fn blob_path(blob: &[u8]) -> String {
    format!("blobs/{}", digest(blob).replace(':', "/"))
}

fn digest(blob: &[u8]) -> String {
    format!("sha256:{:x}", Sha256::digest(blob))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::io::Read;

    use flate2::read::GzDecoder;

    use super::*;

    /// Each file's mode and content. None may have an owner or a time.
    fn files(tar: &[u8]) -> BTreeMap<String, (u32, Vec<u8>)> {
        let read = |entry: std::io::Result<tar::Entry<'_, &[u8]>>| {
            let (mut entry, mut bytes) = (entry.unwrap(), Vec::new());
            entry.read_to_end(&mut bytes).unwrap();
            let header = entry.header();
            assert_eq!([header.uid(), header.gid(), header.mtime()].map(Result::unwrap), [0; 3]);
            (entry.path().unwrap().display().to_string(), (header.mode().unwrap(), bytes))
        };
        tar::Archive::new(tar).entries().unwrap().map(read).collect()
    }

    #[test]
    fn the_digests_lead_from_the_index_to_the_binary_alone() {
        let image = pack("service", "1.2.3", "arm64", b"program").unwrap();
        let archive = files(&image.bytes);
        let parse = |bytes: &[u8]| serde_json::from_slice::<Value>(bytes).unwrap();
        let follow = |descriptor: &Value| {
            let hash = descriptor["digest"].as_str().unwrap().strip_prefix("sha256:").unwrap();
            let blob = &archive[&format!("blobs/sha256/{hash}")].1;
            assert_eq!(format!("{:x}", Sha256::digest(blob)), hash);
            assert_eq!(descriptor["size"], blob.len());
            blob.as_slice()
        };

        let entry = &parse(&archive["index.json"].1)["manifests"][0];
        assert_eq!(entry["digest"], image.digest);
        let manifest = parse(follow(entry));
        let config = parse(follow(&manifest["config"]));
        assert_eq!(config["config"]["Entrypoint"], json!(["/service"]));
        assert_eq!(config["config"]["User"], "65532:65532");

        let (mut gzip, mut layer) = (GzDecoder::new(follow(&manifest["layers"][0])), Vec::new());
        gzip.read_to_end(&mut layer).unwrap();
        assert_eq!(gzip.header().unwrap().mtime(), 0);
        assert_eq!(config["rootfs"]["diff_ids"], json!([digest(&layer)]));
        assert_eq!(files(&layer), [("service".into(), (0o755, b"program".into()))].into());
    }

    #[test]
    fn the_bytes_follow_from_the_binary() {
        let bytes = |binary| pack("service", "1.2.3", "amd64", binary).unwrap().bytes;
        assert_eq!(bytes(b"one"), bytes(b"one"));
        assert_ne!(bytes(b"one"), bytes(b"two"));
    }
}
