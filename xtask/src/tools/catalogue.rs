//! The tools, their pinned versions, and where each is published.

pub const KUBERNETES_VERSION: &str = "1.34.3";

/// In the three patterns, `{name}`, `{version}`, `{os}` and `{arch}` stand for those, as Go has them.
/// `{target}` is Rust's name for the platform.
pub struct Tool {
    pub name: &'static str,
    pub version: &'static str,
    pub package: Package,
    /// The release download, without `https://`.
    pub download: &'static str,
    /// The checksum file beside it; `{file}` is the download's own name.
    pub checksums: &'static str,
    /// Where the program is, if the download is a `.tar.gz`.
    pub member: Option<&'static str>,
}

pub enum Package {
    Conda(&'static str),
    /// For a tool that conda-forge lacks.
    Debian(&'static str),
}

const fn kubernetes(name: &'static str, conda_package: &'static str) -> Tool {
    Tool {
        name,
        version: KUBERNETES_VERSION,
        package: Package::Conda(conda_package),
        download: "dl.k8s.io/release/v{version}/bin/{os}/{arch}/{name}",
        checksums: "{file}.sha256",
        member: None,
    }
}

pub const API_SERVER: Tool = kubernetes("kube-apiserver", "kubernetes-server");
pub const CONTROLLER_MANAGER: Tool = kubernetes("kube-controller-manager", "kubernetes-server");
pub const SCHEDULER: Tool = kubernetes("kube-scheduler", "kubernetes-server");
pub const KUBECTL: Tool = kubernetes("kubectl", "kubernetes-client");

pub const ETCD: Tool = Tool {
    name: "etcd",
    version: "3.4.16",
    package: Package::Conda("etcd"),
    download: "github.com/etcd-io/etcd/releases/download/v{version}/etcd-v{version}-{os}-{arch}.tar.gz",
    checksums: "SHA256SUMS",
    member: Some("etcd-v{version}-{os}-{arch}/etcd"),
};

pub const HELM: Tool = Tool {
    name: "helm",
    version: "4.2.0",
    package: Package::Conda("kubernetes-helm"),
    download: "get.helm.sh/helm-v{version}-{os}-{arch}.tar.gz",
    checksums: "{file}.sha256sum",
    member: Some("{os}-{arch}/helm"),
};

pub const KIND: Tool = Tool {
    name: "kind",
    version: "0.31.0",
    package: Package::Conda("kubernetes-kind"),
    download: "github.com/kubernetes-sigs/kind/releases/download/v{version}/kind-{os}-{arch}",
    checksums: "{file}.sha256sum",
    member: None,
};

pub const PROMTOOL: Tool = Tool {
    name: "promtool",
    version: "2.42.0",
    package: Package::Debian("prometheus"),
    download: "github.com/prometheus/prometheus/releases/download/v{version}/prometheus-{version}.{os}-{arch}.tar.gz",
    checksums: "sha256sums.txt",
    member: Some("prometheus-{version}.{os}-{arch}/promtool"),
};

pub const ACTIONLINT: Tool = Tool {
    name: "actionlint",
    version: "1.7.12",
    package: Package::Conda("actionlint"),
    download: "github.com/rhysd/actionlint/releases/download/v{version}/actionlint_{version}_{os}_{arch}.tar.gz",
    checksums: "actionlint_{version}_checksums.txt",
    member: Some("actionlint"),
};

pub const CARGO_DENY: Tool = Tool {
    name: "cargo-deny",
    version: "0.19.0",
    package: Package::Conda("cargo-deny"),
    download: "github.com/EmbarkStudios/cargo-deny/releases/download/{version}/cargo-deny-{version}-{target}.tar.gz",
    checksums: "{file}.sha256",
    member: Some("cargo-deny-{version}-{target}/cargo-deny"),
};

pub const SYFT: Tool = Tool {
    name: "syft",
    version: "1.44.0",
    package: Package::Conda("syft"),
    download: "github.com/anchore/syft/releases/download/v{version}/syft_{version}_{os}_{arch}.tar.gz",
    checksums: "syft_{version}_checksums.txt",
    member: Some("syft"),
};

pub const LOCAL_CLUSTER: [&Tool; 6] =
    [&ETCD, &API_SERVER, &CONTROLLER_MANAGER, &SCHEDULER, &KUBECTL, &HELM];

pub const ALL: [&Tool; 11] = [
    &ETCD,
    &API_SERVER,
    &CONTROLLER_MANAGER,
    &SCHEDULER,
    &KUBECTL,
    &HELM,
    &KIND,
    &PROMTOOL,
    &ACTIONLINT,
    &CARGO_DENY,
    &SYFT,
];

/// This machine's architecture, as Go and container images name it.
pub fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}
