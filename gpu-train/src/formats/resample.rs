//! Changing a sound's sample rate with a windowed sinc.

use std::f64::consts::PI;
use std::sync::LazyLock;

/// The filter's zero crossings on each side.
const CROSSINGS: usize = 24;
/// The table's entries from one crossing to the next.
const STEPS: usize = 512;
/// Where the filter halves a tone, as a share of the lower rate's highest frequency.
const CUTOFF: f64 = 0.9;

/// One side of a sinc under a Blackman window.
static FILTER: LazyLock<Vec<f32>> = LazyLock::new(|| {
    let entry = |index| {
        let x = PI * index as f64 / STEPS as f64;
        let angle = x / CROSSINGS as f64;
        let window = 0.42 + 0.5 * angle.cos() + 0.08 * (2.0 * angle).cos();
        if index == 0 { 1.0 } else { (window * x.sin() / x) as f32 }
    };
    (0..CROSSINGS * STEPS + 2).map(entry).collect()
});

/// How many samples [`resample`] gives.
pub fn resampled_len(len: usize, from: u32, to: u32) -> usize {
    (len * to as usize).div_ceil(from as usize)
}

/// The same sound at the rate `to`, with silence assumed around it.
pub fn resample(samples: &[f32], from: u32, to: u32) -> Vec<f32> {
    let stride = f64::from(from) / f64::from(to);
    let scale = CUTOFF / stride.max(1.0);
    let (reach, filter) = (CROSSINGS as f64 / scale, FILTER.as_slice());
    let sample_at = |centre: f64| {
        let first = (centre - reach).ceil() as usize;
        let end = samples.len().min((centre + reach) as usize + 1);
        let terms = (first..end).map(|index| {
            let place = (index as f64 - centre).abs() * scale * STEPS as f64;
            let entry = place as usize;
            let between = (place - entry as f64) as f32;
            samples[index] * (filter[entry] + between * (filter[entry + 1] - filter[entry]))
        });
        (terms.sum::<f32>() * scale as f32).clamp(-1.0, 1.0)
    };
    (0..resampled_len(samples.len(), from, to)).map(|n| sample_at(n as f64 * stride)).collect()
}
