use std::time::Duration;

use gpuclaim_model::{RawResourceNames, WhenNotReady};

use super::*;

fn load(file: &str, variables: &[(&str, &str)], flags: &[&str]) -> Result<Settings, String> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("settings.yaml");
    std::fs::write(&path, file).unwrap();
    let variables = variables.iter().map(|(name, value)| (name.into(), value.into()));
    let flags: Vec<_> = flags.iter().map(|flag| flag.to_string()).collect();
    Settings::load(Some(&path), variables, &flags)
        .map_err(|error| error.to_string().replace(path.to_str().unwrap(), "FILE"))
}

#[test]
fn a_file_that_says_nothing_gives_the_defaults() {
    for file in [
        "",
        "---\n",
        "# nothing yet\r\n",
        "{}",
        "\u{feff}enabled: true",
        "exemptNamespaces:\nkubevirt:\n",
    ] {
        assert_eq!(load(file, &[("HOME", "/")], &[]), Ok(Settings::default()), "{file:?}");
    }
}

#[test]
fn a_comment_ends_at_any_kind_of_line_end() {
    for end in ["\n", "\r\n", "\r"] {
        let file = format!("# Ours{end}enabled: false{end}");
        assert!(!load(&file, &[], &[]).unwrap().rules.enabled, "{file:?}");
    }
}

#[test]
fn each_layer_wins_over_the_one_before() {
    let file =
        "rawResourceNames: forbidden\nlostCapacityGrace: 1m\nkubevirt: {namespace: from-file}\n";
    let variables = [
        ("GPUCLAIM_LOST_CAPACITY_GRACE", "2m"),
        ("GPUCLAIM_KUBEVIRT__NAMESPACE", "from-variable"),
        ("GPUCLAIM_WHEN_NOT_READY", "Deny"),
    ];
    let expected = Rules {
        raw_resource_names: RawResourceNames::Forbidden,
        lost_capacity_grace: Duration::from_secs(120),
        kubevirt_namespace: "from-flag".into(),
        when_not_ready: WhenNotReady::Deny,
        ..Rules::default()
    };
    assert_eq!(
        load(file, &variables, &["kubevirt.namespace=from-flag"]).unwrap().rules(),
        expected
    );
}

#[test]
fn every_key_reads_back_what_it_shows() {
    for key in KEYS {
        let file = format!("{}: {}", key.name, (key.get)(&Settings::default()));
        assert_eq!(load(&file, &[], &[]), Ok(Settings::default()), "{file}");
    }
}

#[test]
fn the_printed_settings_are_a_file_that_gives_the_same_settings() {
    let file =
        "repack: {enabled: false}\npersistentPodState: {workloads: [{group: a.io, kind: A}]}";
    for duration in ["0s", "1500ms", "90s", "999999d", "1d2h3m4s5ms"] {
        let settings = load(file, &[], &[&format!("starvationAfter={duration}")]).unwrap();
        assert_eq!(
            load(&format!("{:#}", settings.to_json()), &[], &[]),
            Ok(settings),
            "{duration}"
        );
    }
}

#[test]
fn lists_may_be_written_in_any_usual_way() {
    let expected = load("exemptNamespaces: [a, b]", &[], &[]).unwrap();
    assert_eq!(Vec::from_iter(&expected.rules.exempt_namespaces), ["a", "b"]);
    for text in ["a,b", " a , b,", "{a,b}", "[a, b]", r#"["a","b"]"#] {
        assert_eq!(
            load("", &[("GPUCLAIM_EXEMPT_NAMESPACES", text)], &[]).as_ref(),
            Ok(&expected),
            "{text}"
        );
    }
    assert!(load("", &[], &["exemptNamespaces="]).unwrap().rules.exempt_namespaces.is_empty());
}

#[test]
fn workloads_may_be_kruises_whitelist() {
    let whitelist =
        r#"{"Workloads": [{"Group": "apps.example.io", "Version": "v1", "Kind": "Fleet"}]}"#;
    for workloads in
        ["[{group: apps.example.io, kind: Fleet}]", whitelist, &format!("'{whitelist}'")]
    {
        let settings =
            load(&format!("persistentPodState:\n  workloads: {workloads}"), &[], &[]).unwrap();
        let expected = Workload { group: "apps.example.io".into(), kind: "Fleet".into() };
        assert_eq!(settings.persistent_pod_state.workloads, [expected], "{workloads}");
    }
}

#[test]
fn a_mistake_in_the_file_names_the_key_and_the_mend() {
    for (file, message) in [
        (
            "rawResourcenames: booked",
            r#"unknown setting "rawResourcenames" in FILE: did you mean `rawResourceNames`?"#,
        ),
        (
            "kubevirt: {namspace: x}",
            r#""kubevirt.namspace" in FILE: did you mean `kubevirt.namespace`?"#,
        ),
        (
            "colour:",
            r#"unknown setting "colour" in FILE: the settings are enabled, rawResourceNames, "#,
        ),
        ("kubevirt: x", "`kubevirt` in FILE: it is a group of keys, such as `kubevirt.namespace`"),
        ("enabled: maybe", r#"bad value for `enabled` in FILE: "maybe" is neither true nor false"#),
        (
            "whenNotReady: wait",
            "`whenNotReady` in FILE: unknown choice `wait`, expected `gate` or `deny`",
        ),
        ("lostCapacityGrace: 300", "bad value for `lostCapacityGrace` in FILE: "),
        (
            "resourceNamePrefixes: [nvidia.com]",
            "is not a prefix such as nvidia.com/ (with the slash)",
        ),
        ("resourceNames: [\"a/b' || true\"]", "is not a resource name such as nvidia.com/gpu"),
        ("exemptNamespaces: [007]", "YAML reads it as the number 7; put it in quotes"),
        ("kubevirt: {namespace: 1e3}", "YAML reads it as the number 1000; put it in quotes"),
        ("exemptNamespaces: [Kube System]", "is not a namespace name"),
        (
            "persistentPodState: {workloads: [{group: apps/v1, kind: X}]}",
            r#"entry 1: "apps/v1" is not an API group"#,
        ),
        ("enabled: true\nenabled: false", "duplicated key"),
        ("- enabled", "cannot read the settings in FILE: it is not one YAML map"),
    ] {
        let error = load(file, &[], &[]).unwrap_err();
        assert!(error.contains(message), "{file}: {error}");
    }
}

#[test]
fn a_mistake_in_a_variable_or_flag_names_it() {
    let variable = |name, value| load("", &[(name, value)], &[]).unwrap_err();
    assert!(variable("GPUCLAIM_ENABLE", "true").ends_with("did you mean `GPUCLAIM_ENABLED`?"));
    assert!(
        variable("GPUCLAIM_WEBHOOK_SERVICE_HOST", "10.0.0.1")
            .ends_with("`enableServiceLinks: false`")
    );
    assert!(
        variable("GPUCLAIM_ENABLED", "2x")
            .starts_with("bad value for `enabled` in GPUCLAIM_ENABLED")
    );
    assert_eq!(
        load("", &[], &["enabled"]).unwrap_err(),
        r#"--set "enabled" has no value: write --set KEY=VALUE"#
    );
}
