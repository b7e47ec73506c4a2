//! Learning-rate schedules. Each maps a step, from 0, to a share of the optimizer's own rate.

use std::f64::consts::PI;

/// Rises to 1 over the first `warm_up` steps, then falls along a cosine to reach 0 at step `end`.
pub fn cosine(warm_up: usize, end: usize) -> impl Fn(usize) -> f64 {
    falling(warm_up, end, |progress| 0.5 + 0.5 * (PI * progress).cos())
}

/// Rises to 1 over the first `warm_up` steps, then falls in a line to reach 0 at step `end`.
pub fn linear(warm_up: usize, end: usize) -> impl Fn(usize) -> f64 {
    falling(warm_up, end, |progress| 1.0 - progress)
}

/// Starts at 1, and is multiplied by `factor` after every `period` steps.
pub fn stepwise(period: usize, factor: f64) -> impl Fn(usize) -> f64 {
    move |step| factor.powf((step / period.max(1)) as f64)
}

fn falling(warm_up: usize, end: usize, curve: fn(f64) -> f64) -> impl Fn(usize) -> f64 {
    move |step| match step.checked_sub(warm_up) {
        None => (step + 1) as f64 / warm_up as f64,
        Some(past) => curve((past as f64 / end.saturating_sub(warm_up).max(1) as f64).min(1.0)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_gives_its_shares() {
        let shares = |schedule: &dyn Fn(usize) -> f64| [0, 1, 2, 3, 4, 9].map(schedule);
        assert_eq!(shares(&cosine(2, 4)), [0.5, 1.0, 1.0, 0.5, 0.0, 0.0]);
        assert_eq!(shares(&linear(0, 4)), [1.0, 0.75, 0.5, 0.25, 0.0, 0.0]);
        assert_eq!(shares(&stepwise(3, 0.5)), [1.0, 1.0, 1.0, 0.5, 0.5, 0.125]);
    }
}
