use serde_json::{Value, json};
use weir_engine::matcher::RegexBytes;

use super::*;

const BUDGETS: Budgets = Budgets { namespace_bytes: 129 << 20, total_bytes: 300 << 20 };

fn build_candidate(full_name: &str, matches: impl Iterator<Item = Value>) -> Candidate {
    let build_rule =
        |(index, item)| json!({"name": format!("r{index}"), "match": item, "limits": [{"concurrency": {"max": 1}}]});
    let rules: Vec<_> = matches.enumerate().map(build_rule).collect();
    let spec = json!({"targetRefs": [{"kind": "Service", "name": "a"}], "rules": rules});
    let (namespace, name) = full_name.split_once('/').unwrap();
    Candidate::compile(
        Origin { namespace: namespace.into(), name: name.into(), ..Origin::default() },
        spec,
        &Bodies::new(),
    )
}

fn build_sized_candidate(full_name: &str, mebibytes: usize) -> Candidate {
    let mut candidate = build_candidate(full_name, [json!([{"path": {"regex": format!("/{mebibytes}")}}])].into_iter());
    Arc::make_mut(candidate.compiled.as_mut().unwrap()).regex_bytes = RegexBytes((mebibytes << 20).into());
    candidate
}

fn run_admission(candidates: &[Candidate], previous: &Snapshot) -> (Snapshot, Vec<Ruling>) {
    admit(candidates, previous, BUDGETS, &OtherNamespaces::default())
}

fn get_causes(rulings: &[Ruling]) -> Vec<&str> {
    rulings.iter().map(|ruling| ruling.rejection.as_ref().map_or("", |it| &it.problems[0].cause)).collect()
}

#[test]
fn memory_stays_with_active_policies_until_they_release_it() {
    let mut snapshot = Snapshot::default();
    for (desired, expected) in
        [([10, 100, 100], [10, 100, 0]), ([50, 100, 18], [10, 100, 18]), ([50, 60, 18], [50, 60, 18])]
    {
        let candidates: Vec<_> = ["n/a", "n/b", "n/c"]
            .into_iter()
            .zip(desired)
            .map(|(name, size)| build_sized_candidate(name, size))
            .collect();
        let (next, rulings) = run_admission(&candidates, &snapshot);
        for ((ruling, desired), expected) in rulings.iter().zip(desired).zip(expected) {
            assert_eq!(ruling.in_force.as_ref().map_or(0, |policy| policy.regex_bytes() >> 20), expected);
            let reason = ruling.rejection.as_ref().map(|rejection| rejection.reason);
            assert_eq!(reason, (desired != expected).then_some(Reason::TooLarge));
        }
        snapshot = next;
    }
}

#[test]
fn only_namespaces_over_their_budget_are_rejected_with_usage_and_budget() {
    let sizes = [("a/1", 128), ("a/2", 2), ("b/1", 128), ("c/1", 40), ("d/1", 1)];
    let (_, rulings) =
        run_admission(&sizes.map(|(name, size)| build_sized_candidate(name, size)), &Snapshot::default());
    let a = "the policies of namespace a use 129 MiB and would use 131 MiB with this one, and its budget is 129 MiB";
    let c = "the policies of namespace c use 0 KiB and would use 41 MiB with this one, and its budget is 35 MiB";
    assert_eq!(get_causes(&rulings), ["", a, "", c, ""]);
}

#[test]
fn policies_that_exceed_the_match_bound_together_reject_only_the_newest_on_that_target() {
    let match_all = |name, count| build_candidate(name, std::iter::repeat_n(Value::Null, count));
    let candidates = [match_all("a/huge", 257), match_all("a/1", 200), match_all("a/2", 57), match_all("b/1", 256)];
    let (snapshot, rulings) = run_admission(&candidates, &Snapshot::default());
    let causes = get_causes(&rulings);
    for cause in [causes[0], causes[2]] {
        assert!(cause.starts_with("on a/Service/a, one request could match 257 limits, and the maximum is 256"));
    }
    assert_eq!(snapshot.policies.len(), 2);
}

#[test]
fn rules_that_an_index_separates_are_accepted_in_any_number() {
    let builders: [fn(usize) -> Value; 5] = [
        |index| json!([{"path": {"prefix": format!("/api/r{index}")}}]),
        |index| json!([{"path": {"regex": format!("/v[0-9]+/r{index}/.*")}}]),
        |index| json!([{"headers": [{"name": "tenant", "exact": format!("t{index}")}]}]),
        |index| json!([{"headers": [{"name": "tenant", "prefix": format!("t{index}-")}]}]),
        |index| json!([{"clientCIDRs": [format!("10.{}.{}.0/24", index / 256, index % 256)]}]),
    ];
    for build_match in builders {
        build_candidate("a/1", (0..600).map(build_match)).compiled.unwrap();
    }
    let nested = (1..300).map(|depth| json!([{"path": {"prefix": "/a".repeat(depth)}}]));
    assert_eq!(build_candidate("a/1", nested).compiled.unwrap_err().reason, Reason::TooLarge);
}

#[test]
fn a_stored_policy_uses_the_memory_that_it_used_when_it_was_compiled() {
    let candidate = build_candidate("a/1", [json!([{"path": {"regex": "/[a-z]{1,50}"}}])].into_iter());
    let (snapshot, _) = run_admission(&[candidate], &Snapshot::default());
    let stored = Snapshot::decode(&snapshot.encode()).unwrap();
    assert!(snapshot.policies[0].regex_bytes() > 1000);
    assert_eq!(stored.policies[0].estimate_memory_bytes(), snapshot.policies[0].estimate_memory_bytes());
}

#[test]
fn a_shrinking_edit_that_is_reverted_frees_no_memory() {
    let match_all = |name, count| build_candidate(name, std::iter::repeat_n(Value::Null, count));
    let (snapshot, _) =
        run_admission(&[match_all("n/a", 200), build_sized_candidate("n/b", 100)], &Snapshot::default());
    let candidates = [match_all("n/a", 200), match_all("n/b", 100), build_sized_candidate("n/c", 100)];
    let (_, rulings) = run_admission(&candidates, &snapshot);
    let causes = get_causes(&rulings);
    assert!(causes[1].contains("could match") && causes[2].contains("its budget is"), "{causes:?}");
}
