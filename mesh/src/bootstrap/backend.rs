//! The backends of a plain Envoy, and which targets each stands for.

use std::str::FromStr;

use weir_engine::snapshot::Target;

use crate::cluster::{Address, BadAddress, is_host_name};

/// `NAME[.NAMESPACE][:SECTION]=ADDR`.
#[derive(Clone, Debug)]
pub struct Backend {
    pub(super) name: String,
    section: Option<String>,
    pub(super) address: Address,
}

#[derive(Debug, thiserror::Error)]
pub enum BadBackend {
    #[error("write SERVICE=ADDR, such as checkout=127.0.0.1:9000 or checkout.shop=127.0.0.1:9000")]
    Form,
    #[error(transparent)]
    Address(#[from] BadAddress),
}

impl FromStr for Backend {
    type Err = BadBackend;

    fn from_str(text: &str) -> Result<Self, BadBackend> {
        let (name, address) = text.split_once('=').ok_or(BadBackend::Form)?;
        let (name, section) = name.split_once(':').map_or((name, None), |(name, section)| (name, Some(section)));
        if !is_host_name(name) || !section.is_none_or(is_host_name) {
            return Err(BadBackend::Form);
        }
        Ok(Self { name: name.to_ascii_lowercase(), section: section.map(Into::into), address: address.parse()? })
    }
}

impl Backend {
    /// This Envoy is the gateway, so a gateway's policy reaches every backend. Other targets go by name.
    pub(super) fn stands_for(&self, namespace: &str, target: &Target) -> bool {
        let in_section = self.section.is_none() || target.section.is_none() || self.section == target.section;
        target.is_gateway() || self.is_named(namespace, &target.name) && in_section
    }

    pub(super) fn is_named(&self, namespace: &str, name: &str) -> bool {
        self.name.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest.strip_prefix('.') == Some(namespace))
    }

    /// The hosts that lead here. `checkout.shop` is also `checkout`, unless another backend could be meant.
    pub(super) fn domains(&self, all: &[Self]) -> Vec<String> {
        let is_unique = all.iter().filter(|other| other.short_name() == self.short_name()).count() == 1;
        let short = (is_unique && self.short_name() != self.name).then(|| self.short_name().into());
        [self.name.clone(), format!("{}.*", self.name)].into_iter().chain(short).collect()
    }

    fn short_name(&self) -> &str {
        self.name.split('.').next().unwrap_or_default()
    }
}
