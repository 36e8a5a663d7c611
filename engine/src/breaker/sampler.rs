//! Picks the calls that are worth a report, which costs a proxy as much as a check does.

use crate::time::Micros;

/// Of each second's calls, so many are all picked.
const FIRST: u32 = 256;
/// After those, so many more each time that the second's count doubles.
const PER_DOUBLING: u32 = 32;

#[derive(Debug, Default)]
pub struct Sampler {
    second: u64,
    calls: u32,
}

impl Sampler {
    /// How many calls this one stands for, which is none if it is not picked.
    pub fn pick(&mut self, now: Micros) -> u16 {
        let second = now.0 / Micros::SECOND.0;
        self.calls = if std::mem::replace(&mut self.second, second) == second { self.calls + 1 } else { 0 };
        let stride = if self.calls < FIRST { 1 } else { (1 << self.calls.ilog2()) / PER_DOUBLING };
        if (self.calls + 1) & (stride - 1) == 0 { stride.try_into().unwrap_or(u16::MAX) } else { 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn light_traffic_is_all_picked_and_a_few_hundred_stand_for_any_more() {
        for (rate, most) in [(256, 256), (1000, 320), (50_000, 500), (1_000_000, 640)] {
            let mut sampler = Sampler::default();
            let weights: Vec<_> =
                (0..rate).map(|call| sampler.pick(Micros::DAY + Micros(call * 1_000_000 / rate))).collect();
            let total: u64 = weights.iter().copied().map(u64::from).sum();
            assert!(total <= rate && total >= rate - rate / 32, "{rate}: {total}");
            assert!((256..=most).contains(&weights.iter().filter(|&&weight| weight > 0).count()), "{rate}");
        }
    }
}
