//! The part of a DegradePolicy's status that the other kinds lack.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use weir_engine::serving::LevelView;
use weir_policy::crd::LevelStatus;

use super::Facts;
use crate::policies::Observed;

impl Facts<'_> {
    /// With no replica that has the policy, no level is in force.
    pub(super) fn level_status(&self, observed: &Observed) -> LevelStatus {
        let (key, current) = (observed.origin.key(), &observed.status.level);
        let Some(view) = LevelView::highest(self.fleet.served(&key)) else { return LevelStatus::default() };
        let unchanged = current.level_since.clone().filter(|_| current.level == Some(view.level));
        LevelStatus {
            level: Some(view.level),
            level_cause: Some(view.cause.clone()).filter(|cause| !cause.is_empty()),
            level_since: unchanged.or_else(|| Timestamp::from_second(self.now.as_second()).ok().map(Time)),
        }
    }
}
