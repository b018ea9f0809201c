//! Tests of the policy, from annotations to the parsed result and its messages.

use super::*;
use crate::keys::daemon_set as key;

fn annotations(pairs: &[(&str, &str)]) -> Annotations {
    pairs.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect()
}

/// The policy of an `OnDelete` DaemonSet with the strategy `auto` and these further annotations.
fn auto_with(pairs: &[(&str, &str)]) -> Policy {
    let mut all = annotations(&[(key::UPGRADE_STRATEGY, "auto")]);
    all.extend(annotations(pairs));
    Policy::from_annotations(&all, Workload::ON_DELETE)
}

#[test]
fn case_and_white_space_do_not_matter() {
    for text in ["ota", "OTA", " Ota\n", "\u{a0}ota\t", "o t a"] {
        let policy = Policy::from_annotations(&annotations(&[(key::UPDATE_STRATEGY, text)]), Workload::ON_DELETE);
        assert_eq!(policy.strategy, Some(Strategy::Ota), "{text:?}");
    }
    assert_eq!(auto_with(&[(key::UPDATE_STRATEGY, "Advanced Rolling Update")]).strategy, Some(Strategy::Auto));
}

#[test]
fn ota_false_has_no_effect() {
    assert_eq!(auto_with(&[(key::OTA, "False")]).strategy, Some(Strategy::Auto));
    assert_eq!(
        Policy::from_annotations(&annotations(&[(key::OTA, "false")]), Workload::default()),
        Policy::from_annotations(&Annotations::new(), Workload::default())
    );
}

#[test]
fn invalid_or_conflicting_strategy_leaves_the_daemon_set_unmanaged() {
    for pair in [(key::OTA, "true"), (key::OTA, "yes"), (key::UPDATE_STRATEGY, "'auto'")] {
        let policy = auto_with(&[pair]);
        assert_eq!((policy.strategy, policy.problems.len()), (None, 1), "{pair:?}");
    }
}

#[test]
fn max_unavailable_is_a_count_or_a_percentage() {
    for (text, expected) in [
        ("3", MaxUnavailable::Count(3)),
        ("+03", MaxUnavailable::Count(3)),
        (" 20 %", MaxUnavailable::Percent(20)),
        ("100%", MaxUnavailable::Percent(100)),
        ("2147483647", MaxUnavailable::Count(2_147_483_647)),
        ("0%", MaxUnavailable::Percent(10)),
    ] {
        let policy = auto_with(&[(key::MAX_UNAVAILABLE, text)]);
        assert_eq!((policy.max_unavailable, policy.problems), (expected, vec![]), "{text}");
    }
}

#[test]
fn percentage_rounds_up() {
    assert_eq!([1, 10, 11, 100].map(|nodes| MaxUnavailable::Percent(10).resolve(nodes)), [1, 1, 2, 10]);
}

#[test]
fn invalid_value_is_reported_with_its_key_and_cause() {
    for (key, text, cause) in [
        (key::MAX_UNAVAILABLE, "", "whole number"),
        (key::MAX_UNAVAILABLE, "%", "whole number"),
        (key::MAX_UNAVAILABLE, "2.5%", "whole number"),
        (key::MAX_UNAVAILABLE, "1,000", "whole number"),
        (key::MAX_UNAVAILABLE, "10%%", "whole number"),
        (key::MAX_UNAVAILABLE, "-1", "out of range"),
        (key::MAX_UNAVAILABLE, "101%", "out of range"),
        (key::MAX_UNAVAILABLE, "2147483648", "out of range"),
        (key::MAX_UNAVAILABLE, "99999999999999999999999", "out of range"),
        (key::PAUSED, "yes", "\"true\""),
        (key::WAVE_SOAK, "30", "not a duration"),
        (key::WAVE_SOAK, "2w", "2d"),
        (key::WAVE_SOAK, "-5m", "out of range"),
        (key::WAVES, "a, A", "twice"),
        (key::WAVES, "ring=canary", "not a valid label value"),
        (key::WAVES, " , ", "no wave"),
        (key::WAVES, "canary", key::WAVE_LABEL),
        (key::WAVE_LABEL, "ring=canary", "not a valid label key"),
        (key::WINDOW, "at night", "no start and end"),
    ] {
        let problems = auto_with(&[(key, text)]).problems;
        let names_key_and_cause = |problem: &String| problem.contains(key) && problem.contains(cause);
        assert!(problems.first().is_some_and(names_key_and_cause), "{key} {text}: {problems:?}");
    }
}

#[test]
fn waves_are_read_in_order() {
    let policy = auto_with(&[(key::WAVE_LABEL, " ring "), (key::WAVES, "Canary, early,"), (key::WAVE_SOAK, "1h 30M")]);
    let names = vec!["canary".into(), "early".into()];
    assert_eq!(policy.waves, Some(Waves { label: "ring".into(), names, soak: SignedDuration::from_mins(90) }));
}

#[test]
fn stored_value_with_a_split_number_keeps_its_meaning() {
    let policy = auto_with(&[
        (key::MAX_UNAVAILABLE, "1 0"),
        (key::WAVE_LABEL, "ring"),
        (key::WAVES, "1 2"),
        (key::WAVE_SOAK, "1 5m"),
        (key::WINDOW, "2 2:00-04:00"),
    ]);
    assert_eq!((policy.max_unavailable, policy.problems), (MaxUnavailable::Count(10), vec![]));
    assert_eq!(policy.waves.unwrap().soak, SignedDuration::from_mins(15));
    assert_eq!(policy.windows, Windows::parse("22:00-04:00").ok());
}

