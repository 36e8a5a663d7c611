//! Why a target, or a part of it, is not limited.

/// Spelled as the reason of a condition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reason {
    TargetNotFound,
    /// Its traffic passes no Envoy that Weir can configure.
    Unsupported,
    /// No route leads through it.
    NotAttached,
    /// Envoy's config does not tell its traffic from that of others.
    Ambiguous,
    /// Its traffic belongs to another namespace.
    RefNotPermitted,
    /// Another object has the same setting.
    Conflicted,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Gap {
    pub reason: Reason,
    pub message: String,
}

impl Reason {
    pub(super) fn because(self, message: impl Into<String>) -> Gap {
        Gap { reason: self, message: message.into() }
    }
}
