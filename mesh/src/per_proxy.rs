//! `scope: PerProxy`: each limit is one of Envoy's local rate-limit filters.

mod condition;

use std::hash::Hasher;

use serde_json::{Value, json};
use siphasher::sip::SipHasher13;
use weir_engine::limit::Limit;
use weir_engine::rate::Rate;
use weir_engine::snapshot::{Cost, Mode, OnMissingKey, Response, Rule, Source};
use weir_engine::time::Micros;
use weir_engine::wire::header;

use crate::cel::{self, Part, quote};
use crate::enforcement::{Attached, Destination};
use crate::proxy::Proxy;
use crate::{dormant_filter, duration, typed};

/// Past this many keys, Envoy forgets the one that it saw longest ago.
const MAX_KEYS: u32 = 10_000;
const MAX_KEY_LENGTH: u32 = 2048;
/// The bucket for a key that is missing, or is not one plain value. No plain value has a comma.
const SHARED_KEY: &str = ",";

/// One limit of one rule.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LocalLimit {
    pub name: String,
    rule: Rule,
    /// If there are any, it counts only the requests that are bound for one of these.
    only_to: Vec<Destination>,
    rate: Rate,
    burst: u32,
}

impl LocalLimit {
    /// The bucket is the filter's, so all the routes that turn it on share it.
    pub fn all_of(attached: &Attached, rule: &Rule) -> impl Iterator<Item = Self> {
        let narrowed = attached.targets.iter().map(|claim| Some(&*claim.only_to).filter(|only_to| !only_to.is_empty()));
        let only_to = narrowed.collect::<Option<Vec<_>>>().unwrap_or_default().concat();
        let hosts: String = only_to.iter().flat_map(|to| ["/", &to.host]).collect();
        rule.limits.iter().enumerate().filter_map(move |(index, &limit)| {
            let Limit::TokenBucket { rate, burst } = limit else { return None };
            let name = format!("weir.local/{}/{}/{index}{hosts}", attached.policy.origin.full_name(), rule.name);
            Some(Self { name, rule: rule.clone(), only_to: only_to.clone(), rate, burst: burst.get() })
        })
    }

    /// An earlier filter keeps what a later one refuses. With one caller's limits first, and small ones before large,
    /// a refused request does not drain a budget that others share or that is slow to refill.
    pub fn order(&self) -> (bool, u32, String) {
        (self.rule.key.is_empty(), self.burst, self.name.clone())
    }

    /// A config of the filter's own type would give the route its own bucket.
    pub fn route_config(&self) -> (String, Value) {
        (self.name.clone(), crate::awake())
    }

    pub fn filter(&self, proxy: &Proxy) -> Value {
        let (actions, entries): (Vec<_>, Vec<_>) = self.descriptor(proxy).into_iter().unzip();
        let bucket = json!({
            "max_tokens": self.burst,
            "tokens_per_fill": self.rate.count,
            "fill_interval": duration(self.rate.period.length()),
        });
        let percent = |share: u32| json!({"default_value": {"numerator": share}});
        let fields = json!({
            "stat_prefix": self.name.replace('/', "."),
            "filter_enabled": percent(100),
            "filter_enforced": percent(if self.rule.mode == Mode::Enforce { 100 } else { 0 }),
            "rate_limits": [{"actions": actions, "hits_addend": {"number": self.cost()}}],
            "descriptors": [{"entries": entries, "token_bucket": bucket}],
            "max_dynamic_descriptors": MAX_KEYS,
            "rate_limited_as_resource_exhausted": true,
            "response_headers_to_add": self.refusal_headers(),
        });
        dormant_filter(&self.name, &typed("envoy.extensions.filters.http.local_ratelimit.v3.LocalRateLimit", fields))
    }

