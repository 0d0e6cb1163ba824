//! OCI archives of images with one binary. Nothing of the clock, the user or the machine enters.

use std::fs::{self, File};
use std::io::{BufReader, Write};
use std::path::Path;

use anyhow::{Context, Result};
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

pub struct Image {
    pub bytes: Vec<u8>,
    /// Of the manifest: what follows `@` in a reference to the image.
    pub digest: String,
}

pub fn pack(name: &str, version: &str, architecture: &str, binary: &[u8]) -> Result<Image> {
    let (mut entry, [manifest, config, layer]) = blobs(name, version, architecture, binary)?;
    entry["annotations"] = json!({
        "org.opencontainers.image.ref.name": version,
        // The name under which containerd, and so kind, imports it.
        "io.containerd.image.name": format!("docker.io/library/{name}:{version}"),
    });
    // Docker's classic image store reads only this.
    let for_docker = json!([{
        "Config": blob_path(&config),
        "RepoTags": [format!("{name}:{version}")],
        "Layers": [blob_path(&layer)],
    }]);

    let digest = digest(&manifest);
    let mut files = layout(entry);
    files.push(("manifest.json".to_owned(), text(for_docker)));
    files.extend([manifest, config, layer].map(|blob| (blob_path(&blob), blob)));
    Ok(Image { bytes: tar_of(&files, 0o644)?, digest })
}

/// One image with a binary for each architecture, as a registry serves it under one tag.
pub fn pack_multiarch(name: &str, version: &str, binaries: &[(&str, Vec<u8>)]) -> Result<Image> {
    let (mut entries, mut all) = (Vec::new(), Vec::new());
    for (architecture, binary) in binaries {
        let (entry, blobs) = blobs(name, version, architecture, binary)?;
        entries.push(entry);
        all.extend(blobs);
    }
    let platforms = index(&entries);
    let mut entry = descriptor("index.v1+json", &platforms);
    entry["annotations"] = json!({"org.opencontainers.image.ref.name": version});

    let digest = digest(&platforms);
    all.push(platforms);
    let mut files = layout(entry);
    files.extend(all.into_iter().map(|blob| (blob_path(&blob), blob)));
    Ok(Image { bytes: tar_of(&files, 0o644)?, digest })
}

/// Takes one architecture's binary out of what [`pack_multiarch`] wrote, and puts it in `folder`.
pub fn unpack(archive: &Path, architecture: &str, folder: &Path) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    tar::Archive::new(File::open(archive)?).unpack(&scratch)?;
    let open = |descriptor: &Value| -> Result<BufReader<File>> {
        let digest = descriptor["digest"].as_str().context("a descriptor has no digest")?;
        Ok(BufReader::new(File::open(scratch.path().join("blobs").join(digest.replace(':', "/")))?))
    };
    let top: Value = serde_json::from_slice(&fs::read(scratch.path().join("index.json"))?)?;
    let platforms: Value = serde_json::from_reader(open(&top["manifests"][0])?)?;
    let entry = (platforms["manifests"].as_array().into_iter().flatten())
        .find(|entry| entry["platform"]["architecture"] == architecture)
        .with_context(|| format!("{} has no image for {architecture}", archive.display()))?;
    let manifest: Value = serde_json::from_reader(open(entry)?)?;
    Ok(tar::Archive::new(GzDecoder::new(open(&manifest["layers"][0])?)).unpack(folder)?)
}

/// Returns the image's entry for an index, and its manifest, configuration and layer.
fn blobs(
    name: &str,
    version: &str,
    architecture: &str,
    binary: &[u8],
) -> Result<(Value, [Vec<u8>; 3])> {
    let files = tar_of(&[(name.to_owned(), binary.to_vec())], 0o755)?;
    let layer = gzip(&files)?;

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
    Ok((entry, [manifest, config, layer]))
}

/// The two files at the top of an archive.
fn layout(entry: Value) -> Vec<(String, Vec<u8>)> {
    vec![
        ("oci-layout".to_owned(), text(json!({"imageLayoutVersion": "1.0.0"}))),
        ("index.json".to_owned(), index(&[entry])),
    ]
}

fn index(entries: &[Value]) -> Vec<u8> {
    text(
        json!({"schemaVersion": 2, "mediaType": media_type("index.v1+json"), "manifests": entries}),
    )
}

pub fn gzip(bytes: &[u8]) -> Result<Vec<u8>> {
    let mut packed = GzEncoder::new(Vec::new(), Compression::default());
    packed.write_all(bytes)?;
    Ok(packed.finish()?)
}

fn tar_of(files: &[(String, Vec<u8>)], mode: u32) -> Result<Vec<u8>> {
    let mut tar = tar::Builder::new(Vec::new());
    for (path, bytes) in files {
        append(&mut tar, path, bytes, mode)?;
    }
    Ok(tar.into_inner()?)
}

/// Adds a file that has no owner and no time.
pub fn append(tar: &mut tar::Builder<Vec<u8>>, path: &str, bytes: &[u8], mode: u32) -> Result<()> {
    let mut header = tar::Header::new_ustar();
    header.set_entry_type(tar::EntryType::Regular);
    header.set_size(bytes.len() as u64);
    header.set_mode(mode);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(0);
    Ok(tar.append_data(&mut header, path, bytes)?)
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
    fn each_architecture_gets_its_own_binary() {
        let folder = tempfile::tempdir().unwrap();
        let (folder, archive) = (folder.path(), folder.path().join("image.tar"));
        let binaries = [("amd64", b"one".to_vec()), ("arm64", b"two".to_vec())];
        fs::write(&archive, pack_multiarch("service", "1.2.3", &binaries).unwrap().bytes).unwrap();
        for (architecture, binary) in binaries {
            unpack(&archive, architecture, folder).unwrap();
            assert_eq!(fs::read(folder.join("service")).unwrap(), binary);
        }
        let error = unpack(&archive, "s390x", folder).unwrap_err();
        assert!(error.to_string().ends_with("has no image for s390x"), "{error}");
    }

    #[test]
    fn the_bytes_follow_from_the_binary() {
        let bytes = |binary| pack("service", "1.2.3", "amd64", binary).unwrap().bytes;
        assert_eq!(bytes(b"one"), bytes(b"one"));
        assert_ne!(bytes(b"one"), bytes(b"two"));
    }
}