#[test]
fn window_after_a_comma_gets_a_warning_if_it_could_be_meant_for_the_same_days() {
    let warnings = |text| auto_with(&[(key::WINDOW, text)]).warnings;

    assert!(warnings("Sat 02:00-04:00, 14:00-15:00")[0].contains("14:00-15:00 on every day"));
    for text in ["02:00-04:00, 14:00-15:00", "Sat 02:00-04:00; 14:00-15:00", "Sat 02:00-04:00, daily 14:00-15:00"] {
        assert_eq!(warnings(text), [""; 0], "{text}");
    }
}

#[test]
fn auto_only_annotation_under_ota_gets_a_warning() {
    let policy =
        Policy::from_annotations(&annotations(&[(key::OTA, "true"), (key::PAUSED, "true")]), Workload::ON_DELETE);
    assert!(policy.warnings[0].contains("no effect"), "{policy:?}");
}

#[test]
fn misspelt_key_gets_a_warning_with_the_intended_key() {
    for (typed, meant) in [
        ("apps.openyurt.io/upgradeStrategy", key::UPGRADE_STRATEGY),
        ("apps.openyurt.io/upgrade_strategy", key::UPGRADE_STRATEGY),
        ("apps.openyurt.io/strategy", key::UPGRADE_STRATEGY),
        ("app.openyurt.io/upgrade-strategy", key::UPGRADE_STRATEGY),
        ("openyurt.io/update-strategy", key::UPDATE_STRATEGY),
        ("holdfast.dev/upgrade-strategy", key::UPGRADE_STRATEGY),
        ("upgrade-strategy", key::UPGRADE_STRATEGY),
        ("apps.openyurt.io.upgrade-strategy", key::UPGRADE_STRATEGY),
        ("apps.openyurt.io/OTA", key::OTA),
        ("apps.openyurt.io/maxUnavailable", key::MAX_UNAVAILABLE),
        ("apps.openyrut.io/max-unavaliable", key::MAX_UNAVAILABLE),
        ("holdfast.dev/pause", key::PAUSED),
        ("holdfast.io/waves", key::WAVES),
        ("holdfast.dev/maintenance-windows", key::WINDOW),
    ] {
        let warnings = ignored_key_warnings(&annotations(&[(typed, "x")]), &[]);
        assert_eq!(warnings, [format!("annotation {typed} is ignored; did you mean {meant}?")]);
    }
}

#[test]
fn keys_of_other_projects_get_no_warning() {
    let foreign = [
        ("deprecated.daemonset.template.generation", "1"),
        ("apps.kruise.io/update-strategy", "x"),
        ("apps.openyurt.io/binding", "true"),
        ("argocd.argoproj.io/sync-wave", "1"),
        ("paused", "true"),
    ];
    assert_eq!(ignored_key_warnings(&annotations(&foreign), &[]), [""; 0]);
}

#[test]
fn random_text_is_accepted_or_gets_a_short_one_line_message() {
    let pieces = ["0", "9", "24", ":", "00", "-", "%", " ", ";", ",", "mon", "h", "é", "\u{2013}", "/", "auto", "\n"];
    let mut rng = fastrand::Rng::with_seed(7);
    for _ in 0..20_000 {
        let text: String = (0..rng.usize(..12)).map(|_| rng.choice(pieces).unwrap()).collect();
        let key = rng.choice(key::ALL).unwrap();
        for problem in auto_with(&[(key, &text)]).problems {
            assert!(problem.len() < 400 && !problem.contains('\n'), "{problem}");
        }
    }
}

#[test]
fn rollback_needs_pinned_revisions_and_the_message_names_the_fix() {
    let read = |on_failure: &str, namespace, pin_label| {
        let all = annotations(&[(key::UPGRADE_STRATEGY, "auto"), (key::ON_FAILURE, on_failure)]);
        Policy::from_annotations(&all, Workload { namespace, pin_label, ..Workload::ON_DELETE })
    };

    let policy = read(" Roll Back\r\n", "shop", Some("True"));
    assert!(policy.is_pinned && policy.rolls_back && policy.problems.is_empty(), "{policy:?}");
    assert!(!read("HALT", "shop", Some("true")).rolls_back);

    for (on_failure, namespace, pin_label, problem) in [
        ("rollback", "shop", None, r#"add the label holdfast.dev/pin-revision: "true" to the pod template"#),
        ("rollback", "shop", Some("false"), "add the label"),
        ("rollback", "kube-system", Some("true"), "no revision is pinned in the namespace kube-system"),
        ("undo", "shop", Some("true"), r#"use "halt" or "rollback""#),
        ("halt", "shop", Some("yes"), r#"holdfast.dev/pin-revision "yes" is unknown"#),
    ] {
        let policy = read(on_failure, namespace, pin_label);
        assert!(!policy.rolls_back && policy.problems[0].contains(problem), "{policy:?}");
    }
}

#[test]
fn progress_deadline_is_ten_minutes_unless_it_is_set() {
    assert_eq!(auto_with(&[]).progress_deadline.as_secs(), 600);
    assert_eq!(auto_with(&[(key::PROGRESS_DEADLINE, " 1H 30M\n")]).progress_deadline.as_secs(), 5400);
    for (text, problem) in [("0s", "from a second to a year"), ("-1m", "out of range"), ("soon", "is not a duration")] {
        assert!(auto_with(&[(key::PROGRESS_DEADLINE, text)]).problems[0].contains(problem), "{text}");
    }
}
