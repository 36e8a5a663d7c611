//! Weir's Lua filters. Each is fixed text: what users write reaches it only as values in the check's answer.

use serde_json::Value;
use serde_json::json;

use crate::proxy::Proxy;
use crate::{cluster, dormant_filter, typed};

/// Where the scripts put their notes.
pub const NOTES: &str = "weir";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Script {
    /// The only one that runs before the check.
    Caller,
    Request,
    Response,
}

impl Script {
    pub fn name(self, proxy: &Proxy) -> String {
        proxy.name(&format!("weir.{self:?}").to_lowercase())
    }

    pub fn filter(self, proxy: &Proxy) -> Value {
        let (neutral, reports) =
            (include_str!("script/neutral.lua"), format!("local REPORTS = \"{}\"", proxy.name(cluster::REPORTS)));
        let parts: &[&str] = match self {
            Self::Caller => &[neutral, include_str!("script/caller.lua")],
            Self::Request => &[include_str!("script/request.lua")],
            Self::Response => &[&reports, neutral, include_str!("script/response.lua")],
        };
        let lines = parts.iter().flat_map(|part| part.lines()).map(str::trim);
        let code: Vec<_> = lines.filter(|line| !line.is_empty() && !line.starts_with("--")).collect();
        // As the default, it also runs on the route that a request is rerouted to.
        let fields = json!({"default_source_code": {"inline_string": code.join("\n")}});
        dormant_filter(&self.name(proxy), &typed("envoy.extensions.filters.http.lua.v3.Lua", fields))
    }
}
