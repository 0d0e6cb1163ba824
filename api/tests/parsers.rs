//! The annotation and durations, as users type them.

use gpuclaim_api::annotation::{Claims, Entry};
use gpuclaim_api::parse_duration;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn named(name: &str) -> Entry {
    Entry::Claim(name.into())
}

fn template(count: u32) -> Entry {
    Entry::Template { class_name: "l40s".into(), count }
}

fn template_text(count: &str) -> String {
    format!(r#"{{"claimTemplate":{{"className":"l40s","count":{count}}}}}"#)
}

#[test]
fn both_spellings_parse_whatever_the_whitespace() {
    let cases = [
        ("train", vec![named("train")]),
        (" train ,\r\n\teval.v2\n", vec![named("train"), named("eval.v2")]),
        ("{index}-gpu", vec![named("{index}-gpu")]),
        (
            "\n[ {\"claim\" : \"train\"},\n {\"claimTemplate\":{\"className\":\"l40s\"}} ]\n",
            vec![named("train"), template(1)],
        ),
        (&format!("[{0},{0}]", template_text("512")), vec![template(512), template(512)]),
    ];
    for (text, entries) in cases {
        assert_eq!(text.parse::<Claims>().unwrap().entries(), entries, "{text}");
    }
}

#[test]
fn a_refusal_gives_the_position_the_cause_and_an_example() {
    let many: Vec<_> = (0..65).map(|number| format!("c{number}")).collect();
    let cases = [
        (" ", "names no claim"),
        ("[]", "names no claim"),
        (r#"[{"clam":"a"}]"#, "line 1 column 8: unknown field `clam`"),
        (r#"[{"claim":"a"}] x"#, "line 1 column 17: trailing characters"),
        (r#"[{"claim":"a","claim":"b"}]"#, "duplicate field"),
        (r#"{"claim":"a"}"#, "expected a sequence"),
        (r#"[["a",null]]"#, "expected an object"),
        (r#"[{"claim":"a"},{}]"#, "entry 2: it has neither"),
        (r#"[{"claim":"a","claimTemplate":{"className":"x"}}]"#, "entry 1: it has both"),
        (r#"[{"claimTemplate":{"className":"A.b"}}]"#, "is not a class's name"),
        (&format!("[{}]", template_text("0")), "count is 0"),
        (&format!("[{}]", template_text("-1")), "count is -1"),
        (&format!("[{}]", template_text("1.5")), "count is 1.5"),
        (&format!("[{}]", template_text("2147483647")), "count is 2147483647"),
        (
            &format!(r#"[{},{{"claim":"a"}}]"#, template_text("1024")),
            "entry 2: the entries add up to more than 1024",
        ),
        ("a, b, a", "entry 3: the claim \"a\" is named twice"),
        ("a,", "entry 2: the claim's name is empty"),
        ("a b", "commas go between names"),
        ("../pods", "is not a claim's name"),
        (&many.join(","), "more than 64 entries"),
        (&"a".repeat(300_000), "longer than"),
    ];
    for (text, cause) in cases {
        let message = text.parse::<Claims>().unwrap_err().to_string();
        assert!(message.contains(cause) && message.contains(r#"[{"claim":"train"}"#), "{message}");
    }
}

#[test]
fn index_is_the_ordinal_and_needs_one() {
    let parse = |text: &str, ordinal| text.parse::<Claims>().unwrap().with_ordinal(ordinal);
    assert_eq!(
        parse("gpu-{index}, all", Some(12)).unwrap().entries(),
        [named("gpu-12"), named("all")]
    );
    assert!(
        parse("gpu-{index}", None).unwrap_err().to_string().contains("only in a StatefulSet's pod")
    );
    assert!(parse("gpu-{index}, gpu-1", Some(1)).unwrap_err().to_string().contains("named twice"));
}

#[test]
fn durations_add_up_their_parts() {
    let cases =
        [("500ms", 500), ("0s", 0), ("30m", 1_800_000), ("1h30m", 5_400_000), ("7d", 604_800_000)];
    for (text, milliseconds) in cases {
        assert_eq!(parse_duration(text).unwrap().as_millis(), milliseconds, "{text}");
    }
    for text in ["", "5", "m", "-5m", "1.5h", "5 m", "5M", "1234567s", "1s1s1s1s1s1s"] {
        assert!(parse_duration(text).unwrap_err().to_string().contains("such as 30m"), "{text}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_text_round_trips_or_gets_a_short_plain_refusal(
        text in prop_oneof!["(?s).{0,300}", "[a-c,. -]{0,12}", r#"\[(\{"(claim|.{0,200})":"[a-c\\n]{0,3}"\},?){0,3}\]"#],
    ) {
        match text.parse::<Claims>() {
            Ok(claims) => prop_assert_eq!(claims.to_string().parse(), Ok(claims)),
            Err(error) => {
                let message = error.to_string();
                prop_assert!(message.len() < 2000 && !message.contains(char::is_control), "{message:?}");
            }
        }
    }

    #[test]
    fn an_annotation_with_any_bytes_spliced_in_stays_within_the_limits_or_is_refused(
        sample in prop::sample::select(vec![
            "train, gpu-{index}".to_owned(),
            format!(r#"[{{"claim":"a"}},{},{}]"#, template_text("999"), template_text("24")),
        ]),
        at in any::<prop::sample::Index>(),
        cut in 0..3usize,
        noise in prop_oneof![prop::collection::vec(any::<u8>(), 0..20), prop::collection::vec(b'0'..=b'9', 0..2)],
        repeats in prop_oneof![4 => Just(1), 1 => 1..20_000usize],
    ) {
        let mut bytes = sample.into_bytes();
        let start = at.index(bytes.len() + 1);
        bytes.splice(start..(start + cut).min(bytes.len()), noise.repeat(repeats));
        match String::from_utf8_lossy(&bytes).parse::<Claims>() {
            Ok(claims) => {
                let units = |entry: &Entry| if let Entry::Template { count, .. } = entry { *count } else { 1 };
                prop_assert!((1..=1024).contains(&claims.entries().iter().map(units).sum::<u32>()));
                prop_assert_eq!(claims.to_string().parse(), Ok(claims));
            }
            Err(error) => prop_assert!(error.to_string().len() < 2000),
        }
    }

    #[test]
    fn whatever_the_schema_accepts_as_a_duration_is_the_sum_of_its_parts(
        parts in prop::collection::vec(
            ("[0-9]{1,6}", prop::sample::select(vec![("ms", 1), ("s", 1000), ("m", 60_000), ("h", 3_600_000), ("d", 86_400_000)])),
            1..=5,
        ),
    ) {
        let text: String = parts.iter().map(|(digits, (unit, _))| format!("{digits}{unit}")).collect();
        let sum: u128 = parts.iter().map(|(digits, (_, factor))| digits.parse::<u128>().unwrap() * factor).sum();
        prop_assert_eq!(parse_duration(&text).map(|duration| duration.as_millis()), Ok(sum));
    }

    #[test]
    fn any_text_is_a_duration_or_gets_a_short_refusal(text in prop_oneof!["(?s).{0,100}", "([0-9]{0,8}[smhd]{0,2}){0,7}"]) {
        match parse_duration(&text) {
            Ok(duration) => prop_assert_eq!(duration.is_zero(), !text.contains(|digit| ('1'..='9').contains(&digit))),
            Err(error) => prop_assert!(error.to_string().len() < 600),
        }
    }
}
