//! The names of keys in Redis. They are a stored format: a change needs a new [`VERSION`].

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use weir_engine::digest::CounterId;
use weir_engine::step::Charge;

const VERSION: u32 = 1;
/// A script's keys must share a Cluster slot. With keys in all 16,384 slots, no two checks could share a call.
pub(super) const GROUPS: usize = 32;
const SLOTS: usize = 16_384;

pub(super) struct Keys {
    /// What each group's names start with.
    starts: [String; GROUPS],
}

pub(super) fn group(counter: CounterId) -> usize {
    usize::from(counter.family()) % GROUPS
}

/// Evenly spaced, so that shards with equal ranges of slots get equal numbers of groups.
pub(super) fn slot(group: usize) -> usize {
    (2 * group + 1) * SLOTS / (2 * GROUPS)
}

impl Keys {
    /// Each group's hash tag is the first number that hashes to its slot.
    pub fn new(prefix: &str) -> Self {
        let mut starts = [const { String::new() }; GROUPS];
        for tag in (0..u32::MAX).map(|tag| tag.to_string()) {
            let found = usize::from(crc16::State::<crc16::XMODEM>::calculate(tag.as_bytes())) % SLOTS;
            let group = found * GROUPS / SLOTS;
            if found == slot(group) && starts[group].is_empty() {
                starts[group] = format!("{prefix}:{VERSION}:{{{tag}}}");
                if !starts.contains(&String::new()) {
                    break;
                }
            }
        }
        Self { starts }
    }

    /// A key that is no counter's.
    pub fn named(&self, group: usize, name: &str) -> String {
        format!("{}:{name}", self.starts[group])
    }

    /// A key that never exists. Some managed services reject a script that names no key.
    pub fn get_probe_key(&self, group: usize) -> String {
        self.named(group, "probe")
    }

    /// Sorted sets are named apart from strings, so that no made-up lease can aim a command at the wrong type.
    pub fn push_name(&self, charge: &Charge, name: &mut String) {
        name.push_str(&self.starts[group(charge.counter)]);
        name.push_str(if charge.limit.takes_slots() { ":slots:" } else { ":" });
        URL_SAFE_NO_PAD.encode_string(charge.counter.0.to_be_bytes(), name);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shards_with_equal_ranges_get_the_same_number_of_groups_give_or_take_one() {
        for shards in 1..=GROUPS {
            let mut counts = vec![0; shards];
            (0..GROUPS).for_each(|group| counts[slot(group) * shards / SLOTS] += 1);
            assert!(
                counts.iter().all(|count| (GROUPS / shards..=GROUPS.div_ceil(shards)).contains(count)),
                "{counts:?}"
            );
        }
    }
}
