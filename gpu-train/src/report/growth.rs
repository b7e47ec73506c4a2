//! Telling a leak from a cache that fills once, or from batches that differ in size.

use serde::Serialize;

/// How a quantity has moved from the end of one step to the end of the next.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Growth {
    /// After the first step, which is expected to allocate.
    first: usize,
    last: usize,
    #[serde(skip)]
    highest: usize,
    /// The steps that ended higher than any before.
    rises: usize,
    #[serde(skip)]
    falls: usize,
    #[serde(skip)]
    last_rise: usize,
    leaks: bool,
}

impl Growth {
    /// Takes the value after `steps` steps, counted from 1.
    pub fn note(&mut self, steps: usize, value: usize) {
        if steps == 1 {
            self.first = value;
        } else if value > self.highest {
            (self.rises, self.last_rise) = (self.rises + 1, steps);
        } else if value < self.last {
            self.falls += 1;
        }
        (self.last, self.highest) = (value, self.highest.max(value));
        let is_steady = self.rises >= 3 && self.rises > 4 * self.falls;
        let is_recent = 3 * self.last_rise > 2 * steps;
        self.leaks = is_steady && is_recent && value == self.highest;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn leaks(value: impl Fn(usize) -> usize) -> bool {
        let mut growth = Growth::default();
        (1..=100).for_each(|steps| growth.note(steps, value(steps)));
        growth.leaks
    }

    #[test]
    fn only_growth_that_goes_on_is_a_leak() {
        assert!(leaks(|step| 500 + step));
        assert!(leaks(|step| step / 30), "now and then");
        assert!(!leaks(|_| 500));
        assert!(!leaks(|step| step.min(20)), "a cache that fills");
        assert!(!leaks(|step| step * 37 % 101), "batches of many sizes");
    }
}
