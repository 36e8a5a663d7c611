//! Policies as text, in the namespace `shop`.

/// `fields` are those of the spec, in YAML's flow style.
pub fn named(name: &str, fields: &str) -> String {
    let fields = fields.replace('\n', "\n  ");
    format!(
        "---\napiVersion: weir.dev/v1alpha1\nkind: RateLimitPolicy\nmetadata: {{name: {name}, namespace: shop}}\n\
         spec: {{{fields}}}\n"
    )
}

/// A policy with these rules on the Service of the same name.
pub fn on(service: &str, rules: &str) -> String {
    named(service, &format!("targetRefs: [{{kind: Service, name: {service}}}], rules: [{rules}]"))
}

/// A policy with these rules for the domain of the same name.
pub fn domain(domain: &str, rules: &str) -> String {
    named(domain, &format!("domain: {domain}, rules: [{rules}]"))
}

/// A rule's `limits`: a count that does not refill while a test runs.
pub fn allow(count: u32) -> String {
    format!("limits: [{{tokenBucket: {{rate: {count}/day}}}}]")
}

/// Targets written `Kind/name[/section]`, as a spec's `targetRefs`. `IstioGateway` is Istio's kind.
pub fn target_refs(targets: &str) -> String {
    let refs = targets.split(' ').map(|target| {
        let fields =
            ["kind", "name", "sectionName"].iter().zip(target.split('/')).map(|(key, value)| format!("{key}: {value}"));
        format!(
            "{{{}}}",
            fields.collect::<Vec<_>>().join(", ").replace("IstioGateway", "Gateway, group: networking.istio.io")
        )
    });
    format!("targetRefs: [{}]", refs.collect::<Vec<_>>().join(", "))
}

/// A policy with these rules on targets as [`target_refs`] takes them.
pub fn targeting(name: &str, targets: &str, rules: &str) -> String {
    named(name, &format!("{}, rules: [{rules}]", target_refs(targets)))
}

/// A CircuitBreakerPolicy with these other fields of the spec, on targets as [`target_refs`] takes them.
pub fn breaker(name: &str, targets: &str, fields: &str) -> String {
    named(name, &format!("{}, {fields}", target_refs(targets))).replace("RateLimitPolicy", "CircuitBreakerPolicy")
}

/// The same for a DegradePolicy.
pub fn degrade(name: &str, targets: &str, fields: &str) -> String {
    named(name, &format!("{}, {fields}", target_refs(targets))).replace("RateLimitPolicy", "DegradePolicy")
}
