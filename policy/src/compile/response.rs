//! A rule's `response`.

use std::sync::Arc;

use serde::de::IgnoredAny;
use weir_engine::snapshot::Response;
use weir_engine::wire::header;

use crate::crd::{self, message};
use crate::problem::{Field, Problems};

/// Headers that Weir or Envoy sets, or that would break the reply's framing.
const RESERVED: [&str; 12] = [
    header::LIMIT,
    header::REMAINING,
    header::RESET,
    header::RETRY_AFTER,
    "connection",
    "content-length",
    "host",
    "keep-alive",
    "proxy-connection",
    "te",
    "transfer-encoding",
    "upgrade",
];
const RESERVED_PREFIXES: [&str; 3] = ["grpc-", "x-envoy-", "x-weir-"];

/// `body` replaces `written.body`. `label` is the value of `ruleHeader`.
pub(super) fn compile(
    written: crd::Response,
    body: Option<Arc<str>>,
    label: &str,
    field: &Field,
    problems: &mut Problems,
) -> Response {
    let listed = written.headers.into_iter().flatten();
    let mut headers = problems.each(&field.key("headers"), listed, |header, field, problems| {
        Some((problems.check(&field.key("name"), name(&header.name))?, header.value.trim().to_owned()))
    });
    if let Some(header) = written.rule_header {
        headers.extend(problems.check(&field.key("ruleHeader"), name(&header)).map(|name| (name, label.to_owned())));
    }
    if body.is_none() && written.content_type.is_some() {
        problems.add(&field.key("contentType"), message::CONTENT_TYPE_NEEDS_BODY);
    }
    let is_text = body.as_ref().is_some_and(|body| serde_json::from_str::<IgnoredAny>(body).is_err());
    let content_type = written.content_type.map(|text| text.trim().to_owned());
    Response {
        status: written.status.and_then(|status| status.try_into().ok()).filter(|&s| s != Response::DEFAULT_STATUS),
        content_type: content_type.or_else(|| is_text.then(|| "text/plain; charset=utf-8".into())),
        body,
        headers,
    }
}

fn name(written: &str) -> Result<String, String> {
    let name = written.to_ascii_lowercase();
    if name == "content-type" {
        Err("set the type with contentType".into())
    } else if RESERVED.contains(&name.as_str()) || RESERVED_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) {
        Err(format!("{name} is set by Weir or Envoy"))
    } else {
        Ok(name)
    }
}