    /// Gives a refusal its status and body, which the filter cannot.
    pub fn mapper(&self) -> Value {
        let response = &self.rule.response;
        let expression = format!("response.headers[{}] == {}", quote(header::REFUSAL), quote(&self.marker()));
        let config =
            typed("envoy.extensions.access_loggers.filters.cel.v3.ExpressionFilter", json!({"expression": expression}));
        json!({
            "filter": {"extension_filter": {"name": "envoy.access_loggers.extension_filters.cel", "typed_config": config}},
            "status_code": response.status.unwrap_or(Response::DEFAULT_STATUS),
            "body": {"inline_string": response.body.as_deref().unwrap_or(Response::DEFAULT_BODY)},
            "body_format_override": {
                "text_format_source": {"inline_string": "%LOCAL_REPLY_BODY%"},
                "content_type": response.content_type.as_deref().unwrap_or(Response::DEFAULT_CONTENT_TYPE),
            },
        })
    }

    fn cost(&self) -> u32 {
        if let Cost::Fixed(cost) = self.rule.cost { cost.get() } else { 1 }
    }

    /// Tells the reply mapper which filter refused, without telling the client.
    fn marker(&self) -> String {
        let mut hasher = SipHasher13::new();
        hasher.write(self.name.as_bytes());
        format!("{:016x}", hasher.finish())
    }

    /// Envoy cannot say how empty the bucket is, so the times are those of an empty one.
    fn refusal_headers(&self) -> Vec<Value> {
        let refill = |tokens: u32| {
            let micros =
                (u128::from(tokens) * u128::from(self.rate.period.length().0)).div_ceil(self.rate.count.get().into());
            Micros::saturating_from(micros).ceil_secs().to_string()
        };
        let own = [
            (header::REFUSAL, self.marker()),
            (header::LIMIT, self.burst.to_string()),
            (header::REMAINING, "0".into()),
            (header::RESET, refill(self.burst)),
            (header::RETRY_AFTER, refill(self.cost())),
        ];
        // These values are format strings.
        let users = self.rule.response.headers.iter().map(|(name, value)| (name.as_str(), value.replace('%', "%%")));
        own.into_iter().chain(users).map(|(key, value)| json!({"header": {"key": key, "value": value}})).collect()
    }

    /// Each action, with the entry that it must give. An entry with no value has a bucket for each value.
    fn descriptor(&self, proxy: &Proxy) -> Vec<(Value, Value)> {
        let mut conditions: Vec<_> = condition::applies(&self.rule, proxy).collect();
        conditions.extend((!self.only_to.is_empty()).then(|| Destination::any_is_picked(&self.only_to)));
        let mut keys = Vec::new();
        for (index, source) in self.rule.key.iter().enumerate() {
            let (part, plain) = match source {
                Source::ClientIp if let Some(address) = proxy.client_address() => {
                    (Part { present: "true".into(), value: format!("({address})") }, None)
                }
                Source::ClientIp => {
                    let masks = json!({"v4_prefix_mask_len": 32, "v6_prefix_mask_len": 64});
                    keys.push((json!({"masked_remote_address": masks}), json!({"key": "masked_remote_address"})));
                    continue;
                }
                Source::JwtClaim(name) => (Part::claim(name), None),
                Source::Principal => (proxy.principal(), None),
                Source::Header(name) => written_by_client(name),
                _ => written_by_client(":method"),
            };
            let given = cel::all([part.present, format!("{} != \"\"", part.value)]);
            if self.rule.on_missing_key == OnMissingKey::Skip {
                conditions.push(given.clone());
            }
            let usable = cel::all([given].into_iter().chain(plain));
            let (key, value) = (format!("key{index}"), format!("{usable} ? {} : {}", part.value, quote(SHARED_KEY)));
            keys.push((cel::action(&key, &value), json!({"key": key})));
        }
        let applies = if conditions.is_empty() {
            json!({"generic_key": {"descriptor_key": "applies", "descriptor_value": "true"}})
        } else {
            cel::action("applies", &cel::all(conditions))
        };
        keys.insert(0, (applies, json!({"key": "applies", "value": "true"})));
        keys
    }
}

/// A header, and the test that it is one short value. `size` fails on invalid UTF-8, so it comes second.
fn written_by_client(name: &str) -> (Part, Option<String>) {
    let part = Part::header(name);
    let plain = format!("{0}.matches(\"^[ -+\\\\x2d-~]+$\") && size({0}) <= {MAX_KEY_LENGTH}", part.value);
    (part, Some(plain))
}
