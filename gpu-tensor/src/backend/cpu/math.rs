//! `f32` functions with no branch or table, so that loops over them vectorise. Each is within
//! 3 ulp of the true value, and gives the same bits on every processor.

use std::f32::consts::{FRAC_1_SQRT_2, LN_2, LOG2_E};

/// What `LN_2` lost when it was rounded.
const LN_2_REST: f32 = (std::f64::consts::LN_2 - LN_2 as f64) as f32;
const FRACTION_BITS: u32 = f32::MANTISSA_DIGITS - 1;

/// Coefficients run from the constant term up.
#[inline(always)]
fn polynomial<const N: usize>(x: f32, coefficients: [f32; N]) -> f32 {
    let mut sum = coefficients[N - 1];
    for power in (0..N - 1).rev() {
        sum = sum.mul_add(x, coefficients[power]);
    }
    sum
}

/// Keeps NaN, unlike `f32::min`.
#[inline(always)]
fn at_most(x: f32, limit: f32) -> f32 {
    if x > limit { limit } else { x }
}

#[inline(always)]
fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits((exponent.wrapping_add(127) as u32) << FRACTION_BITS)
}

/// `(k, q)` such that `exp(x) = 2^k (1 + q)`, with `q` near 0.
#[inline(always)]
fn split_exp(x: f32) -> (i32, f32) {
    // Adding this rounds to a whole number, and leaves that number in the low bits.
    const ROUNDER: f32 = (3 << (FRACTION_BITS - 1)) as f32;
    const TAYLOR: [f32; 6] =
        [1.0 / 2.0, 1.0 / 6.0, 1.0 / 24.0, 1.0 / 120.0, 1.0 / 720.0, 1.0 / 5040.0];
    let rounded = x.mul_add(LOG2_E, ROUNDER);
    let k = rounded - ROUNDER;
    let r = k.mul_add(-LN_2_REST, k.mul_add(-LN_2, x));
    (
        rounded.to_bits().wrapping_sub(ROUNDER.to_bits()) as i32,
        polynomial(r, TAYLOR).mul_add(r * r, r),
    )
}

#[inline(always)]
pub(super) fn exp(x: f32) -> f32 {
    // Masked logits land here. They get their 0 without an underflow, which is slow on some chips.
    let vanishes = x < -104.0;
    let (k, q) = split_exp(if vanishes { 0.0 } else { at_most(x, 89.0) });
    // In two halves, since 2^k itself may be out of range.
    let value = (1.0 + q) * power_of_two(k >> 1) * power_of_two(k - (k >> 1));
    if vanishes { 0.0 } else { value }
}

#[inline(always)]
pub(super) fn log(x: f32) -> f32 {
    const ATANH: [f32; 4] = [2.0 / 3.0, 2.0 / 5.0, 2.0 / 7.0, 2.0 / 9.0];
    let (scale, bias) = if x < f32::MIN_POSITIVE { (power_of_two(24), 24) } else { (1.0, 0) };
    // x = 2^k (1 + f), with 1 + f between √½ and √2.
    let bits = (x * scale).to_bits() as i32;
    let k = bits.wrapping_sub(FRAC_1_SQRT_2.to_bits() as i32) >> FRACTION_BITS;
    let f = f32::from_bits(bits.wrapping_sub(k << FRACTION_BITS) as u32) - 1.0;
    // log(1 + f) = 2 atanh(s), and 2s = f - sf.
    let s = f / (2.0 + f);
    let near_one = s.mul_add(polynomial(s * s, ATANH).mul_add(s * s, -f), f);
    let k = (k - bias) as f32;
    let value = k.mul_add(LN_2, k.mul_add(LN_2_REST, near_one));

    let value = if x < f32::INFINITY { value } else { x };
    let value = if x < 0.0 { f32::NAN } else { value };
    if x == 0.0 { f32::NEG_INFINITY } else { value }
}

#[inline(always)]
pub(super) fn tanh(x: f32) -> f32 {
    let (k, q) = split_exp(2.0 * at_most(x.abs(), 10.0));
    let scale = power_of_two(k);
    let expm1 = q.mul_add(scale, scale - 1.0);
    (expm1 / (expm1 + 2.0)).copysign(x)
}

#[inline(always)]
pub(super) fn sigmoid(x: f32) -> f32 {
    let small = exp(-x.abs());
    (if x < 0.0 { small } else { 1.0 }) / (1.0 + small)
}

#[inline(always)]
pub(super) fn erf(x: f32) -> f32 {
    /// A least-squares fit of `erf(x) / x - 1` in `x²`, for `x` up to 1.
    const NEAR: [f32; 7] = [
        0.12837917,
        -0.3761263,
        0.1128362,
        -0.026855225,
        0.0051909634,
        -0.0008033018,
        7.928365e-05,
    ];
    /// A least-squares fit of `log(erfc(x))` in `x - 1`, weighted by `erfc(x)`, for `x` from 1 to 4.
    const FAR: [f32; 7] = [
        -1.8496056,
        -2.6389654,
        -0.84313035,
        -0.041461717,
        0.00983396,
        -0.0017888192,
        0.00017669967,
    ];
    let size = at_most(x.abs(), 4.0);
    let near = polynomial(size * size, NEAR).mul_add(size, size);
    let (k, q) = split_exp(polynomial(size - 1.0, FAR));
    let far = (1.0 + q).mul_add(-power_of_two(k), 1.0);
    (if size >= 1.0 { far } else { near }).copysign(x)
}

#[cfg(test)]
mod tests {
    /// Compares over floats of every size and sign, and closely where functions change form.
    fn assert_accurate(ours: fn(f32) -> f32, exact: fn(f64) -> f64) {
        let spread = (0..=u32::MAX).step_by(16_411).map(f32::from_bits);
        let close = (-110_000..110_000).map(|step| step as f32 / 1000.0);
        let near_one = (-2000..2000).map(|step| 1.0 + step as f32 * f32::EPSILON / 2.0);
        let edges = [0.0, f32::from_bits(1), f32::MIN_POSITIVE, f32::MAX, f32::INFINITY, f32::NAN];
        for x in spread.chain(close).chain(near_one).chain(edges).chain(edges.map(|x| -x)) {
            let (got, expected) = (ours(x), exact(x.into()));
            let rounded = expected as f32;
            if rounded.is_nan() {
                assert!(got.is_nan(), "{x:e} gave {got:e}");
            } else if rounded.is_infinite() || expected == 0.0 {
                assert_eq!(got.to_bits(), rounded.to_bits(), "{x:e} gave {got:e}");
            } else {
                let ulp = f64::from(rounded.abs().next_up() - rounded.abs());
                let error = (f64::from(got) - expected).abs() / ulp;
                assert!(error <= 3.0, "{x:e} gave {got:e}, {error} ulp from {expected:e}");
            }
        }
    }

    #[test]
    fn exp_is_within_3_ulp() {
        assert_accurate(super::exp, f64::exp);
    }

    #[test]
    fn log_is_within_3_ulp() {
        assert_accurate(super::log, f64::ln);
    }

    #[test]
    fn tanh_is_within_3_ulp() {
        assert_accurate(super::tanh, f64::tanh);
    }

    #[test]
    fn sigmoid_is_within_3_ulp() {
        assert_accurate(super::sigmoid, |x| 1.0 / (1.0 + (-x).exp()));
    }

    #[test]
    fn erf_is_within_3_ulp() {
        assert_accurate(super::erf, libm::erf);
    }
}
