//! A wait that few calls exceed, even in a breaker's slowest window.

use std::collections::VecDeque;

use weir_engine::breaker::Breaker;
use weir_engine::time::Micros;

/// Under the 50 that is suggested, since a breaker's window moves in steps and this one does not.
const MOST_PERCENT: usize = 40;

pub(super) struct Slowest {
    pub wait: Micros,
    /// When each call in the window ended, and how long it had waited.
    calls: VecDeque<(Micros, Micros)>,
    /// How many of them waited longer.
    slow: usize,
}

impl Slowest {
    pub fn new() -> Self {
        Self { wait: Micros::from_millis(10), calls: VecDeque::new(), slow: 0 }
    }

    pub fn add(&mut self, breaker: &Breaker, wait: Micros, now: Micros) {
        while let Some((_, old)) = self.calls.pop_front_if(|(ended, _)| now - *ended > breaker.window) {
            self.slow -= usize::from(old > self.wait);
        }
        self.calls.push_back((now, wait));
        self.slow += usize::from(wait > self.wait);
        while self.calls.len() >= breaker.minimum_calls as usize && self.slow * 100 > self.calls.len() * MOST_PERCENT {
            self.wait = self.wait + self.wait;
            self.slow = self.calls.iter().filter(|(_, wait)| *wait > self.wait).count();
        }
    }
}
