//! The part of a status that says which switches are on.

use weir_policy::crd::{SwitchState, SwitchStatus};

use super::{Facts, listed};
use crate::policies::Observed;

impl Facts<'_> {
    /// `is_confirmed` if every replica serves the policy as it was last planned.
    pub(super) fn switches(&self, observed: &Observed, is_confirmed: bool) -> Vec<SwitchStatus> {
        let mut all = Vec::new();
        for (name, written) in &observed.switches {
            let (state, message) = match (written, observed.refused_switches.get(name)) {
                (Ok(written), _) if !written.is_on(self.now) => continue,
                (Err(cause), _) => (SwitchState::Refused, listed([cause.clone()])),
                (Ok(written), Some(cause)) => (SwitchState::Refused, listed([format!("{}: {cause}", written.head())])),
                (Ok(written), None) if is_confirmed => (SwitchState::Live, listed([written.to_string()])),
                (Ok(written), None) => (SwitchState::Pending, listed([written.to_string()])),
            };
            all.push(SwitchStatus { name: name.clone(), state, message });
        }
        for old in observed.status.policy.switches.iter().filter(|old| old.state != SwitchState::Refused) {
            if !is_confirmed && !all.iter().any(|it| it.name == old.name) {
                all.push(SwitchStatus { state: SwitchState::Ending, ..old.clone() });
            }
        }
        all
    }
}
